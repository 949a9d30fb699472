"""The step, in its one order:

backward -> [clip each example] -> accumulate -> [add noise] -> [reduce over replicas]
         -> pass 1: unscale, measure, check -> pass 2: clip, rule, master, cast, average -> report
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import compress
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gradstep.aliases import Group, Loss, Losses, Schedule, Weight
from gradstep.compat import optimizer_hooks, wrappers
from gradstep.integrations.tensorboard import TensorBoard
from gradstep.kernels import backends
from gradstep.kernels.element import Rule
from gradstep.optim import checkpoint
from gradstep.optim.hyperparameters import Hyperparameters, Settings
from gradstep.optim.selection import as_groups, unpack
from gradstep.ranges import Range
from gradstep.step import averaging, backward, graph, players
from gradstep.step.accumulator import Overlap, Plugin
from gradstep.step.gradients import Gradients
from gradstep.step.loss_scale import LossScale, LossScaler
from gradstep.step.parameters import Parameters
from gradstep.step.progress import Progress
from gradstep.step.report import Report
from gradstep.step.running_statistics import StatisticsGuard
from gradstep.step.state import Entries, State
from gradstep.step.strategy import Replicas, Strategy
from gradstep.step.suspension import suspension


class Optimizer(torch.optim.Optimizer):
    """The base of every gradstep optimizer. A subclass names its `rule`, and gets all the rest.

    Args:
        params: A module, `gs.select(...)`, parameters, named parameters, or groups of any of these.
        defaults: The rule's hyperparameters. `lr` may be a function of the number of updates.
        clip_norm: The bound on the global norm of the final, unscaled gradient.
        loss_scale: A number, a `gs.DynamicScale` or None. "auto" is dynamic for a loss whose graph
            holds fp16, and none otherwise.
        average: The decay of the Polyak average, or a function of the number of updates.
        summaries: A `gs.TensorBoard`.
        privacy: A `gs.Privacy`. Then `backward` takes one loss for each example.
        replicas: A `gs.AllReduce`, `gs.Towers` or `gs.ParameterServer`.
        backend: "auto", "numba", "triton" or "eager".
        max_skips: So many skipped steps in a row raise.
        foreach, fused, capturable: Accepted for torch's sake, and without effect.
    """

    rule: ClassVar[Callable[..., Any]]
    ranges: ClassVar[Mapping[str, Range]] = {}

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        *,
        clip_norm: float | None = None,
        loss_scale: LossScale = "auto",
        average: float | Schedule | None = None,
        summaries: TensorBoard | None = None,
        privacy: Plugin | None = None,
        replicas: Replicas | None = None,
        backend: str = "auto",
        max_skips: int = 100,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not hasattr(type(self), "rule"):
            raise TypeError("gs.Optimizer has no rule: use a subclass, such as gs.AdamW")
        if differentiable:
            raise ValueError("differentiable=True: autograd cannot see through a fused step")
        if not isinstance(summaries, TensorBoard | None):
            raise TypeError(f"summaries must be a gs.TensorBoard or None, not {summaries!r}")
        if privacy is not None and not isinstance(privacy, Plugin):
            raise TypeError(f"privacy must be a gs.Privacy or None, not {privacy!r}")
        if replicas is not None and not isinstance(replicas, Replicas):
            raise TypeError(
                f"replicas takes a gs.AllReduce, gs.Towers or gs.ParameterServer, not {replicas!r}"
            )
        self.clip_norm, self.average = clip_norm, average
        self._rule = Rule.read(type(self).rule, defaults)
        self._backend = backend
        self._roster = Parameters()
        replica = self._replica = replicas.replica(self) if replicas else Strategy()
        self._settings = Settings(self._rule, self.ranges, replica.count)
        self._scaler = LossScaler(loss_scale, private=privacy is not None)
        if privacy is None:
            self._source = replica.source(self._roster, self._scaler.explicit)
        else:
            replica.check_private()
            if self._rule.reads_spread:
                raise ValueError(
                    f"the rule of {type(self).__name__} reads spread, which comes from each "
                    "replica's gradient before the noise, so it cannot be private"
                )
            self._source = privacy.source(self._roster, self._scaler, replica.rank, replica.count)
        self._state = State(self._rule, backend, replica)
        self._progress = Progress(max_skips)
        self._guard = StatisticsGuard(())
        self._unsettled: tuple[Report, list[float], float | None] | None = None
        self.report = Report((0, 0))
        self._is_built = False
        super().__init__(as_groups(params), defaults)
        if not self._roster.parameters:
            raise ValueError("the optimizer got an empty selection of parameters")
        self._settings.read(self, 0)
        self._meet_others()
        self._source.complete(replica.from_first_rank)
        self._is_built = True
        self._summaries = None if replica.rank else summaries
        self._prefix = summaries.new_prefix() if summaries else ""
        players.register(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        optimizer_hooks.write_through(cls)

    def initial_state(self, group: Group) -> dict[str, float]:
        """Which of the rule's states a group stores, and where they start. Others read as zero."""
        return dict.fromkeys(self._rule.states, 0.0)

    @classmethod
    def rule_name(cls) -> str:
        """What a checkpoint calls the rule: the nearest class that is ours or names a rule."""
        ours = (c for c in cls.__mro__ if "rule" in vars(c) or c.__module__.startswith("gradstep."))
        return next(ours).__name__

    # The step

    @optimizer_hooks.step_method
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies what `backward` kept or, if this optimizer never used `backward`, `.grad`."""
        if suspension.intercepts():
            return None if closure is None else backward.evaluate(closure)
        try:
            loss = None if closure is None else backward.evaluate(closure)
            self._begin_step()
            if not self._entries and optimizer_hooks.is_probe(self):
                self._allocate()
                return loss
            self._guard.at_step()
            reading = self._settings.read(self, self._progress.updates)
            found = self._replica.reduce(self._source, reading)
        except BaseException as error:
            self._replica.abandon(error)
            raise
        self._update(reading, found)
        self._replica.publish()
        return loss

    def _update(self, reading: Hyperparameters, found: Gradients | None) -> None:
        roster, counts = self._roster, (self._progress.updates, self._progress.skips)
        present = [] if found is None else [g is not None for g in found.tensors]
        if found is None or True not in present:
            self.report = Report(counts)
            return
        unscale = found.unscale()
        try:
            table = self._state.prepare(self._entries, roster, reading, present, counts[0] == 0)
            self._state.feed(found, present, reading, unscale)
            measurement = table.measure()  # pass 1
        except BaseException:
            self._state.take_back(self._entries)
            raise

        # From here the step counts, so that an interrupt cannot make its gradient apply twice.
        self._source.spend()
        rows = roster.names, self._state.sizes, present
        self.report = Report(counts, found.loss_scale or 1.0, measurement, unscale, rows)
        self._unsettled = self.report, self._settings.show(reading.rates), found.loss_scale
        # Kernels write behind autograd's back, so graphs and casts of the old weights must go.
        increment_version(compress(roster.parameters, present))
        torch.clear_autocast_cache()
        table.update(measurement)  # pass 2

        if self._summaries and self._summaries.is_due(counts[0] + 1):
            self._summaries.write(self._prefix, self.report, reading.rates, found, roster)
        if measurement.ready:
            self._settle()

    def _settle(self) -> None:
        """Books the last step. On a GPU that is put off until the next one needs the outcome."""
        if self._unsettled is None:
            return
        report, earlier_rates, loss_scale = self._unsettled
        applied = report.applied
        self._unsettled = None
        if loss_scale is not None:
            self._scaler.adapt(applied)
        self._progress.count(applied)
        if applied:
            self._state.confirm()
        else:
            self._state.take_back(self._entries)
            self._settings.unshow(earlier_rates)
            self._progress.check(report)

    def _begin(self, action: str) -> None:
        """What a step, a save and a load all do first."""
        self._settle()
        self._roster.follow(self.param_groups)
        if averaging.open_swaps:
            averaging.refuse_while_swapped(self._roster, action)

    def _begin_step(self) -> None:
        self._begin("step")
        self._roster.check_still_in_model()

    # The other ways to step

    @optimizer_hooks.untraced
    def backward(
        self, loss: Losses, weight: Weight = 1, count: bool = True, retain_graph: bool = False
    ) -> None:
        """Differentiates `loss`, a mean over `weight` examples, for this optimizer alone.

        The next step uses sum(weight * gradient) / sum(weight). With `count=False` the loss is a
        further term for examples that another call has counted. Towers take a list of losses,
        and may take one of weights.
        """
        if suspension.intercepts():
            self._roster.follow(self.param_groups)
            return self._source.rehearse(loss, weight, count, self._scale_for)
        self._source.keep(self._differentiate(loss, weight, count, retain_graph))

    def minimize(self, loss: Loss, weight: Weight = 1, *, lot: Any = None) -> Report:
        """`backward`, then `step`. `loss` may be a function that returns it.

        With a private `lot`, `loss(batch)` is called on its batches, and returns a loss for each
        example. If it returns a scalar, it is called on each example alone.
        """
        return minimize({self: loss}, weight, lot=lot)[self]

    @optimizer_hooks.untraced
    def gradients(self) -> dict[str, Tensor]:
        """Copies of the kept gradients by name: unscaled, averaged, and in float32 or wider."""
        self._roster.follow(self.param_groups)
        return self._source.by_name()

    @optimizer_hooks.untraced
    def apply(self, gradients: Mapping[str, Tensor | None]) -> Report:
        """Steps on these true gradients, by name, in the place of the kept ones."""
        if suspension.intercepts():
            return self.report
        self._begin_step()
        with self._source.supplying(gradients, self._scaler.for_graph(False)):
            self.step()
        return self.report

    @overload
    def input_grad(self, outputs: Tensor | Sequence[Tensor], inputs: Tensor) -> Tensor: ...
    @overload
    def input_grad(
        self, outputs: Tensor | Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]: ...
    @optimizer_hooks.untraced
    def input_grad(self, outputs: Any, inputs: Any) -> Any:
        """The gradient of the sum of `outputs`, to build a penalty from.

        It is taken under the loss scale, and comes back unscaled, in float32 or wider.
        """
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        found = backward.of_inputs(outputs, inputs, self._scale_for(outputs))
        return found[0] if isinstance(inputs, Tensor) else found

    @optimizer_hooks.untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears `.grad`, and lets go of what `backward` kept."""
        if not (self._source.probed or suspension.intercepts()):
            self._source.clear()
        self._source.probed = False
        self._guard.at_zero_grad()
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the model holds the Polyak average. Buffers are not averaged."""
        if self.average is None:
            raise RuntimeError("there is no average to swap in: pass average=0.999, for example")
        self._settle()
        self._roster.follow(self.param_groups)
        entries = self._replica.whole(self._entries, ["average"])
        return averaging.swapped(self._roster.parameters, entries if self.updates else {})

    @property  # type: ignore[override]
    def state(self) -> Entries:
        """As in torch. On a GPU, reading it waits for the last step, which may be a skip."""
        self._settle()
        return self._entries

    @state.setter
    def state(self, entries: Entries) -> None:
        self._settle()
        self._entries = entries

    @property
    def updates(self) -> int:
        """The number of applied steps."""
        self._settle()
        return self._progress.updates

    @property
    def privacy(self) -> Plugin | None:
        return self._source.privacy

    @property
    def backend(self) -> str:
        devices = (parameter.device for group in self.param_groups for parameter in group["params"])
        return backends.name_in_use(self._backend, devices)

    # Their parts

    def _differentiate(
        self,
        loss: Losses,
        weight: Weight,
        count: bool,
        retain: bool,
        overlap: Overlap | None = None,
    ) -> Any:
        self._roster.follow(self.param_groups)
        wrappers.refuse_wrapped(self._roster)
        return self._source.differentiate(loss, weight, count, retain, self._scale_for, overlap)

    def _scale_for(self, outputs: list[Tensor]) -> float | None:
        holds_fp16 = graph.inspect_graph(outputs, find_fp16=self._scaler.automatic)
        if holds_fp16 or self._scaler.explicit:
            self._settle()  # the last step may have moved the scale
        return self._scaler.for_graph(holds_fp16)

    def _allocate(self) -> None:
        """Answers a probe: creates every trainable parameter's state, and counts no update."""
        trainable = [parameter.requires_grad for parameter in self._roster.parameters]
        reading = self._settings.read_layouts(self)
        self._state.prepare(self._entries, self._roster, reading, trainable, self.updates == 0)
        self._state.confirm()
        self._source.probed = True

    # Groups, checkpoints and copies

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError("a group is a dict with the key 'params'")
        if misplaced := param_group.keys() & {"clip_norm", "loss_scale", "average"}:
            raise ValueError(f"{min(misplaced)} belongs to the whole optimizer, not to a group")
        self._settle()
        # torch.distributed.checkpoint restores only the keys that a live group has.
        group: Group = self.defaults | param_group | {checkpoint.KEY: checkpoint.FORMAT}
        self._settings.check(group, self.initial_state)
        group["params"] = list(unpack(group["params"]))
        self._source.admit(group["params"])
        self._roster.admit(group, self.param_groups, self._backend)
        self.param_groups.append(group)
        self._settings.follow(self.param_groups)[-1].adopt_schedule()
        self._roster.follow(self.param_groups)
        self._guard = StatisticsGuard(self._roster.layers)
        if self._is_built:
            try:
                self._meet_others()
            except BaseException:
                self.param_groups.pop()
                raise

    def _meet_others(self) -> None:
        players.check_replicas(self)
        self._replica.admit()

    def state_dict(self) -> dict[str, Any]:
        """Like torch's, it holds the live tensors: copy it to keep it past the next step."""
        self._begin("save the optimizer")
        self._guard.remember()  # as a resumed run will
        return optimizer_hooks.save_with_hooks(self, checkpoint.save)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state or that of torch's namesake. One that does not fit changes nothing."""
        self._begin("load a state")
        optimizer_hooks.load_with_hooks(self, checkpoint.load, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        averaging.refuse_while_swapped(self._roster, "copy the optimizer")
        return optimizer_hooks.without_attachments(vars(self))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        del self.defaults["differentiable"]  # which torch adds
        if self._summaries is not None:
            self._prefix = self._summaries.new_prefix()
        players.register(self)


@optimizer_hooks.untraced
def minimize(
    losses: Mapping[Optimizer, Loss], weight: Weight = 1, *, lot: Any = None
) -> dict[Optimizer, Report]:
    """Takes every player's gradient at today's weights, then steps them in the order given."""
    if not isinstance(losses, Mapping) or not all(isinstance(o, Optimizer) for o in losses):
        raise TypeError("gs.minimize takes a dict from gradstep optimizers to their losses")
    opened = [optimizer._source for optimizer in losses if optimizer._source.is_empty()]
    try:
        _keep_gradients(losses, weight, lot)
        for optimizer in losses:
            optimizer.step()
    except BaseException:
        for source in opened:  # or a second try would count these gradients twice
            source.clear()
        raise
    return {optimizer: optimizer.report for optimizer in losses}


def _keep_gradients(losses: Mapping[Optimizer, Any], weight: Weight, lot: Any) -> None:
    """Bad settings and losses are refused before any player keeps a gradient or moves."""
    try:
        for optimizer in losses:
            optimizer._begin_step()
            optimizer._settings.read(optimizer, optimizer._progress.updates)
        if lot is not None:
            if not all(map(callable, losses.values())):
                raise TypeError("with lot=, minimize takes a function from a batch to its losses")
            for optimizer, function in losses.items():
                each = partial(optimizer.backward, weight=weight)
                optimizer._source.accumulate_lot(function, lot, each)
            return
        if suspension.active:
            for optimizer, loss in losses.items():
                optimizer.backward(backward.evaluate(loss), weight)
            return
        found: list[Any] = []
        values = list(map(backward.evaluate, losses.values()))
        for optimizer in losses:
            # Only the first player may send early, since all ranks finish one step before the next.
            overlap = None if found else optimizer._replica.overlap
            if overlap and optimizer_hooks.is_intercepted(optimizer, Optimizer.step):
                overlap = None  # that code may still want to read the gradients, or add to them
            loss = values.pop(0)
            found.append(optimizer._differentiate(loss, weight, True, bool(values), overlap))
        for optimizer in losses:
            optimizer._source.keep(found.pop(0))
    except BaseException as error:
        next(iter(losses))._replica.abandon(error)
        raise
