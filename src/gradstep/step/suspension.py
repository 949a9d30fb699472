"""Keeps every optimizer still while private training runs the user's loop on trial batches."""

import threading


class _Suspension(threading.local):
    active = False


suspension = _Suspension()
