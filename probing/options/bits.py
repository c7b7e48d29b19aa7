"""The options of the task `bits`."""

from dataclasses import dataclass

from probing.options.common import bounded


@dataclass
class BitOptions:
    """The options of the task `bits`.

    Args:
        bit_scenes: Scenes to train the readouts of bits on. A fifth as many validate them, and half
            as many test them.
        bit_steps: Training steps of each readout of bits.
    """

    bit_scenes: int = bounded(1600, 20, 10**5)
    bit_steps: int = bounded(600, 1, 10**5)
