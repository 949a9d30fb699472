"""Keeps every optimizer still while private training runs the user's loop on trial batches."""

import threading


class _Suspension(threading.local):
    active = False
    intercepted = False  # whether a call was left out

    def intercepts(self) -> bool:
        """Whether the calling optimizer must do nothing."""
        if self.active:
            self.intercepted = True
        return self.active


suspension = _Suspension()
