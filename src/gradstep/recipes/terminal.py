"""What the command prints. No file's name can steer the terminal, and no lost reader ends a run."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


def say(*lines: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = "\n".join(map(escaped, lines))
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def escaped(text: str) -> str:
    """One line, with each control character spelled out as Python does."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


@contextlib.contextmanager
def dispensable_output() -> Iterator[None]:
    """Inside, output that cannot be written is dropped.

    Ctrl-C also ends a `tee` behind the command, and a terminal may close. The run must still save.
    """
    with (
        contextlib.redirect_stdout(_Dispensable(sys.stdout)),
        contextlib.redirect_stderr(_Dispensable(sys.stderr)),
    ):
        yield


class _Dispensable:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None if the shell closed it

    def write(self, text: str) -> int:
        with self._giving_up():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._giving_up():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Or Python would fail again when it flushes at exit, and change the exit status.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
