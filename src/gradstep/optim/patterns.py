"""What a pattern of `gs.select` matches."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import Tensor, nn

from gradstep.step.parameters import plain_name
from gradstep.step.warning import warn_at_users_line

Pattern: TypeAlias = (
    str | type[nn.Module] | nn.Module | Callable[[str, Tensor], object] | Iterable["Pattern"]
)
_FROM_ROOT, _ANYWHERE = "^", "**."


def matching(
    pattern: Pattern, root: nn.Module, tensors: dict[str, Tensor], must_match: bool
) -> set[str]:
    """Names among `tensors`, which has every name of every parameter and buffer of `root`."""
    if isinstance(pattern, str):
        if not (found := _named(pattern, tensors)):
            _report_miss(pattern, tensors, must_match)
        return found
    if isinstance(pattern, type | nn.Module):
        kind = pattern if isinstance(pattern, type) else ()
        modules = root.named_modules(remove_duplicate=False)
        paths = [plain_name(name) for name, x in modules if x is pattern or isinstance(x, kind)]
        if not paths and isinstance(pattern, nn.Module):
            raise ValueError(f"this {type(pattern).__name__} is no part of the model")
        prefixes = tuple(path and f"{path}." for path in paths)
        return {name for name in tensors if name.startswith(prefixes)}
    if callable(pattern):
        buffers = set(map(id, root.buffers()))
        return {name for name, x in tensors.items() if id(x) not in buffers and pattern(name, x)}
    if isinstance(pattern, Iterable) and not isinstance(pattern, Tensor):
        return {name for each in pattern for name in matching(each, root, tensors, must_match)}
    raise TypeError(
        "a pattern is a string, a module, a class of modules or a function of a name and a "
        f"parameter, not a {type(pattern).__name__}"
    )


def _named(pattern: str, tensors: dict[str, Tensor]) -> set[str]:
    if pattern.startswith(_FROM_ROOT):
        return _under(pattern.removeprefix(_FROM_ROOT), tensors)
    bare = pattern.removeprefix(_ANYWHERE)
    at_root, further = _under(bare, tensors), _under(f"*.{bare}", tensors)
    if bare != pattern or not at_root:
        return at_root | further
    child = f"{pattern.partition('.')[0]}."
    taken = {id(tensors[name]) for name in at_root}
    others = [name for name in further if id(tensors[name]) not in taken]
    if others and not any(name.startswith(child) for name in at_root):
        raise ValueError(
            f"the pattern {pattern!r} matches {min(at_root)} at the root, and {min(others)} "
            f"further in. Write {_ANYWHERE + pattern!r} for all, or {_FROM_ROOT + pattern!r} for "
            "those at the root."
        )
    return at_root


def _under(pattern: str, names: Iterable[str]) -> set[str]:
    return {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}


def _report_miss(pattern: str, names: Iterable[str], must_match: bool) -> None:
    """One list of exclusions may serve many models, so there only a likely slip is pointed out."""
    if must_match:
        tops = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
        raise ValueError(f"the pattern {pattern!r} matches nothing. Names start with: {tops}")
    words = {word for name in names for word in name.split(".")}
    for word in sorted(set(pattern.split(".")) - words):
        if close := get_close_matches(word, words, n=1, cutoff=0.75):
            return warn_at_users_line(
                f"exclude={pattern!r} matches nothing, but the model has a {close[0]!r}"
            )
