"""The architecture of DLT's encoder (Fig. 1b). This module does not import JAX."""

from typing import NamedTuple

PATCH_SIZE = 32
MID_GRAY = 0.5


class Architecture(NamedTuple):
    """The hyperparameters that are stored with an encoder's weights."""

    widths: tuple[int, ...] = (2560, 1024, 512, 256)
    activation: str = "sigmoid"
    colour: bool = False

    @property
    def input_size(self) -> int:
        """The number of values in a flattened patch."""
        return PATCH_SIZE**2 * (3 if self.colour else 1)
