"""The gradients of a private optimizer: clipped, counted, summed, and released with noise."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.internals import accumulate_hooks_of, foreach_zero_, parameters_of
from gradstep.compat.wrappers import Wrappers, has_process_group
from gradstep.privacy.checks import errors
from gradstep.privacy.checks.checker import Checker, checked_batches
from gradstep.privacy.checks.other_optimizers import keep_others_off
from gradstep.privacy.lots import Sample
from gradstep.privacy.per_example import recurrent
from gradstep.privacy.per_example.clipping import Bound, Clipped
from gradstep.privacy.per_example.graph import Graph
from gradstep.privacy.per_example.precision import without_tf32
from gradstep.privacy.sampling import SKIPPED, Sampler
from gradstep.privacy.slow_path import SlowPathWarning
from gradstep.privacy.sums import Sums
from gradstep.step import backward
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients
from gradstep.step.graph import Surveyor
from gradstep.step.placeholder import Placeholder
from gradstep.step.source import Backward, GradientSource, SourceState
from gradstep.step.suspension import suspension
from gradstep.step.window import Window

_NEVER_EMPTY = 64  # the chance that such a lot is empty is below 1e-27
_CHANGED = "parameters were frozen, added or moved between backward and step"


@dataclass
class _Tally:
    """What has happened since the last step."""

    sample: Sample
    clip: float | None = None  # with which its examples were clipped
    losses: int = 0
    fault: str | None = None  # why it must never be released


class PrivateSource(GradientSource):
    def __init__(self, engine: Engine, privacy: object, sampler: Sampler) -> None:
        self.privacy, self.parameters = privacy, engine.parameters
        self._engine, self._sampler = engine, sampler
        self._checker, self._wrappers = Checker(engine.parameters), Wrappers()
        self._window = Window(self.parameters, "a private gradient has had no noise yet")
        self._tally: _Tally | None = None
        self._sums = Sums([])
        self._used_scale: float | None = None
        self._surveyor, self._slow_path = Surveyor(engine.state.backend), SlowPathWarning()
        sampler.mechanism.meet_tensors(sum(p.requires_grad for p in self.parameters.tensors))
        for root in self.parameters.roots:
            recurrent.unfuse(root, owner=self)
        self._register()

    @property
    def is_empty(self) -> bool:
        return self._open_tally() is None

    # Backward

    def accumulate(self, call: Backward) -> None:
        if call.weight not in (None, 1) or call.counts not in (None, True):
            raise ValueError(
                "a private optimizer takes no weight or count: every example counts once, and the "
                "sum is divided by lot_size"
            )
        if call.lot is None:
            self._backward(call.loss, call.retain_graph)
            if self._tally is not None and not (suspension.active or self._window.shown):
                hidden = self._window.vacate()
                self._window.gradients = self._sums.as_gradients(self.parameters.tensors)
                self._window.reopen(hidden)  # so that torch's clipping raises
        else:
            self._accumulate_lot(call.loss, call.lot)
        if call.then is not None:
            call.then()

    def _accumulate_lot(self, function: Any, lot: Any) -> None:
        if not callable(function):
            raise TypeError("with lot=, minimize takes a function from a batch to its losses")
        sample, checker = self._open_sample(), self._checker
        if lot is not self._sampler.lot:
            raise RuntimeError(
                "lot= takes the open lot of this optimizer's gs.Privacy, which is the one that "
                "privacy.lots or privacy.loader gave last. A lot is closed when the next is drawn."
            )
        size, sample.was_interrupted = sample.batch_size, True
        alone = size != 1 and bool(sample.indices) and checker.returns_scalar(function, sample)
        with closing(checked_batches(sample, [checker], 1 if alone else size, function)) as batches:
            for batch in batches:
                with torch.enable_grad():
                    losses = function(batch)
                    is_scalar = isinstance(losses, Tensor) and losses.dim() == 0
                    if is_scalar != alone:
                        checker.forget_result(function)
                    self._backward(losses[None] if is_scalar else losses, retain_graph=False)
                del losses  # and with them a graph that a trial has kept
        sample.was_interrupted = False

    def _backward(self, loss: Any, retain_graph: bool) -> None:
        sample = self._sampler.sample
        if suspension.active and (sample is None or sample.run is None):
            return  # a trial of another gs.Privacy
        losses, sample = _check_losses(backward.only_loss(loss)), self._open_sample()
        graph, bound = self._read(losses)
        sample.unstepped.add(id(self))
        with _failing(sample):
            if sample.run is not None:
                return sample.run.observe(self._checker, graph, bound)  # type: ignore[no-any-return]
            self._checker.after_forward()
            tally = self._open_tally()
            # The step reports a wrong count, as it must for a lot that falls short.
            fits = graph.examples + (tally.losses if tally else 0) <= len(sample.indices)
            with without_tf32:  # once, for the two calls that need it
                self._add(graph.examples, self._clip(graph, bound, retain_graph) if fits else None)

    def _read(self, losses: Tensor) -> tuple[Graph, Bound]:
        parameters, mechanism = self.parameters, self._sampler.mechanism
        is_wrapped = has_process_group() and self._wrappers.find(parameters)
        if is_wrapped or any(map(accumulate_hooks_of, parameters.tensors)):
            raise RuntimeError(
                "private gradients never pass through .grad, so DDP, FSDP and post-accumulate "
                "hooks would miss them. For several ranks, use replicas=gs.AllReduce()."
            )
        scaler = self._engine.progress.scaler
        found = self._surveyor.survey(losses, scaler.automatic, parameters.ids)
        if backward.is_reentrant(found):
            raise RuntimeError(
                "the loss passes through reentrant checkpointing, which hides its parameters from "
                "per-example clipping. Pass use_reentrant=False to checkpoint."
            )
        self._checker.has_custom_nodes |= bool(found.custom)
        scale = self._engine.loss_scale(found.holds_fp16)
        self._used_scale = self._used_scale if suspension.active else scale
        graph = Graph(backward.scaled(losses, scale or 1.0), parameters.tensors)
        if not graph.nodes:
            backward.refuse_unreached(parameters)
        return graph, Bound(mechanism.clip, mechanism.per_tensor, scale or 1.0)

    def _clip(self, graph: Graph, bound: Bound, retain_graph: bool) -> Clipped:
        checker = self._checker
        layout = checker.clipper.survey(graph, self.parameters.roots)
        if checker.is_new:
            checker.clipper.find_hooks(graph, layout)
        clipped = checker.clipper.clip(graph, layout, bound, retain_graph)
        checker.note_backward(graph, layout, clipped)
        self._slow_path.note(clipped.slow if graph.examples > 1 else set())
        return clipped

    def _add(self, losses: int, clipped: Clipped | None) -> None:
        tally = self._open_tally() or self._start_tally()
        tally.losses += losses
        tally.clip = tally.clip or self._sampler.mechanism.clip
        fault = tally.fault or self._change(tally)
        # If the sums are left half done, a second try would count some examples twice.
        tally.fault = "a backward call of this step was cut short"
        if fault is None and clipped is not None:
            clipped.add_to(self._sums.by_index)
        tally.fault = fault

    # The step

    def finalize(self) -> Gradients:
        """No rank tells another how many examples it drew: the first one names the divisor."""
        sampler, sample = self._sampler, self._open_sample()
        sample.has_failed = True  # until the release, since another rank may raise too
        self._check(sample)
        examples = 0 if sampler.rank else sampler.mechanism.lot_size
        trainable = [p.requires_grad for p in self.parameters.tensors]
        terms = (sampler.mechanism.terms(), sample.noises, trainable) if sampler.ranks > 1 else None
        gradients = Gradients(self.parameters.tensors, [], 1.0, examples, self._shown_scale())
        gradients.withheld, gradients.terms = self._release, terms
        return gradients

    def _check(self, sample: Sample) -> None:
        """Raises if a release would break the guarantee."""
        tally = self._open_tally() or self._start_tally()
        if any(type(p.grad) not in (Placeholder, type(None)) for p in self.parameters.tensors):
            raise RuntimeError(
                "a private parameter has a .grad, which did not pass through clipping. Use "
                "opt.minimize(function, lot=lot), not loss.backward(). If another player's "
                "backward left it, call zero_grad() before the private backward."
            )
        if fault := tally.fault or self._change(tally):
            self.clear()
            raise RuntimeError(f"no private step was taken, because {fault}")
        if tally.losses != len(sample.indices):
            raise errors.miscount(len(sample.indices), tally.losses, "lot")
        if not sample.is_read:
            raise RuntimeError(
                "not all of the lot's batches were read, so the losses cannot be its examples'"
            )
        if tally.losses and not self._checker.is_satisfied:
            raise errors.unchecked()
        if sample.follows_a_skip:
            raise RuntimeError(SKIPPED)
        self._slow_path.warn(self.parameters.names)
        if not self._sums.was_released:
            ids = set(map(id, self._sums.parameters))
            layers = self.parameters.layers
            owners = [x for x in layers if not ids.isdisjoint(map(id, parameters_of(x).values()))]
            self._sampler.mechanism.take_over(owners)

    def _change(self, tally: _Tally) -> str | None:
        """The noise covers the sums and the clip as they are now, whatever the lot held."""
        if tally.clip not in (None, self._sampler.mechanism.clip):
            return "clip was changed between backward and step"
        return None if self._sums.serves(self._trainable()) else _CHANGED

    def _release(self) -> list[Tensor | None]:
        """A rank with no examples is charged too, and may be the one that adds the noise."""
        sampler, sums, sample = self._sampler, self._sums, self._open_sample()
        sample.noises = sampler.mechanism.charge(sample.noises, len(sums.by_index))
        self.clear()
        sums.was_released, sample.has_failed = True, False
        sample.unstepped.discard(id(self))
        if sampler.rank == 0:  # once, for the sum over all ranks
            sampler.mechanism.add_noise(sums.flat)
        return sums.as_gradients(self.parameters.tensors).tensors

    def clear(self) -> None:
        self._tally = None
        self._window.clear()

    # Checkpoints and copies

    def state_dict(self) -> SourceState:
        """An open lot that has released nothing is drawn again after a resume."""
        sample = self._sampler.sample
        return SourceState(None, self._sampler.mechanism.save(bool(sample and not sample.noises)))

    def load_state_dict(self, saved: SourceState) -> None:
        if saved.accumulated is not None:
            raise ValueError("the state holds kept gradients, which did not pass through clipping")
        if saved.ledger is not None:
            self._sampler.mechanism.load(saved.ledger)
            self._sampler.loaded()
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        if self._open_tally() is not None:
            raise RuntimeError("a private optimizer cannot be copied between backward and step")
        return vars(self) | {"_sums": Sums([])}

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
                "privacy.lots(dataset, steps), and call opt.minimize(function, lot=lot). "
                "Under the Hugging Face Trainer or Lightning, use gradstep.integrations."
            )
        return self._sampler.sample

    def _open_tally(self) -> _Tally | None:
        if self._tally is not None:
            was_cleared = self._window.gradients is not None and self._window.read() is None
            if was_cleared or self._tally.sample is not self._sampler.sample:
                self.clear()  # by `zero_grad`, or its lot was closed, which has raised
        return self._tally

    def _start_tally(self) -> _Tally:
        trainable = self._trainable()
        if self._sums.serves(trainable):
            foreach_zero_(self._sums.flat)
        else:
            self._sums = Sums(trainable)
        self._tally = _Tally(self._open_sample())
        return self._tally

    def _shown_scale(self) -> float | None:
        """Only a loss's graph shows autocast, so the true scale can tell that a lot was empty."""
        if self._used_scale and self._sampler.mechanism.lot_size >= _NEVER_EMPTY:
            return self._used_scale
        return self._engine.loss_scale(
            any(p.dtype is torch.float16 for p in self.parameters.tensors)
        )

    def _trainable(self) -> list[Tensor | None]:
        return [p if p.requires_grad else None for p in self.parameters.tensors]


@contextmanager
def _failing(sample: Sample) -> Iterator[None]:
    try:
        yield
    except Exception:
        sample.has_failed = True
        raise


def _check_losses(losses: Any) -> Tensor:
    if not isinstance(losses, Tensor):
        raise TypeError(f"the losses must be a tensor, not a {type(losses).__name__}")
    if losses.dim() == 0 or losses.numel() != len(losses) or len(losses) == 0:
        raise ValueError(
            "a private optimizer takes a vector of one loss per example (reduction='none'), "
            f"not shape {tuple(losses.shape)}"
        )
    with torch.enable_grad():
        return losses.flatten()
