"""`opt.averaged_model`: a frozen copy of a module whose tensors are the average."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.compat.compile import run_when_traced
from gradstep.compat.internals import (
    buffers_of,
    increment_versions,
    parameters_of,
    replace_tensors,
    unsaved_buffers_of,
    version_of,
)
from gradstep.optim.selection import select
from gradstep.step.averaging import as_dtype_of, saved_buffers
from gradstep.step.parameters import Parameters
from gradstep.step.players import Registry


class Source(Protocol):
    generation: int

    @property
    def lock(self) -> Any: ...

    def values(self) -> dict[Tensor, Tensor]: ...

    def start_from(self, values: dict[Tensor, Tensor]) -> None: ...


class Twin:
    """Its module asks for a refresh whenever one of its parameters or buffers is looked up.

    So it shows the weights as the user left them after the step, and follows a move of the model.
    """

    def __init__(self, module: nn.Module, parameters: Parameters, source: Source) -> None:
        module = select(module).root
        _check(module, parameters)
        self.module, self.source, self.is_compiled = _hollow_copy(module), source, False
        self._links: list[_Link] = []
        for live, twin in zip(module.modules(), self.module.modules(), strict=True):
            weights = [name for name, p in parameters_of(live).items() if p is not None]
            buffers = [name for name, _ in saved_buffers(live)]
            caches = [n for n in unsaved_buffers_of(live) if buffers_of(live).get(n) is not None]
            replace_tensors(
                twin,
                self._follow(parameters_of(live), parameters_of(twin), weights),
                self._follow(buffers_of(live), buffers_of(twin), buffers, caches),
            )
            if weights:
                twin.register_load_state_dict_pre_hook(_before_load)
        self.module.register_load_state_dict_post_hook(_after_load)
        self.module.eval()
        _every_twin.add(self)

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        with self.source.lock:
            if stale := [link for link in self._links if link.is_stale(self.source.generation)]:
                values = self.source.values()
                for link in stale:
                    link.take(values, self.source.generation)
                torch.clear_autocast_cache()

    def hand_back(self) -> None:
        """What was loaded into the twin is the start of the averages that do not exist yet."""
        self.source.start_from(dict(pair for link in self._links for pair in link.unaveraged()))

    def _follow(
        self, live: Any, own: Any, names: list[str], caches: Sequence[str] = ()
    ) -> dict[str, Any]:
        tensors = _Tensors(own)
        tensors.twin, tensors.key = self, id(self)
        tensors.links = {name: _Link(live, tensors, name) for name in names}
        tensors.links |= {name: _CacheLink(live, tensors, name) for name in caches}
        self._links += tensors.links.values()
        return tensors


class _Link:
    """One tensor of a twin, and the live one that it stands for."""

    def __init__(self, live: dict[str, Tensor], own: dict[str, Any], name: str) -> None:
        self._live, self._own, self._name, self._first = live, own, name, live[name]
        self._has_average, self._kind = False, _kind(self._first)
        self._seen: object = None
        self._is_private = False  # whether the twin's memory is its own

    def is_stale(self, generation: int) -> bool:
        return self._stamp(generation) != self._seen

    def take(self, values: dict[Tensor, Tensor], generation: int) -> None:
        live, own = self._original(), dict.get(self._own, self._name)
        value, self._has_average = values.get(live, live.data), live in values
        if own is not None:
            # It follows a move of the model, and otherwise stays where the user has put it.
            like, self._kind = live if _kind(live) != self._kind else own, _kind(live)
            cast = as_dtype_of(like, value)
            if cast is value and isinstance(own, nn.Parameter):
                own.data, self._is_private = value, False
            elif self._is_private and (_kind(own), own.shape) == (_kind(cast), cast.shape):
                own.data.copy_(cast)
            else:
                own.data, self._is_private = cast.clone() if cast is value else cast, True
            increment_versions([own])
        self._seen = self._stamp(generation)

    def part_from_model(self) -> None:
        """Until it has an average, it has the live tensor's memory, which a load must not reach."""
        own = dict.get(self._own, self._name)
        if own is not None and not (self._has_average or self._is_private):
            own.data, self._is_private = own.data.clone(), True

    def unaveraged(self) -> list[tuple[Tensor, Any]]:
        """The live tensor and the twin's, if the twin has one of its own and it is no average."""
        own = dict.get(self._own, self._name)
        return [(self._original(), own)] * (self._is_private and not self._has_average)

    def _original(self) -> Tensor:
        """Pruning keeps a parameter under another name."""
        found = self._live.get(self._name)
        return self._first if found is None else found

    def _stamp(self, generation: int) -> object:
        live = self._original()
        if self._has_average:
            return generation, _kind(live)
        return generation, live.data_ptr(), not live.is_inference() and version_of(live)


