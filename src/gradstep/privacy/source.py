"""The gradients of a private optimizer: clipped, counted, summed, and released with noise."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gradstep.kernels.element import working_dtype
from gradstep.optim.selection import Selection
from gradstep.privacy import mechanism
from gradstep.privacy.checks import errors
from gradstep.privacy.checks.checker import Checker, checked_batches
from gradstep.privacy.checks.other_optimizers import keep_others_off
from gradstep.privacy.lots import Sample
from gradstep.privacy.per_example import recurrent
from gradstep.privacy.per_example.clipping import Bound, Clipped
from gradstep.privacy.per_example.graph import Graph
from gradstep.privacy.sampling import SKIPPED, Sampler
from gradstep.step import backward
from gradstep.step.accumulator import Outline, Overlap, Plugin, ScaleFor, Source
from gradstep.step.gradients import Gradients
from gradstep.step.loss_scale import LossScaler
from gradstep.step.parameters import Parameters

_NEVER_EMPTY = 64  # the chance that such a lot is empty is below 1e-27
_CHANGED = "parameters were frozen, added or moved between backward and step"


@dataclass
class _Window:
    """What has happened since the last step."""

    sample: Sample
    clip: float | None = None  # with which its examples were clipped
    losses: int = 0
    fault: str | None = None  # why it must never be released


class _Batch(NamedTuple):
    losses: int
    clipped: Clipped | None


class PrivateSource(Source):
    def __init__(
        self, roster: Parameters, scaler: LossScaler, privacy: Plugin, sampler: Sampler
    ) -> None:
        super().__init__(roster, must_scale=False)
        self.privacy, self._sampler, self._scaler = privacy, sampler, scaler
        self._checker = Checker([])
        self._window: _Window | None = None
        self._sums = _Sums([])
        self._used_scale: float | None = None
        self._warned = False
        self._register()

    def admit(self, items: Sequence[object]) -> None:
        for item in items:
            if not isinstance(item, Selection):
                raise TypeError(
                    "a private optimizer must see the model's layers: pass a module or "
                    "gs.select(module, ...), and not its parameters"
                )
            if item.root not in self._checker.roots:
                self._checker.roots.append(item.root)
                recurrent.unfuse(item.root, owner=self)

    def complete(self, from_first_rank: Callable[[int], int]) -> None:
        mechanism = self._sampler.mechanism
        mechanism.meet_tensors(sum(p.requires_grad for p in self.roster.parameters))
        mechanism.name = from_first_rank(mechanism.name)

    # Backward

    def accumulate_lot(
        self, function: Callable[[Any], Any], lot: Any, backward: Callable[[Any], None]
    ) -> None:
        sample, checker = self._open_sample(), self._checker
        if lot is not self._sampler.lot:
            raise RuntimeError(
                "lot= takes the open lot of this optimizer's gs.Privacy, which is the one that "
                "privacy.lots or privacy.loader gave last. A lot is closed when the next is drawn."
            )
        try:
            size = sample.batch_size
            alone = bool(sample.indices) and size != 1 and checker.returns_scalar(function, sample)
            with closing(
                checked_batches(sample, [checker], 1 if alone else size, function)
            ) as each:
                for batch in each:
                    with torch.enable_grad():
                        losses = function(batch)
                        is_scalar = isinstance(losses, Tensor) and losses.dim() == 0
                        if is_scalar != alone:
                            checker.forget_result(function)
                        backward(losses[None] if is_scalar else losses)
                    del losses  # and with them a graph that a trial has kept
        except BaseException:
            sample.has_failed = True
            raise

    def rehearse(self, loss: Any, weight: Any, count: bool, scale_for: ScaleFor) -> None:
        if (sample := self._sampler.sample) is not None and sample.run is not None:
            sample.unstepped.add(id(self))
            try:
                sample.run.observe(self._checker, *self._read(loss, weight, count, scale_for))
            except Exception:
                sample.has_failed = True
                raise

    def differentiate(
        self,
        loss: Any,
        weight: Any,
        count: bool,
        retain_graph: bool,
        scale_for: ScaleFor,
        overlap: Overlap | None = None,
    ) -> _Batch:
        graph, bound = self._read(loss, weight, count, scale_for)
        sample, window, checker = self._open_sample(), self._open_window(), self._checker
        sample.unstepped.add(id(self))
        # The step reports a wrong count, as it must for a lot that falls short.
        if graph.examples + (window.losses if window else 0) > len(sample.indices):
            return _Batch(graph.examples, None)
        try:
            checker.guard.check()
            batch_layout = checker.clipper.survey(graph, checker.roots)
            clipped = checker.clipper.clip(graph, batch_layout, bound, retain_graph)
        except Exception:
            sample.has_failed = True
            checker.distrust()
            raise
        checker.note_backward(graph, batch_layout, clipped)
        if clipped.slow and graph.examples > 1 and not self._warned:
            self._warned = True
            names = ", ".join(self.roster.names[i] for i in clipped.slow[:5])
            warnings.warn(
                f"{len(clipped.slow)} tensors ({names}) have a use with no fast path for clipping "
                "examples. They take an exact, slower one, which replays each example.",
                stacklevel=4,
            )
        return _Batch(graph.examples, clipped)

    def keep(self, new: _Batch) -> None:
        window = self._open_window() or self._start_window()
        window.losses += new.losses
        window.clip = window.clip or self._sampler.mechanism.clip
        fault = window.fault or self._change(window)
        # If the sums are left half done, a second try would count some examples twice.
        window.fault = "a backward call of this step was cut short"
        if fault is None and new.clipped is not None:
            new.clipped.add_to(self._sums.by_index)
        window.fault = fault

    def _read(
        self, loss: Any, weight: Any, count: bool, scale_for: ScaleFor
    ) -> tuple[Graph, Bound]:
        losses = _check_losses(backward.only_loss(loss), weight, count)
        self._used_scale = scale = scale_for([losses])
        graph = Graph(backward.scaled(losses, scale or 1.0), self.roster.parameters)
        if not graph.nodes:
            backward.refuse_unreached(self.roster)
        mechanism = self._sampler.mechanism
        return graph, Bound(mechanism.clip, mechanism.per_tensor, scale or 1.0)

    # The step

    def take(self) -> Gradients:
        self._check()
        return self._release()

    def outline(self, optimizer: Any) -> Outline:
        """No rank tells another how many examples it drew: the first one names the divisor."""
        sampler, sample = self._sampler, self._check()
        sample.has_failed = True  # until the release, since another rank may raise
        examples = 0 if sampler.rank else sampler.mechanism.lot_size
        trainable = [p.requires_grad for p in self.roster.parameters]
        terms = sampler.mechanism.terms(), sample.noises, trainable
        return Outline(True, 1.0, examples, self._shown_scale(), terms=terms)

    def take_with_others(self, optimizer: Any) -> Gradients:
        """A rank with no examples is charged too, and may be the one that adds the noise."""
        return self._release()

    def _check(self) -> Sample:
        """Raises if a release would break the guarantee."""
        sample = self._open_sample()
        had_failed, sample.has_failed = sample.has_failed, True
        if self.any_grad():
            raise RuntimeError(
                "a private parameter has a .grad, which did not pass through clipping. Use "
                "opt.minimize(function, lot=lot), not loss.backward(). If another player's "
                "backward left it, call zero_grad() before the private backward."
            )
        window = self._open_window() or self._start_window()
        if fault := window.fault or self._change(window):
            self._window = None
            raise RuntimeError(f"no private step was taken, because {fault}")
        if window.losses != len(sample.indices):
            raise errors.miscount(len(sample.indices), window.losses, "lot")
        if not sample.is_read:
            raise RuntimeError(
                "not all of the lot's batches were read, so the losses cannot be its examples'"
            )
        if window.losses and not self._checker.is_satisfied:
            raise errors.unchecked()
        if sample.follows_a_skip:
            raise RuntimeError(SKIPPED)
        if not self._sums.was_released:
            self._sampler.mechanism.take_over(self._sums.parameters)
        sample.has_failed = had_failed
        return sample

    def _change(self, window: _Window) -> str | None:
        """The noise covers the sums and the clip as they are now, whatever the lot held."""
        if window.clip not in (None, self._sampler.mechanism.clip):
            return "clip was changed between backward and step"
        return None if self._sums.serves(self._trainable()) else _CHANGED

    def _release(self) -> Gradients:
        sampler, sums, sample = self._sampler, self._sums, self._open_sample()
        sample.has_failed = True
        sample.noises = sampler.mechanism.charge(sample.noises, len(sums.by_index))
        self._window, sums.was_released, sample.has_failed = None, True, False
        sample.unstepped.discard(id(self))
        for checker in sampler.checkers:
            checker.guard.disarm()  # the update is no write of a forward pass
        if sampler.rank == 0:  # once, for the sum over all ranks
            sampler.mechanism.add_noise(sums.flat)
        found = Gradients(
            sums.parameters, sums.tensors(), 1.0, sampler.mechanism.lot_size, self._shown_scale()
        )
        found.align(self.roster.parameters)
        return found

    def is_empty(self) -> bool:
        return self._open_window() is None

    def clear(self) -> None:
        self._window = None

    def supplying(self, *arguments: Any) -> NoReturn:
        raise RuntimeError("a private optimizer has no apply: its gradients must pass clipping")

    def by_name(self) -> NoReturn:
        raise RuntimeError("a private optimizer has no gradients(): they have had no noise yet")

    # Checkpoints and copies

    def save(self) -> str:
        """An open lot that has released nothing is drawn again after a resume."""
        sample = self._sampler.sample
        return self._sampler.mechanism.save(sample is not None and not sample.noises)

    def check_saved(self, ledger: str | None, has_gradients: bool) -> None:
        if has_gradients:
            raise ValueError("the state holds kept gradients, which did not pass through clipping")
        if ledger is not None:
            mechanism.read(ledger)

    def restart(self, kept: Gradients | None, ledger: str | None) -> None:
        self.clear()
        if ledger is not None:
            self._sampler.mechanism.load(ledger)
            self._sampler.loaded()

    def __getstate__(self) -> dict[str, Any]:
        if self._open_window() is not None:
            raise RuntimeError("a private optimizer cannot be copied between backward and step")
        return vars(self) | {"_sums": _Sums([]), "_window": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._sampler.has_optimizer = True
        self._register()

    def _register(self) -> None:
        self._sampler.checkers.add(self._checker)
        keep_others_off(self)

    def _open_sample(self) -> Sample:
        if self._sampler.sample is None:
            raise RuntimeError(
                "a private step needs a lot, since epsilon holds only for examples that gradstep "
                "has drawn. In the place of a DataLoader, loop over privacy.loader(dataset) or "
                "privacy.lots(dataset, steps), and call opt.minimize(function, lot=lot)."
            )
        return self._sampler.sample

    def _open_window(self) -> _Window | None:
        if self._window is not None and self._window.sample is not self._sampler.sample:
            self._window = None  # its lot was closed, which has raised
        return self._window

    def _start_window(self) -> _Window:
        trainable = self._trainable()
        if self._sums.serves(trainable):
            torch._foreach_zero_(self._sums.flat)
        else:
            self._sums = _Sums(trainable)
        self._window = _Window(self._open_sample())
        return self._window

    def _shown_scale(self) -> float | None:
        """Only a loss's graph shows autocast, so the true scale can tell that a lot was empty."""
        if self._used_scale and self._sampler.mechanism.lot_size >= _NEVER_EMPTY:
            return self._used_scale
        return self._scaler.for_graph(any(p.dtype is torch.float16 for p in self.roster.parameters))

    def _trainable(self) -> list[Tensor | None]:
        return [p if p.requires_grad else None for p in self.roster.parameters]


