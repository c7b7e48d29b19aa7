"""Starts `python -m mvba` as a fork of a process that has imported the large libraries.

Importing them takes most of a small run's time. Our own packages are imported anew in each fork.
"""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import forkserver

_FORKS = multiprocessing.get_context("forkserver")
# wandb is not among them: it makes a folder when it is imported, which the first fork would delete.
_LIBRARIES = ["torch", "torch._dynamo", "lightning", "pandas", "scipy.stats"]


def start_forkserver():
    """Starts the process that imports the libraries, with today's environment variables."""
    _FORKS.set_forkserver_preload(_LIBRARIES)
    forkserver.ensure_running()


class Forked:
    """A run of `python -m mvba`, with those methods of `Popen` that the tests use.

    Args:
        arguments: what follows `mvba` on the command line.
        env: its environment variables, by default this process's.
        log: a file that gets its output, in place of `communicate`.
    """

    def __init__(self, arguments, env=None, log=None):
        out_reader, out_writer = _FORKS.Pipe(duplex=False)
        error_reader, error_writer = _FORKS.Pipe(duplex=False)
        readers = [out_reader, error_reader]
        writers = [out_writer, error_writer]
        arguments = list(map(str, arguments))
        environment = dict(env or os.environ)
        self._process = _FORKS.Process(
            target=_run_mvba, args=(arguments, environment, writers, log)
        )
        self._process.start()
        self.pid = self._process.pid
        for writer in writers:
            writer.close()
        threads = ThreadPoolExecutor()
        self._outputs = [threads.submit(_text_of, reader) for reader in readers]
        threads.shutdown(wait=False)

    @classmethod
    def as_cell(cls, command, env, stdout, **_):
        """Takes what a study gives to `Popen`."""
        return cls(command[3:], env, log=stdout.name)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def terminate(self):
        self._process.terminate()

    def kill_group(self):
        if self.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)

    def communicate(self, timeout=None):
        outputs = tuple(output.result(timeout) for output in self._outputs)
        self._process.join(timeout)
        return outputs


def _text_of(reader):
    with reader, open(reader.fileno(), closefd=False) as pipe:
        return pipe.read()


def _run_mvba(arguments, environment, writers, log):
    os.setsid()
    for descriptor, writer in enumerate(writers, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND) if log else writer.fileno(), descriptor)
        writer.close()
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # a loader's workers start as usual
    sys.path.insert(0, os.getcwd())
    sys.argv[1:] = arguments
    try:
        runpy.run_module("mvba", run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # a fork would leave without them
