"""A quick way to learn that dictionaries which users can edit still hold the same objects."""

from collections.abc import Iterable
from operator import is_
from typing import Any


class IdentityGuard:
    def __init__(self, places: Iterable[tuple[dict[Any, Any], Any]] = ()) -> None:
        """Notes what each dictionary holds now under the key that is paired with it."""
        self._dictionaries: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        for dictionary, key in places:
            self._dictionaries.append(dictionary)
            self._keys.append(key)
        self._objects = list(map(dict.get, self._dictionaries, self._keys))

    def hold(self) -> bool:
        return all(map(is_, map(dict.get, self._dictionaries, self._keys), self._objects))


def same_objects(a: list[Any], b: list[Any]) -> bool:
    """`a == b` would compare tensors by value."""
    return len(a) == len(b) and all(map(is_, a, b))
