"""Helps malloc to hand the same pages to one large gradient after another.

Left alone, it gives them back to the system after every pass, and mapping them again takes nearly
as long as the pass.
"""

from torch import Tensor

SMALL = 2**15  # elements
_MAPPED_ALONE = 2**25  # bytes, from which on a block is no part of the heap


class Heap:
    def __init__(self) -> None:
        self._small: dict[int, Tensor] = {}
        self._top: Tensor | None = None  # the heap cannot shrink past a block that is in use

    def tidy(self, gradient: Tensor, row: int) -> Tensor:
        """What to hold in the place of a CPU gradient until its bucket is sent."""
        if gradient.numel() < SMALL:
            # Left where it is, it would split the free block that a large one needs.
            if row not in self._small:
                self._small[row] = gradient.clone()
            return self._small[row].copy_(gradient)
        is_higher = self._top is None or gradient.data_ptr() > self._top.data_ptr()
        if is_higher and gradient.nbytes < _MAPPED_ALONE:
            self._top = gradient
        return gradient
