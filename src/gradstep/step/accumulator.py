"""The usual gradient source: what `opt.backward` has accumulated, or else `.grad`."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradstep.compat import dtensor
from gradstep.compat.compile import may_be_written_again
from gradstep.compat.grad_scaler import LeftoverScalers
from gradstep.compat.internals import accumulate_hooks_of, gradient_hooks_of, version_of
from gradstep.compat.wrappers import Wrappers, Wrapping, has_process_group, mean_over
from gradstep.kernels.sparse import stored_values
from gradstep.ranges import NOT_NEGATIVE
from gradstep.step import backward, other_optimizers
from gradstep.step.backward import any_tensor, grad_of, requires_grad, restore_grads, set_grads
from gradstep.step.buffers import Buffers
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients
from gradstep.step.graph import Survey, Surveyor
from gradstep.step.placeholder import Placeholder
from gradstep.step.source import Backward, GradientSource, SourceState
from gradstep.step.suspension import suspension
from gradstep.step.warning import warn_at_users_line
from gradstep.step.window import Window, open_windows

PER_REPLICA = "it is one replica's part of the gradient, and an edit would not do what it says"


class Accumulator(GradientSource):
    """`refusal` is its window's."""

    def __init__(self, engine: Engine, refusal: str | None = None) -> None:
        self.engine, self.parameters = engine, engine.parameters
        self.window = Window(self.parameters, refusal)
        self._has_replicas = refusal is not None
        self._buffers, self._wrappers = Buffers(engine.state.backend), Wrappers()
        self._surveyor, self._scalers = Surveyor(engine.state.backend), LeftoverScalers()
        self._withheld = other_optimizers.Withheld()
        self._stepped_on = _Fingerprint()  # the `.grad` that the last step applied
        self._is_manual = {x: _is_manual(x) for x in self.parameters.tensors}  # when first seen
        self._own_examples = 0.0  # this rank's, under DDP or FSDP
        self._is_unreduced = False
        self._all_frozen_at = -1  # the count of updates when a step last found that

    @property
    def is_empty(self) -> bool:
        return self.window.gradients is None or self.window.read() is None

    def accumulate(self, call: Backward) -> None:
        if call.lot is not None:
            raise TypeError("lot= is for private training: pass privacy= to the optimizer")
        if suspension.active:
            return call.then() if call.then else None
        window, foreign = self.window, None
        hidden = window.vacate() if open_windows.members else ()
        try:
            if window.gradients is not None and call.weight is None and call.counts is None:
                warn_at_users_line(
                    "the calls of opt.backward before a step are averaged, and not added up as "
                    "those of loss.backward() are, so do not divide the loss by their number. To "
                    "say that you mean this, pass weight=, or count=False for a further term."
                )
            for parameter in self.parameters.tensors:
                if parameter.grad is not None:
                    foreign = self._set_aside_foreign()
                    break
            try:
                terms = self.differentiate(call)
            finally:
                if foreign:
                    restore_grads(foreign, foreign.values())
            if call.then is not None or not call.is_last:
                self._secure(terms, is_added_at_once=call.then is None)
            if call.then is not None:
                call.then()
            for term in terms:
                self.add(term)
        finally:
            if hidden or not call.is_last:
                other_optimizers.watch_steps()
                window.reopen(hidden, show=not call.is_last)

    def differentiate(self, call: Backward) -> Sequence[Gradients]:
        loss, parameters, engine = call.loss, self.parameters, self.engine
        if type(loss) is not Tensor or loss.numel() != 1:
            loss = backward.check_loss(backward.only_loss(loss))
        weight = 1.0 if call.weight is None else NOT_NEGATIVE.check("weight", call.weight)
        wrapping = self._wrappers.find(parameters) if has_process_group() else None
        if weight == 0 and wrapping is None:
            return ()
        graph = self._surveyor.survey(loss, engine.progress.scaler.automatic, parameters.ids)
        scale = engine.loss_scale(graph.holds_fp16)
        if scale is not None or call.is_last:  # or else `scaler.step` may yet unscale it
            self._scalers.refuse(loss)
        if graph.foreign:
            self._withheld.note(graph.foreign)
        examples = weight if call.counts is None or call.counts else 0
        new = Gradients(parameters.tensors, [], weight / (scale or 1), examples, scale)
        new.is_from_python = graph.runs_python
        if wrapping is not None:
            return self._differentiate_wrapped(loss, weight, new, graph, call, wrapping)
        self._is_unreduced = False
        if not (graph.leaves or graph.custom):
            backward.refuse_unreached(parameters)
        arguments = loss, scale, graph, parameters.tensors, call.retain_graph
        if call.overlap is not None and not backward.may_hide(graph, parameters.tensors):
            call.overlap(partial(backward.differentiate, *arguments), self.window.gradients, new)
            return ()
        new.tensors = backward.differentiate(*arguments)
        if new.tensors[0] is not None or any_tensor(new.tensors):
            return (new,)
        # A hook may have taken the gradient, to step during the backward pass.
        if not any(map(accumulate_hooks_of, parameters.tensors)):
            backward.refuse_unreached(parameters)
        return ()

    def _secure(self, terms: Sequence[Gradients], is_added_at_once: bool) -> None:
        """Copies gradients that the next pass may write over, as a CUDA graph's does."""
        for i, term in enumerate(terms):
            starts_the_sum = i == 0 and self.window.gradients is None
            if not starts_the_sum and is_added_at_once:
                return
            is_foreign = term.is_from_python or any(map(gradient_hooks_of, term.parameters))
            if is_foreign and any(map(may_be_written_again, term.tensors)):
                term.buffers = self._buffers if starts_the_sum else None
                term.own()

    def add(self, new: Gradients) -> None:
        if self.window.gradients is None:
            self.window.gradients, new.buffers = new, self._buffers
        else:
            self.window.gradients.add(new)

    def finalize(self) -> Gradients | None:
        window = self.window
        if (gradients := window.read() if window.shown else window.gradients) is None:
            return self._from_grad()
        if self._is_unreduced:
            raise RuntimeError(
                "the last backward pass ran with gradient synchronization off, so its gradient "
                "was not reduced over the ranks. Run a step's last one outside no_sync()."
            )
        if gradients.parameters is not self.parameters.tensors:
            gradients.align(self.parameters.tensors)
        gradients.consume = window.clear
        if not all(map(requires_grad, gradients.parameters)):
            gradients.tensors = self._without_frozen(gradients.tensors)
            if not any_tensor(gradients.tensors):
                self.clear()
                self._note_all_frozen()
                return None
        return gradients

    def _without_frozen(self, tensors: list[Tensor | None]) -> list[Tensor | None]:
        """A parameter may have been frozen since its gradient was taken."""
        manual, pairs = self._is_manual, zip(self.parameters.tensors, tensors, strict=True)
        return [
            x if x is None or p.requires_grad or manual.setdefault(p, _is_manual(p)) else None
            for p, x in pairs
        ]

    def _note_all_frozen(self) -> None:
        """Once, that ends a player's training. Twice in a row, it is a loop that trains nothing."""
        if self._all_frozen_at == (updates := self.engine.progress.updates):
            raise RuntimeError(
                "this optimizer's parameters were again all frozen between the backward pass and "
                "the step, so nothing trains. Call requires_grad_(False) after the step."
            )
        self._all_frozen_at = updates

    def clear(self) -> None:
        self.window.clear()

    def state_dict(self) -> SourceState:
        if (gradients := self.window.read()) is not None:
            gradients.align(self.parameters.tensors)
        return SourceState(gradients)

    def load_state_dict(self, saved: SourceState) -> None:
        if saved.ledger is not None:
            raise ValueError(
                "the state was saved by a private optimizer, and its ledger would be lost: pass "
                "privacy= to this one too"
            )
        self.clear()
        if saved.accumulated is not None:
            hidden = self.window.vacate()
            self.add(saved.accumulated)
            self.window.reopen(hidden)
            self._own_examples, self._is_unreduced = saved.accumulated.examples, False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stepped_on": _Fingerprint()}

    # Gradients that loss.backward() left

    def _from_grad(self) -> Gradients | None:
        tensors = list(map(grad_of, self.parameters.tensors))
        for rival in self.window.rivals() if open_windows.members else ():
            if rival.was_edited():
                raise RuntimeError(
                    "another optimizer's opt.backward has a gradient waiting in the .grad of these "
                    "parameters, and one cannot mix that with loss.backward(). Use opt.backward "
                    "for both, or take the other optimizer's step first."
                )
            theirs = set(map(id, rival.shown))
            tensors = [None if id(tensor) in theirs else tensor for tensor in tensors]
        present = [tensor for tensor in tensors if tensor is not None]
        if not all(map(requires_grad, self.parameters.tensors)):
            tensors = self._without_frozen(tensors)
        if not any_tensor(tensors):
            is_new = present and not self._stepped_on.matches(present)
            if is_new and any(stored_values(dtensor.local(x)).any() for x in present):
                self._stepped_on.take(present)
                self._note_all_frozen()
            return None
        if self.engine.progress.scaler.explicit:
            raise RuntimeError(
                "loss_scale would go unused, because loss.backward() left the gradients in .grad. "
                "Use opt.backward(loss) or opt.minimize(loss), or leave loss_scale out."
            )
        gradients = Gradients(self.parameters.tensors, tensors, borrowed=True, is_raw=True)
        gradients.consume = partial(self._stepped_on.take, present)
        return gradients

    def _set_aside_foreign(self) -> dict[Tensor, Tensor]:
        """Empties `.grad` for our pass. Returns what has to go back, because it is another's."""
        found = {p: p.grad for p in self.parameters.tensors if p.grad is not None}
        if self._stepped_on.matches(list(found.values())):
            set_grads(found)  # a step has applied them, and no zero_grad followed
            return {}
        # One that is zero, or whose optimizer is gone, is no loss to anyone.
        foreign = {
            p: grad
            for p, grad in found.items()
            if not isinstance(grad, Placeholder) and stored_values(dtensor.local(grad)).any()
        }
        trained = {p: grad for p, grad in foreign.items() if p.requires_grad}
        if (parameter := other_optimizers.first_held_once(trained)) is not None:
            raise RuntimeError(
                f"{self.parameters.name_of(parameter)} has a .grad from loss.backward() that no "
                "step has applied. opt.backward cannot mix that with its own, and would drop it. "
                "Pass that loss to opt.backward too, or call zero_grad() first."
            )
        set_grads(found)
        return foreign

    # DDP and FSDP

    def _differentiate_wrapped(
        self,
        loss: Tensor,
        weight: float,
        new: Gradients,
        graph: Survey,
        call: Backward,
        wrapping: Wrapping,
    ) -> Sequence[Gradients]:
        """The wrapper averages the sum that it finds in `.grad`, so the sum has to grow there.

        That mean is right only if the sums are in one unit on all ranks.
        """
        if self._has_replicas:
            raise RuntimeError("the model is wrapped in DDP or FSDP: use either that or replicas=")
        parameters, earlier, scale = self.parameters, self.window.gradients, new.loss_scale or 1
        reached = parameters.ids if graph.custom else set(map(id, graph.leaves))
        if not loss.requires_grad or not (reached or wrapping.sharded is not None):
            backward.refuse_unreached(parameters)
        groups = wrapping.begin_backward(reached)
        own = new.examples + (self._own_examples if earlier else 0)
        new.examples = mean_over(groups, own, parameters.tensors[0].device)
        new.unit = (new.examples or 1) / scale
        if earlier is not None:
            # FSDP may hold a sum that `.grad` does not show, so there the unit has to stay.
            if not groups or wrapping.sharded is not None:
                new.unit = earlier.unit if not earlier.borrowed or scale == 1 else new.unit
            earlier.align(parameters.tensors)
            set_grads(parameters.tensors, earlier.in_unit(new.unit))
        self.window.gradients, factor = None, weight / new.unit
        new.tensors = backward.differentiate(
            *(loss, None if factor == 1 else factor, graph, parameters.tensors),
            *(call.retain_graph, wrapping.is_shared or wrapping.sharded is not None),
        )
        if wrapping.is_shared:
            new.own()  # another optimizer's pass may write into the buckets that these lie in
        self._own_examples = own
        self._is_unreduced = not (groups and any_tensor(new.tensors))
        return (new,)


class _Fingerprint:
    """Tells whether tensors are the ones that it saw, unwritten. It keeps none of them alive."""

    _first: Callable[[], Tensor | None] | None = None

    def take(self, tensors: list[Tensor]) -> None:
        self._first, self._versions = weakref.ref(tensors[0]), list(map(version_of, tensors))

    def matches(self, tensors: list[Tensor]) -> bool:
        is_first = self._first is not None and self._first() is tensors[0]
        return is_first and list(map(version_of, tensors)) == self._versions


def _is_manual(tensor: Tensor) -> bool:
    """A plain tensor outside autograd, such as a master copy, is not frozen: users set its grad."""
    return not (tensor.requires_grad or isinstance(tensor, Parameter))
