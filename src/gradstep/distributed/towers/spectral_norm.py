"""Under spectral norm, each pass takes a power iteration. All towers must take the same ones."""

from torch import Tensor, nn

from gradstep.compat.internals import buffers_of, version_of
from gradstep.distributed.towers import hooks


def vectors_of(module: nn.Module) -> list[str]:
    """The names of the singular vectors, in either of torch's spectral norms."""
    buffers = buffers_of(module)
    stems = [name[:-1] for name in buffers if name.endswith("_u") and f"{name[:-1]}v" in buffers]
    return [stem + letter for stem in stems for letter in "uv"]


class PowerIteration:
    """A copy starts a step from the vectors that the model started it from, and then goes alone."""

    def __init__(self, original: nn.Module) -> None:
        self._original, self.names = original, vectors_of(original)
        self._start: dict[str, Tensor] = {}
        self._start_mark: object = None
        self.restart()
        self._hooks = hooks.observe(original, self)

    def restart(self) -> None:
        self._after_pass: object = None
        self._taken: object = None

    def before_pass(self) -> None:
        if self._original.training and self._mark() != self._after_pass:
            self._start_mark = self._mark()
            self._start = {name: vector.clone() for name, vector in self._vectors().items()}

    def after_pass(self) -> None:
        if self._original.training:
            self._after_pass = self._mark()

    def take(self) -> dict[str, Tensor]:
        """What the copy has to load before its next pass."""
        if not self._original.training:
            self.restart()
            return self._vectors()
        mark, vectors = self._mark(), self._vectors()
        if mark == self._after_pass:
            mark, vectors = self._start_mark, self._start
        is_new, self._taken = mark != self._taken, mark
        return vectors if is_new else {}

    def _vectors(self) -> dict[str, Tensor]:
        return {name: buffers_of(self._original)[name] for name in self.names}

    def _mark(self) -> object:
        return [(id(vector), version_of(vector)) for vector in self._vectors().values()]
