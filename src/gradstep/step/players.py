"""Weak lists of the live optimizers' parts, since their parameters may overlap."""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """Unlike a `WeakSet`, it is quick, and may be read while another thread changes it."""

    def __init__(self) -> None:
        self.members: dict[int, weakref.ref[T]] = {}

    def add(self, member: T) -> None:
        if (key := id(member)) not in self.members:
            forget = self.members.pop
            self.members[key] = weakref.ref(member, lambda _: forget(key, None))

    def discard(self, member: T) -> None:
        self.members.pop(id(member), None)

    def others(self, own: object = None) -> list[T]:
        found = (reference() for reference in self.members.copy().values())
        return [member for member in found if member is not None and member is not own]
