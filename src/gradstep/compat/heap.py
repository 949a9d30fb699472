"""Finds what torch keeps no list of: a parameter's module, wrapper and other optimizers."""

import gc
from collections.abc import Callable
from itertools import compress
from typing import TypeVar

T = TypeVar("T")


def live_objects(kind: type[T]) -> list[T]:
    """It takes tens of milliseconds, so keep the answer."""
    # `isinstance` would ask each object for its `__class__`, which proxies answer with warnings.
    objects = gc.get_objects()
    types = list(map(type, objects))
    wanted = {each for each in set(types) if kind in type.__getattribute__(each, "__mro__")}
    return list(compress(objects, map(wanted.__contains__, types)))


def among_living(find: Callable[[], T | None]) -> T | None:
    """An optimizer that was dropped may linger in a cycle, so a find counts after a collection."""
    if find() is None:
        return None
    gc.collect()
    return find()
