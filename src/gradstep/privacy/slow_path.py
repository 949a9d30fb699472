"""Tells the user, once, which tensors have no fast path."""

from collections.abc import Sequence

from gradstep.step.warning import warn_at_users_line


class SlowPathWarning:
    """It waits for the step: examples that mix look slow too, and have an error of their own."""

    def __init__(self) -> None:
        self._slow = set[int]()
        self._was_given = False

    def note(self, slow: set[int]) -> None:
        self._slow = slow or self._slow

    def warn(self, names: Sequence[str]) -> None:
        if self._slow and not self._was_given:
            self._was_given = True
            some = ", ".join(names[i] for i in sorted(self._slow)[:5])
            warn_at_users_line(
                f"{len(self._slow)} tensors ({some}) have a use with no fast path for clipping "
                "examples. They take an exact, slower one, which replays each example."
            )