class _Sums:
    """A window's sums, as views of flat tensors that take their noise in one sweep."""

    def __init__(self, trainable: list[Tensor | None]) -> None:
        self._description = _describe(trainable)
        self.was_released = False
        self.parameters = [p for p in trainable if p is not None]
        kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for i, parameter in enumerate(trainable):
            if parameter is not None:
                kinds[parameter.device, working_dtype(parameter.dtype)][i] = parameter
        self.flat: list[Tensor] = []
        self.by_index: dict[int, Tensor] = {}
        for (device, dtype), members in kinds.items():
            lengths = [-(-p.numel() // 16) * 16 for p in members.values()]  # even, and aligned
            self.flat.append(torch.zeros(sum(lengths), device=device, dtype=dtype))
            for (i, p), part in zip(members.items(), self.flat[-1].split(lengths), strict=True):
                self.by_index[i] = part[: p.numel()].view(p.shape)

    def serves(self, trainable: list[Tensor | None]) -> bool:
        return bool(self.flat) and _describe(trainable) == self._description

    def tensors(self) -> list[Tensor | None]:
        return [self.by_index[i] for i in sorted(self.by_index)]


def _describe(trainable: list[Tensor | None]) -> list[object]:
    return [None if p is None else (id(p), p.shape, p.dtype, p.device) for p in trainable]


def _check_losses(losses: Any, weight: float, count: bool) -> Tensor:
    if weight != 1 or not count:
        raise ValueError(
            "a private optimizer takes no weight or count: every example counts once, and the "
            "sum is divided by lot_size"
        )
    if not isinstance(losses, Tensor):
        raise TypeError(f"the losses must be a tensor, not a {type(losses).__name__}")
    if losses.dim() == 0 or losses.numel() != len(losses) or len(losses) == 0:
        raise ValueError(
            "a private optimizer takes a vector of one loss per example (reduction='none'), "
            f"not shape {tuple(losses.shape)}"
        )
    with torch.enable_grad():
        return losses.flatten()
