"""Ctrl-C and other requests to end, put off until the iteration is whole."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_ECHO = 1  # second, within which a launcher may pass on a signal that this process got too
_URGENT = signal.SIGINT, signal.SIGTERM
# A closed terminal, and the notice that a job's time is running out. Windows has none of them.
_NOTICES = [s for s in signal.Signals if s.name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")]


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a signal came. A later urgent one raises at once."""
    times: list[float] = []

    def note(number: int, _: object) -> None:
        times.append(time.monotonic())
        if number in _URGENT and times[-1] - times[0] > _ECHO:
            raise KeyboardInterrupt

    # Only those that would end the process: under nohup, a closed terminal must not stop the run.
    fatal = [number for number in _NOTICES if signal.getsignal(number) == signal.SIG_DFL]
    with _handled([*_URGENT, *fatal], note):
        yield lambda: bool(times)


def notices_ignored() -> contextlib.AbstractContextManager[None]:
    """Processes that start inside ignore them for good, and so are there for the last save."""
    return _handled(_NOTICES, signal.SIG_IGN)


@contextlib.contextmanager
def _handled(numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
