"""Reaches the places of Lightning's loop at which it calls no callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, `owner.name(...)` calls `wrapper(the method, ...)`. The class stays as it is."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = partial(wrapper, getattr(owner, name))
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)
