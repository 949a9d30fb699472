"""Module hooks: ours on the model, and the user's on its copies."""

from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary, finalize

from torch import nn
from torch.compiler import is_exporting

from gradstep.compat.compile import untraced

_TABLES = [name for name, x in vars(nn.Module()).items() if "ward" in name and isinstance(x, dict)]


class Observer(Protocol):
    def before_pass(self) -> None: ...
    def after_pass(self) -> None: ...


class _Hooks:
    """They are plain functions that look this up, so the model can still be copied and pickled."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.observers = module, WeakSet[Observer]()
        for handle in (
            module.register_forward_pre_hook(_before_pass, prepend=True),
            module.register_forward_hook(_after_pass, always_call=True),
        ):
            finalize(self, handle.remove)


_hooks = WeakValueDictionary[int, _Hooks]()


def observe(module: nn.Module, observer: Observer) -> object:
    """While it holds the result, `observer` is told of each forward pass of `module`."""
    hooks = _hooks[id(module)] = _hooks.get(id(module)) or _Hooks(module)
    hooks.observers.add(observer)
    return hooks


@untraced
def _before_pass(module: nn.Module, arguments: Any) -> None:
    if not is_exporting() and (hooks := _hooks.get(id(module))):
        for observer in hooks.observers:
            observer.before_pass()


@untraced
def _after_pass(module: nn.Module, arguments: Any, output: Any) -> None:
    if not is_exporting() and (hooks := _hooks.get(id(module))):
        for observer in hooks.observers:
            observer.after_pass()


class SharedHooks:
    """Gives a module's copy the forward and backward hooks that the module gains or loses."""

    def __init__(self, original: nn.Module, copy: nn.Module) -> None:
        self._original, self._copy = original, copy
        self._tables = [vars(original)[name] for name in _TABLES]
        self._keys = list(map(list, self._tables))

    def follow(self) -> bool:
        """Returns whether a hook that runs before the forward pass has come."""
        if not (any(self._tables) or any(self._keys)):
            return False
        if (keys := list(map(list, self._tables))) == self._keys:
            return False
        has_new_pre_hook = False
        for name, table, before in zip(_TABLES, self._tables, self._keys, strict=True):
            own = vars(self._copy)[name]
            for key in set(before) - table.keys():
                own.pop(key, None)
            for key in table:
                if key not in before and table[key] not in (_before_pass, _after_pass):
                    own[key] = table[key]
                    has_new_pre_hook |= "pre_hooks" in name
        for name, flag in vars(self._original).items():
            if name.endswith("backward_hook"):  # says which kind the backward hooks are
                vars(self._copy)[name] = flag
        self._keys = keys
        return has_new_pre_hook
