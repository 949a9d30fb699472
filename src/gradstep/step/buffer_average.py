"""The Polyak average of floating-point buffers, such as batch norm's running statistics."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.compat.internals import buffers_of, flatten_tensors
from gradstep.kernels import checks
from gradstep.kernels.element import TRAINABLE, upcast, working_dtype
from gradstep.step.averaging import saved_buffers
from gradstep.step.parameters import Parameters, plain_name
from gradstep.step.report import Report

Place = tuple[nn.Module, str]


class BufferAverage:
    """Each starts as its buffer at the first update. They lie in one flat tensor for each dtype."""

    _pending: tuple[list[Tensor], float, Report] | None

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._values: dict[Place, Tensor] = {}
        self._updates = 0  # that the values have taken in
        self._forget_layout()

    def observe(self, decay: float, report: Report) -> None:
        """After a step. It notes the buffers now, since a GPU tells only later if that counts."""
        if self._version == self._parameters.version and not self._places:
            return
        self._resolve()
        live = [buffers_of(layer).get(name) for layer, name in self._places]
        if self._version != self._parameters.version or not self._guard.check(*live):
            live = self._lay_out()
        with torch.no_grad():
            parts = ([live[i] for i in kind] for kind in self._kinds)
            # A single tensor would come back as a view.
            seen = [flatten_tensors(x) if len(x) > 1 else x[0].flatten().clone() for x in parts]
        self._pending = seen, decay, report

    def values(self) -> dict[Tensor, Tensor]:
        """By buffer. One that has no average yet is left out."""
        self._resolve()
        found = ((buffers_of(layer).get(name), x) for (layer, name), x in self._values.items())
        return {buffer: x for buffer, x in found if buffer is not None and buffer.shape == x.shape}

    def tensors(self) -> list[Tensor]:
        """The buffers that are averaged."""
        return list(self._floating().values())

    def give(self, buffer: Tensor, value: Tensor) -> None:
        self._resolve()
        places = (place for place, live in self._floating().items() if live is buffer)
        self._values |= {place: upcast(value).clone() for place in places}
        self._forget_layout()

    def state_dict(self, with_all_keys: bool) -> dict[str, Tensor]:
        """torch loads a full state by a fresh optimizer's keys. An empty tensor is no average."""
        self._resolve()
        values = self._values
        if with_all_keys:
            values = {at: buffer.new_empty(0) for at, buffer in self._floating().items()} | values
        return {name: values[at].clone() for name, at in self._named() if at in values}

    def load_state_dict(self, saved: Mapping[str, Tensor], updates: int) -> None:
        """A buffer that has no saved average starts from its live value."""
        places = dict(self._named())
        if len(places) == len(saved) and places.keys() != saved.keys():  # they were renamed
            saved = dict(zip(places, saved.values(), strict=True))
        self._values = {places[n]: x.clone() for n, x in saved.items() if n in places and x.numel()}
        self._updates = updates
        self._forget_layout()

    def __getstate__(self) -> dict[str, Any]:
        self._resolve()
        return {key: vars(self)[key] for key in ("_parameters", "_values", "_updates")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._forget_layout()

    def _forget_layout(self) -> None:
        self._version, self._places = -1, list[Place]()
        self._flats: list[Tensor] = []
        self._pending = None

    def _floating(self) -> dict[Place, Tensor]:
        return {
            (layer, name): buffer
            for layer in self._parameters.layers
            for name, buffer in saved_buffers(layer)
            if buffer.dtype in TRAINABLE
        }

    def _named(self) -> list[tuple[str, Place]]:
        roots = self._parameters.roots
        prefixes = {layer: name for root in roots for name, layer in root.named_modules()}
        named: dict[str, Place] = {}
        for layer, name in self._floating():
            key = plain_name(f"{prefixes.get(layer, '')}.{name}").lstrip(".")
            named[f"{key}#{len(named)}" if key in named else key] = layer, name
        return list(named.items())

    def _lay_out(self) -> list[Any]:
        found, kinds = self._floating(), defaultdict(list)
        self._places, live = list(found), list(found.values())
        for i, buffer in enumerate(live):
            kinds[buffer.device, buffer.dtype].append(i)
        self._kinds, self._shapes = list(kinds.values()), [buffer.shape for buffer in live]
        self._version, self._guard, self._flats = self._parameters.version, checks.guard(live), []
        return live

    def _resolve(self) -> None:
        if self._pending is None:
            return
        (seen, decay, report), self._pending = self._pending, None
        # Under parameter servers, other workers may have made several updates meanwhile.
        count, self._updates = report.updates - self._updates, report.updates
        if count <= 0:
            return
        self._flats = self._flats or list(map(self._gather, self._kinds, seen))
        for flat, live in zip(self._flats, map(upcast, seen), strict=True):
            moved = flat.lerp(live, 1 - decay**count)
            torch.where(moved.isfinite(), moved, live, out=flat)  # a mask may hold infinities

    @torch.inference_mode(False)
    def _gather(self, kind: list[int], live: Tensor) -> Tensor:
        flat = live.to(working_dtype(live.dtype), copy=True)
        for i, part in zip(kind, flat.split([self._shapes[i].numel() for i in kind]), strict=True):
            view, earlier = part.view(self._shapes[i]), self._values.get(self._places[i])
            if earlier is not None and earlier.shape == view.shape:
                view.copy_(earlier)
            self._values[self._places[i]] = view
        return flat