class _CacheLink(_Link):
    """A buffer that is not saved. The twin looks after its values, and it only follows moves."""

    def take(self, values: dict[Tensor, Tensor], generation: int) -> None:
        own, self._seen = dict.get(self._own, self._name), self._stamp(generation)
        if own is not None and self._seen != self._kind:
            self._own[self._name] = own.to(self._original())
        self._kind = _kind(self._original())

    def _stamp(self, generation: int) -> object:
        return _kind(self._original())


class _Tensors(dict[str, Any]):
    """Takes the place of a module's dict of parameters or of buffers."""

    twin: Twin
    key: int
    links: dict[str, _Link]

    def __getitem__(self, name: str) -> Any:
        if is_dynamo_compiling():
            _note_compiled(self.key)
        elif (link := self.links.get(name)) and link.is_stale(self.twin.source.generation):
            self.twin.refresh()
        return dict.__getitem__(self, name)

    def items(self) -> Any:
        for name in self:
            self[name]
        return dict.items(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a twin stands still."""
        return dict, (), None, None, iter(self.items())


_every_twin = Registry[Twin]()


def _before_load(layer: nn.Module, *arguments: Any) -> None:
    if isinstance(tensors := parameters_of(layer), _Tensors):  # and not in a copy of a twin
        tensors.twin.refresh()
        for link in tensors.links.values():
            link.part_from_model()


def _after_load(module: nn.Module, incompatible_keys: Any) -> None:
    if isinstance(tensors := parameters_of(module), _Tensors):
        tensors.twin.hand_back()


@run_when_traced
def _note_compiled(key: int) -> None:
    """Compiled code looks nothing up, so from now on each step refreshes this twin."""
    if (twin := _every_twin.members[key]()) is not None:
        twin.is_compiled = True
        twin.refresh()


def _kind(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def _check(module: nn.Module, parameters: Parameters) -> None:
    tensors = list(module.parameters())
    if parameters.ids.isdisjoint(map(id, tensors)):
        raise ValueError("this optimizer trains no parameter of that module, so it has no average")
    if any(map(is_lazy, tensors)):
        raise ValueError("the module is still lazy: run it once before averaged_model")
    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    if is_scripted or dtensor.any_sharded(tensors) or dtensor.is_under_fsdp(module):
        raise TypeError(
            "averaged_model copies the module, which FSDP and TorchScript do not allow. Use "
            "`with opt.averaged():`, or gs.load_average on a plain module."
        )


@torch.inference_mode(False)
def _hollow_copy(module: nn.Module) -> nn.Module:
    """A deep copy in which frozen parameters have the memory of the original's."""
    known: dict[int, Any] = {id(p): nn.Parameter(p.data, False) for p in module.parameters()}
    # What a forward pass has left, as the old weight_norm does, cannot be copied with its graph.
    known |= {id(x): x.detach().clone() for x in _attributes(module) if not x.is_leaf}
    return copy.deepcopy(module, known)


def _attributes(module: nn.Module) -> Iterator[Tensor]:
    for layer in module.modules():
        held = *vars(layer).values(), *buffers_of(layer).values()
        yield from (value for value in held if isinstance(value, Tensor))
