"""The gradients of one step, and their accumulation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.dtensor import copy_all
from gradstep.compat.internals import foreach_add_, foreach_mul_
from gradstep.kernels.element import new_like, working_dtype
from gradstep.kernels.sparse import summed
from gradstep.step.backward import any_tensor
from gradstep.step.buffers import Buffers
from gradstep.step.parameters import Parameters

_device, _is_sparse = attrgetter("device"), attrgetter("is_sparse")


def _nothing() -> None:
    pass


@dataclass(slots=True)
class Gradients:
    """The weighted sum of a window's gradients is `unit * tensors`, over `examples` examples.

    Holding the unit apart lets a single `backward` keep autograd's own tensors, with no copy.
    """

    parameters: list[Tensor]
    tensors: list[Tensor | None]
    unit: float = 1.0
    examples: float = 1.0
    loss_scale: float | None = None
    owned: bool = False  # whether the tensors are sums of our own, which we may add to in place
    borrowed: bool = False  # whether the user can reach them, as through `.grad`
    is_from_python: bool = False  # whether a custom function or compiled code may have made them
    is_raw: bool = False  # whether `loss.backward()` left them, under a scale that is not ours
    spreads: list[Tensor | None] | None = None  # of the replicas' gradients around these
    buffers: Buffers | None = None  # where sums may go
    consume: Callable[[], None] = _nothing  # tells their source that a step has used them
    # Privacy's tensors exist only once all ranks have agreed on `terms`, and noise was added.
    withheld: Callable[[], list[Tensor | None]] | None = None
    terms: object = None

    def release(self) -> "Gradients":
        if self.withheld is not None:
            self.tensors, self.withheld = self.withheld(), None
        return self

    @classmethod
    def empty_like(cls, other: "Gradients") -> "Gradients":
        return cls(other.parameters, [None] * len(other.tensors), other.unit, 0, owned=True)

    def unscale(self) -> float:
        """The factor that turns the tensors into the true, averaged gradient."""
        if self.examples == 0:
            raise RuntimeError(
                "every backward of this step had count=False or weight=0, so there is no number "
                "of examples to average over. Count them in one of the calls."
            )
        return self.unit / self.examples

    def align(self, parameters: list[Tensor]) -> None:
        """Follows a change of the optimizer's parameters in mid-window."""
        if parameters is not self.parameters:
            known = dict(zip(self.parameters, self.tensors, strict=True))
            self.parameters, self.tensors = parameters, [known.get(p) for p in parameters]

    def own(self) -> None:
        """Autograd may hand one tensor to two parameters, or write it again in its next pass."""
        if not self.owned:
            if sums := self.buffers and self.buffers.add_in_bulk(None, self, 1.0):
                self.tensors = sums
            else:
                self._take(self.tensors, _present(self.tensors))
            self.owned, self.borrowed = True, False

    def add(self, new: "Gradients") -> None:
        """Adds in float32 or wider. A sum stays sparse while all of its terms are."""
        self.align(new.parameters)
        self.own()
        ratio, sums = new.unit / self.unit, self.tensors if any_tensor(self.tensors) else None
        if added := self.buffers and self.buffers.add_in_bulk(sums, new, ratio):
            self.tensors = added
        else:
            self._add_each(new.tensors, ratio)
        self.examples += new.examples
        self.loss_scale = new.loss_scale or self.loss_scale

    @torch.no_grad()
    def _add_each(self, terms: list[Tensor | None], ratio: float) -> None:
        sums, rows = self.tensors, _present(terms)
        if _any_sparse(sums) or _any_sparse(terms):
            rows = [i for i in rows if not self._add_if_sparse(i, terms[i], ratio)]
        if later := [i for i in rows if sums[i] is not None]:
            totals: list[Any] = [sums[i] for i in later]
            added = _alike([terms[i] for i in later], totals)
            if ratio != 1 and totals[0].is_cpu:  # which must round as the kernel does
                for total, term in zip(totals, added, strict=True):
                    total.add_(term.to(total.dtype) * ratio)
            else:
                foreach_add_(totals, added, alpha=ratio)
        if len(later) < len(rows):
            firsts = self._take(terms, [i for i in rows if sums[i] is None])
            if ratio != 1:
                foreach_mul_(firsts, ratio)

    def give_up_buffers(self) -> None:
        """The user may keep a `.grad`, so the next step must not write there."""
        if self.buffers is not None:
            self.buffers.clear()

    @torch.no_grad()
    def in_unit(self, unit: float) -> list[Tensor | None]:
        """As tensors that `.grad` can take."""
        ratio, pairs = self.unit / unit, zip(self.tensors, self.parameters, strict=True)
        self.give_up_buffers()
        return [
            None if x is None else (x if ratio == 1 else x * ratio).to(p.grad_dtype or x.dtype)
            for x, p in pairs
        ]

    def copies(self) -> list[Tensor | None]:
        """In float32 or wider. Sparse ones stay sparse."""
        copy = Gradients(self.parameters, list(self.tensors))
        copy.own()
        return copy.tensors

    def _add_if_sparse(self, row: int, term: Any, ratio: float) -> bool:
        """Returns False, and does nothing, unless there is a sum, and it or the term is sparse."""
        total = self.tensors[row]
        if total is None or not (total.is_sparse or term.is_sparse):
            return False
        if not term.is_sparse:
            (dense,) = self._take({row: term}, [row])
            dense.mul_(ratio).add_(total)
        elif total.is_sparse:
            self.tensors[row] = total.add(term.to(total), alpha=ratio).coalesce()
        else:
            total.add_(term.to(total), alpha=ratio)
        return True

    @torch.no_grad()
    def _take(self, tensors: Any, rows: list[int]) -> list[Any]:
        """Makes copies of these rows of `tensors` our own."""
        if sparse := [i for i in rows if tensors[i].is_sparse]:
            for i in sparse:
                like = self.parameters[i]
                self.tensors[i] = tensors[i].to(like.device, working_dtype(like.dtype), copy=True)
            self._take(tensors, [i for i in rows if i not in sparse])
            return [self.tensors[i] for i in rows]
        parameters = [self.parameters[i] for i in rows]
        rooms = self.buffers.like(parameters) if self.buffers else list(map(new_like, parameters))
        copy_all(rooms, _alike([tensors[i] for i in rows], rooms))
        for i, room in zip(rows, rooms, strict=True):
            self.tensors[i] = room
        return rooms


