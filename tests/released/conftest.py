"""Stored scores are compared on kernels that do not depend on the maker of the CPU.

One scene of release 2 has a pixel where two masks tie, so rounding decides its slot. The release's
own code misses its stored score on some kernels.
"""

import os

import pytest

from tests.conftest import Outcome

# MKL and oneDNN read these settings once, so a command needs a new process to use them.
# They are not set for all tests, because they halve the speed of matrix products.
# torch's own kernels are chosen for all tests, in tests/conftest.py.
PORTABLE_KERNELS = {"MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "AVX2"}


@pytest.fixture
def cli(cli, spawn):
    """The `mvba` command, where `evaluate` gets a process of its own on the portable kernels."""

    def run(command, *arguments):
        if command != "evaluate" or "--help" in arguments:
            return cli(command, *arguments)

        process = spawn(command, *arguments, env=os.environ | PORTABLE_KERNELS)
        out, err = process.communicate()
        return Outcome(process.returncode, out, err)

    return run