def to_caller(
    gradients: Gradients, parameters: Parameters, is_sparse: list[bool]
) -> dict[str, Tensor]:
    """Copies of the true gradients. `is_sparse` says which groups take sparse steps."""
    unscale, result = gradients.unscale(), {}
    for name, group, x in zip(parameters.names, parameters.groups, gradients.copies(), strict=True):
        if x is not None and x.is_sparse:
            x = summed(x, name) if is_sparse[group] else summed(x, name).to_dense()
        if x is not None:
            result[name] = x.mul_(unscale)
    return result


def from_caller(
    given: Mapping[str, Tensor | None],
    parameters: Parameters,
    accumulated: Gradients | None,
    loss_scale: float | None,
) -> Gradients:
    """They stand for the accumulated gradients, so an overflow in them still moves the scale."""
    if not isinstance(given, Mapping):
        raise TypeError(f"apply takes a dict of gradients by name, not a {type(given).__name__}")
    if unknown := given.keys() - set(parameters.names):
        raise ValueError(
            f"apply got a gradient for {min(map(repr, unknown))}, which is no parameter of this "
            f"optimizer. Its names are like {parameters.names[0]!r}."
        )
    for name, x in given.items():
        if x is not None and not (isinstance(x, Tensor) and x.is_floating_point()):
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"the gradient of {name} must be a floating-point tensor, not {kind}")
    pairs = zip(parameters.names, parameters.tensors, strict=True)
    tensors = [given.get(name) if parameter.requires_grad else None for name, parameter in pairs]
    tensors = [None if x is None else x.detach() for x in tensors]  # which resolves a placeholder
    tensors = [x if x is None or x.layout is torch.strided else x.to_sparse_coo() for x in tensors]
    # Among replicas, one that has no gradient must not count.
    weight = (accumulated and accumulated.examples) or float(bool(_present(tensors)))
    scale = accumulated.loss_scale if accumulated else loss_scale
    return Gradients(parameters.tensors, tensors, weight, weight, scale, borrowed=True)


def _present(tensors: list[Tensor | None]) -> list[int]:
    return [i for i, tensor in enumerate(tensors) if tensor is not None]


def _any_sparse(tensors: list[Tensor | None]) -> bool:
    return any(map(_is_sparse, [tensor for tensor in tensors if tensor is not None]))


def _alike(tensors: list[Any], sums: list[Tensor]) -> list[Tensor]:
    """On the devices of the sums."""
    if list(map(_device, tensors)) == list(map(_device, sums)):
        return tensors
    return [tensor.to(total) for tensor, total in zip(tensors, sums, strict=True)]
