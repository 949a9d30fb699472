"""`gs.Optimizer`, which gives the step the interface of `torch.optim`.

backward -> [clip each example] -> accumulate -> [add noise] -> [reduce over replicas]
         -> pass 1: unscale, measure, check -> pass 2: clip, rule, master, cast, average -> report
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, ClassVar, overload

import torch
from torch import Tensor, nn

from gradstep.aliases import Group, Loss, Losses, Schedule, Weight
from gradstep.compat import optimizer_hooks
from gradstep.compat.compile import untraced
from gradstep.integrations.prepare_hook import PrepareHook
from gradstep.integrations.tensorboard import TensorBoard
from gradstep.kernels import backends
from gradstep.keywords import suggests_keywords
from gradstep.optim import checkpoint, combinations, printing, registry
from gradstep.optim.average import Average
from gradstep.optim.hyperparameters import HyperparameterReader
from gradstep.optim.parameters import GroupedParameters
from gradstep.optim.selection import as_groups
from gradstep.ranges import Range
from gradstep.step import averaging, backward
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients, from_caller, to_caller
from gradstep.step.graph import survey
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.loss_scale import DynamicScale, LossScale, LossScaler
from gradstep.step.progress import Progress
from gradstep.step.report import Report
from gradstep.step.source import Backward, GradientSource, PrivacyOption
from gradstep.step.state import Entries, State
from gradstep.step.strategy import Capability, NamedRule, ReplicasOption, Strategy
from gradstep.step.suspension import suspension
from gradstep.step.warning import warn_at_users_line
from gradstep.step.window import hide_all, windows_on

_OF_THE_WHOLE = {"clip_norm", "loss_scale", "average", "skip_spikes", "compact"}


@suggests_keywords
class Optimizer(torch.optim.Optimizer):
    """The base of every gradstep optimizer. A subclass names its `rule`, and gets all the rest.

    Args:
        params: A module, `gs.select(...)`, parameters, named parameters, or groups of any of these.
            A group's "rule" is another optimizer class, or its name.
        defaults: The rule's hyperparameters. `lr` may be a function of the number of updates.
        clip_norm: Clips the gradient to this global norm, as `clip_grad_norm_` does.
        loss_scale: Loss scaling for mixed precision: a number, a `gs.DynamicScale` or None. "auto"
            is dynamic if the loss was computed with fp16, and none otherwise.
        average: The decay of an exponential moving average (EMA) of the weights, such as 0.999, or
            a function of the number of updates. `averaged` and `averaged_model` give the average.
        skip_spikes: Skips a step whose gradient norm is more than this many standard deviations
            above the mean of the last 128 finite norms, once there are 64.
        compact: Whether to keep moments in 8 bits, and the float32 master of a half-precision
            weight as 8 more bits.
        summaries: A `gs.TensorBoard`, which logs the gradients.
        privacy: A `gs.Privacy`, for differentially private training (DP-SGD).
        replicas: A `gs.AllReduce`, `gs.Towers` or `gs.ParameterServer`, for data parallelism.
        backend: "auto", "numba" (CPU), "triton" (CUDA) or "eager" (any device).
        max_skips: After this many consecutive skipped steps, `step` raises an error that names the
            gradients that are not finite.
        foreach: Accepted as in torch, and without effect.
        fused: Accepted as in torch, and without effect.
        capturable: Accepted as in torch, and without effect.
        differentiable: Must be False, since autograd cannot see through a fused step.
    """

    rule: ClassVar[Callable[..., Any]]
    ranges: ClassVar[Mapping[str, Range]] = {}
    # `(w, state, group)` gives the weights to evaluate with, for a rule that has its own.
    evaluation_weights: ClassVar[Any] = None
    _is_accelerate_prepared = PrepareHook()

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        *,
        clip_norm: float | None = None,
        loss_scale: LossScale = "auto",
        average: float | Schedule | None = None,
        skip_spikes: float | None = None,
        compact: bool = False,
        summaries: TensorBoard | None = None,
        privacy: PrivacyOption | None = None,
        replicas: ReplicasOption | None = None,
        backend: str = "auto",
        max_skips: int = 100,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        _check_options(type(self), differentiable, compact, summaries, privacy, replicas)
        strategy = self._replication = replicas.strategy() if replicas else Strategy()
        self._privacy = privacy
        self._fixed_options = dict(loss_scale=loss_scale, summaries=summaries, max_skips=max_skips)
        if privacy is not None:
            combinations.require(Capability.PRIVACY, strategy.cannot)
            if isinstance(loss_scale, DynamicScale) and loss_scale.enabled:
                combinations.require(Capability.DYNAMIC_SCALE, privacy.cannot)
        self._parameters = GroupedParameters(backend)
        progress = Progress(LossScaler(loss_scale, is_fixed=privacy is not None), max_skips)
        self._engine = Engine(State(self._parameters, backend, strategy.sharding), progress)
        own = registry.algorithm_of(type(self), defaults, None)
        options = clip_norm, average, skip_spikes
        self._hyper = HyperparameterReader(own, strategy.sharding.replicas, bool(compact), options)
        self._average = Average(self._engine, strategy, self._hyper)
        self._lock = threading.RLock()  # kernels run without the GIL, on memory that a step frees
        self._prepared: Hyperparameters | None = None  # what `minimize` has read for its step
        self._supplied: Gradients | None = None  # during `apply`
        self._warns_of_fp16 = self._is_built = False
        super().__init__(as_groups(params), defaults)
        if not self._parameters.tensors:
            raise ValueError("the optimizer got an empty selection of parameters")
        self._hyper.read(self.param_groups, 0, self.initial_state)
        self._set_up()
        self._source = (
            privacy.source(self._engine, strategy.place) if privacy else strategy.source()
        )
        if summaries is not None:
            writer = summaries.writer_for(self._parameters)
            self._engine.observer = None if strategy.place.rank else writer
        self._hyper.show(self._engine.learning_rates)  # a worker may join a run that is under way
        self._is_built = True
        combinations.register(strategy)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        optimizer_hooks.write_through(cls)
        registry.register(cls)

    def initial_state(self, group: Group) -> dict[str, float]:
        """Which of the rule's states a group stores, and where they start. Others read as zero."""
        return dict.fromkeys(self._hyper.own.rule.arguments, 0.0)

    @staticmethod
    def is_sparse(group: Group) -> bool:
        """Whether a group leaves alone the rows that a sparse gradient does not store."""
        return False

    @staticmethod
    def wide_state(group: Group) -> Collection[str]:
        """The states that `compact=True` must leave in float32 for this group."""
        return ()

    @classmethod
    def rule_name(cls) -> str:
        """What a checkpoint calls the rule: the nearest class that is ours or names a rule."""
        ours = (c for c in cls.__mro__ if "rule" in vars(c) or c.__module__.startswith("gradstep."))
        return next(ours).__name__

    # The step

    @optimizer_hooks.step_method
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights from what `backward` has accumulated, or else from `.grad`."""
        engine, strategy = self._engine, self._replication
        with self._lock:
            try:
                loss = None if closure is None else backward.evaluate(closure)
                if (hyper := self._prepared or self._prepare()) is None:
                    return loss
                self._parameters.statistics.at_step()
                self._average.before_step()
                gradients = strategy.reduce(self._final_gradients(), hyper)
                with engine.lock:
                    statistics = engine.measure(gradients, hyper)  # pass 1
                    engine.apply(gradients, statistics, hyper)  # pass 2
                    strategy.sync()
                    self._average.after_step(hyper)
            except BaseException as error:
                engine.cancel()
                strategy.abort(error)
                raise
            if self._hyper.has_schedules:
                self._hyper.show(engine.learning_rates)
        return loss

    def _prepare(self) -> Hyperparameters | None:
        """Checks all that can be checked without a gradient. None means that no step is taken."""
        if suspension.active:
            return None
        self._begin("step")
        self._parameters.check_still_in_model()
        if not self._engine.state.entries and optimizer_hooks.is_probe(self):
            self._allocate()
            return None
        return self._hyper.read(
            self.param_groups, self._engine.progress.updates, self.initial_state
        )

    def _final_gradients(self) -> Gradients | None:
        if self._supplied is not None:
            return self._supplied if self._supplied.examples else None
        gradients = self._source.finalize()
        if "found_inf" in vars(self) and gradients is not None:  # a GradScaler has called us
            scale = getattr(self, "grad_scale", None)
            gradients.unit /= 1 if scale is None else float(scale)
        elif self._warns_of_fp16 and gradients is not None and gradients.is_raw:
            self._warns_of_fp16 = False
            warn_at_users_line(
                "these fp16 gradients come from loss.backward(), and nothing scales that loss, so "
                "small ones round to zero. Use opt.minimize(loss) or a GradScaler, or pass "
                "loss_scale=None if you scale it yourself."
            )
        return gradients

    def _begin(self, action: str) -> None:
        """What a step, a save and a load all do first."""
        if self._engine.pending is not None:
            self._synchronize()
        self._parameters.follow(self.param_groups)
        if averaging.open_swaps:
            averaging.refuse_while_swapped(self._parameters, action)

    def _synchronize(self) -> None:
        if self._engine.pending is not None:
            self._engine.synchronize()
            self._hyper.show(self._engine.learning_rates)

    def _allocate(self) -> None:
        """Answers a probe: creates every trainable parameter's state, and counts no update."""
        trainable = [parameter.requires_grad for parameter in self._parameters.tensors]
        specs = self._hyper.read_specs(self.param_groups, self.initial_state)
        stand_ins = [p if p.requires_grad else None for p in self._parameters.tensors]
        self._engine.state.prepare(specs, stand_ins, trainable, self.updates == 0)
        self._engine.state.commit()

    # The other ways to step

    @untraced
    def backward(
        self,
        loss: Losses,
        weight: Weight | None = None,
        count: bool | None = None,
        retain_graph: bool = False,
    ) -> None:
        """Accumulates the gradient of `loss`, for this optimizer's parameters alone.

        The next step uses sum(weight * gradient) / sum(weight), which `.grad` shows until then.
        So do not divide the loss by the number of micro-batches.

        Args:
            loss: A mean over some examples. `gs.Towers` take a list, with a loss for each.
            weight: The number of those examples, 1 by default. Towers may take a list.
            count: False makes `loss` a further term for examples that another call has counted.
            retain_graph: As in `loss.backward()`.
        """
        with self._lock:
            self._parameters.follow(self.param_groups)
            try:
                self._source.accumulate(Backward(loss, weight, count, retain_graph))
            except ValueError:
                self._parameters.check_still_in_model()  # the likelier cause
                raise

    def minimize(self, loss: Loss, weight: Weight | None = None, *, lot: Any = None) -> Report:
        """Calls `backward` and `step`, and returns the report. `loss` may be a function.

        With a private `lot`, `loss(batch)` is called on its batches, and returns a loss for each
        example. If it returns a scalar, it is called on each example alone.
        """
        with self._lock:
            self._minimize([(self, loss)], weight, lot)
            return self._engine.report

    @untraced
    def _minimize(self, players: list[Any], weight: Any, lot: Any) -> None:
        """`players` pairs this optimizer, and any later ones, with their losses."""
        opened: list[GradientSource] = []
        try:
            try:
                self._accumulate_last(players, weight, lot, opened)
            except BaseException as error:
                self._replication.abort(error)
                raise
            for player, _ in players:
                player.step()
                self._prepared = None
        except BaseException:
            self._prepared = None
            for source in opened:  # or a second try would count these gradients twice
                source.clear()
            raise

    def _accumulate_last(
        self, players: list[Any], weight: Any, lot: Any, opened: list[GradientSource], turn: int = 0
    ) -> None:
        """No player keeps a gradient unless the settings and losses of all are good."""
        loss, source = players[turn][1], self._source
        if lot is None and callable(loss):
            loss = backward.evaluate(loss)
        hyper, call = self._prepare(), Backward(loss, weight, lot=lot)
        if source.is_empty:
            opened.append(source)
        if turn + 1 < len(players):
            later = partial(Optimizer._accumulate_last, players[turn + 1][0], players)
            call.retain_graph, call.then = True, partial(later, weight, lot, opened, turn + 1)
        # A hook or a subclass may use `.grad`, or change the settings, before the step.
        if type(self).step is Optimizer.step and not optimizer_hooks.has_pre_hooks(self):
            call.is_last = True
            # Only the first player may send early, since all ranks finish one step before the next.
            if turn == 0 and self._replication.overlaps:
                call.overlap = self._replication.overlap
        source.accumulate(call)
        self._prepared = hyper if call.is_last and turn == 0 and lot is None else None

    @untraced
    def gradients(self) -> dict[str, Tensor]:
        """Copies of the accumulated gradients by name: unscaled, averaged, in float32 or wider.

        A sparse one stays sparse if its rule takes sparse steps.
        """
        if self._privacy is not None:
            raise RuntimeError("a private optimizer has no gradients(): they have had no noise yet")
        self._parameters.follow(self.param_groups)
        with self._lock:
            if (gradients := self._source.state_dict().accumulated) is None:
                tensors, rivals = self._parameters.tensors, hide_all(windows_on(self._parameters))
                gradients = Gradients(tensors, list(map(backward.grad_of, tensors)))
                for window in rivals:
                    window.show()
            specs = self._hyper.read_specs(self.param_groups, self.initial_state).groups
            return to_caller(gradients, self._parameters, [spec.is_sparse for spec in specs])

    @untraced
    def apply(self, gradients: Mapping[str, Tensor | None]) -> Report:
        """Steps on these unscaled gradients, by name, in the place of the accumulated ones."""
        if self._privacy is not None:
            raise RuntimeError("a private optimizer has no apply: its gradients must pass clipping")
        with self._lock:
            if self._prepare() is not None:
                accumulated = self._source.state_dict().accumulated
                given = from_caller(
                    gradients, self._parameters, accumulated, self._engine.loss_scale(False)
                )
                self._supplied, given.consume = given, self._source.clear
                try:
                    self.step()
                finally:
                    self._supplied = None
                self._source.clear()
            return self.report

    @overload
    def input_grad(self, outputs: Tensor | Sequence[Tensor], inputs: Tensor) -> Tensor: ...
    @overload
    def input_grad(
        self, outputs: Tensor | Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]: ...
    @untraced
    def input_grad(self, outputs: Any, inputs: Any) -> Any:
        """The gradient of the sum of `outputs`, to build a penalty from.

        It is taken under the loss scale, and comes back unscaled, in float32 or wider.
        """
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        scale = self._engine.loss_scale(survey(outputs, find_fp16=True).holds_fp16)
        found = backward.of_inputs(outputs, inputs, scale)
        return found[0] if isinstance(inputs, Tensor) else found

    @untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears `.grad`, and what `backward` has accumulated."""
        with self._lock:
            if not suspension.active:
                self._source.clear()
            self._parameters.statistics.at_zero_grad()
            self._parameters.follow(self.param_groups)
            rivals = hide_all(windows_on(self._parameters))  # other players keep theirs
            backward.set_grads(self._parameters.tensors) if set_to_none else super().zero_grad(
                False
            )
            for window in rivals:
                window.show()

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the model holds the Polyak average (EMA) of weights and buffers."""
        self._follow_for_average()
        return self._average.swapped_in(self._is_idle())

    def averaged_model(self, module: nn.Module) -> nn.Module:
        """A frozen twin of `module`, in eval mode, that holds the average and follows each update.

        It is the teacher, the target network, or the model to export. Its float32 weights are the
        average itself, so take a `copy.deepcopy` to change it, or to keep it as it is.
        """
        self._follow_for_average()
        return self._average.twin_of(module)

    def _follow_for_average(self) -> None:
        self._synchronize()
        self._parameters.follow(self.param_groups)
        self._hyper.follow(self.param_groups)
        self._average.require()

    def _is_idle(self) -> bool:
        has_grad = backward.any_tensor(map(backward.grad_of, self._parameters.tensors))
        return self._source.is_empty and not has_grad and not averaging.is_swapped(self._parameters)

    # What users read and set

    @property  # type: ignore[override]
    def state(self) -> Entries:
        """As in torch. On a GPU, reading it waits for the last step, which may be a skip."""
        self._synchronize()
        self._average.settle()
        return self._engine.state.entries

    @state.setter
    def state(self, entries: Entries) -> None:
        self._synchronize()
        self._engine.state.entries, self._engine.state.owed_decay = entries, 1.0
        self._average.after_change()

    @property
    def clip_norm(self) -> Any:
        """The bound on the gradient's global norm, or None. It may be set between steps."""
        return self._hyper.clip_norm

    @clip_norm.setter
    def clip_norm(self, value: float | None) -> None:
        self._hyper.clip_norm = value

    @property
    def average(self) -> Any:
        """The decay of the EMA, or None. It may be set between steps."""
        return self._hyper.average

    @average.setter
    def average(self, value: float | Schedule | None) -> None:
        self._hyper.average = value

    @property
    def skip_spikes(self) -> Any:
        """The threshold for spikes, or None. It may be set between steps."""
        return self._hyper.skip_spikes

    @skip_spikes.setter
    def skip_spikes(self, value: float | None) -> None:
        self._hyper.skip_spikes = value

    @property
    def report(self) -> Report:
        """What the last step did."""
        return self._engine.report

    @property
    def updates(self) -> int:
        """The number of applied steps."""
        self._synchronize()
        return self._engine.progress.updates

    @property
    def has_average(self) -> bool:
        """Whether `averaged` works: there is an `average`, or a schedule-free rule."""
        self._hyper.follow(self.param_groups)
        return self._average.is_on

    @property
    def compact(self) -> bool:
        return self._hyper.compact

    @property
    def privacy(self) -> Any:
        return self._privacy

    @property
    def backend(self) -> str:
        """The name of the back end in use."""
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        return backends.name_in_use(self._engine.state.backend, parameters)

    def __repr__(self) -> str:
        names = "clip_norm", "average", "skip_spikes", "compact", "backend", "privacy"
        options = {name: getattr(self, name) for name in names} | self._fixed_options
        options["replicas"] = self._replication.replicas
        return printing.describe(
            type(self).__name__, options, self._hyper.follow(self.param_groups)
        )

    # Groups, checkpoints and copies

    def parts_of(self, group: Group) -> list[Group]:
        """A subclass may split each group that joins, to give its parts different rules."""
        return [group]

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as in torch. Its "params" may be a module or a `gs.select(...)`."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError("a group is a dict with the key 'params'")
        if misplaced := param_group.keys() & _OF_THE_WHOLE:
            raise ValueError(f"{min(misplaced)} belongs to the whole optimizer, not to a group")
        if self._is_built:
            combinations.require(Capability.LATE_GROUPS, self._replication.cannot)
        self._synchronize()
        self._average.settle()
        count = len(self.param_groups)
        try:
            for part in self.parts_of(param_group):
                self._admit(part)
            if self._is_built:
                self._set_up()
        except BaseException:
            del self.param_groups[count:]
            raise

    def _admit(self, given: Group) -> None:
        algorithm = own = self._hyper.own
        if given.get("rule", type(self)) is not type(self):
            algorithm = registry.algorithm_for(given, self._hyper.algorithms, Optimizer)
        combinations.check_rules(
            [algorithm], self._replication.cannot, getattr(self._privacy, "cannot", {})
        )
        defaults = self.defaults if algorithm is own else algorithm.defaults
        # torch.distributed.checkpoint restores only the keys that a live group has.
        group: Group = defaults | given | {checkpoint.KEY: checkpoint.FORMAT}
        if "rule" in group:
            group["rule"] = algorithm.name
        self._hyper.check(group, algorithm, self.initial_state)
        self._parameters.admit(group, self.param_groups)
        self._hyper.algorithms[algorithm.name] = algorithm
        self.param_groups.append(group)
        self._hyper.follow(self.param_groups)[-1].adopt_schedule()
        self._parameters.follow(self.param_groups)

    def _set_up(self) -> None:
        """Whenever groups have joined."""
        parameters, strategy = self._parameters, self._replication
        parameters.find_modules(self.param_groups)
        combinations.check_overlap(parameters, strategy)
        specs = self._hyper.read_specs(self.param_groups, self.initial_state).groups
        parameters.check_shapes(specs)
        names = [reader.algorithm.name for reader in self._hyper.readers]
        strategy.setup(self._engine, list(map(NamedRule, names, specs)))
        has_fp16 = any(p.dtype is torch.float16 and p.requires_grad for p in parameters.tensors)
        self._warns_of_fp16 = has_fp16 and self._engine.progress.scaler.automatic
        # A GradScaler refuses to unscale fp16, and would skip a step that other ranks wait for.
        if has_fp16 or strategy.steps_together:
            optimizer_hooks.take_over_unscaling(self)

    def state_dict(self) -> dict[str, Any]:
        """The state to save. As in torch, it holds live tensors, which the next step changes."""
        with self._lock:
            self._begin("save the optimizer")
            self._parameters.statistics.remember()  # as a resumed run will
            return optimizer_hooks.save_with_hooks(self, lambda: checkpoint.save(self._parts()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, also of the torch class of this name. A misfit changes nothing."""
        with self._lock:
            self._begin("load a state")
            optimizer_hooks.load_with_hooks(
                self, lambda saved: checkpoint.load(self._parts(), saved), state_dict
            )

    def _parts(self) -> checkpoint.Parts:
        self._hyper.follow(self.param_groups)
        parts = self._parameters, self._hyper, self._engine, self._source, self._replication
        return checkpoint.Parts(*parts, self.initial_state, self._average, self._is_idle())

    def __getstate__(self) -> dict[str, Any]:
        self._synchronize()
        averaging.refuse_while_swapped(self._parameters, "copy the optimizer")
        return optimizer_hooks.without_attachments(vars(self)) | {"_lock": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Users also call it to reset the state."""
        super().__setstate__({key: value for key, value in attributes.items() if key != "state"})
        del self.defaults["differentiable"]  # which torch adds
        self._lock = self._lock or threading.RLock()
        if "state" in attributes:
            self.state = attributes["state"]
        combinations.register(self._replication)


def minimize(
    losses: Mapping[Optimizer, Loss], weight: Weight | None = None, *, lot: Any = None
) -> dict[Optimizer, Report]:
    """Takes each optimizer's gradient at the same weights, then steps them in the order given."""
    if not isinstance(losses, Mapping) or not all(isinstance(o, Optimizer) for o in losses):
        raise TypeError("gs.minimize takes a dict from gradstep optimizers to their losses")
    if losses:
        players = list(losses.items())
        with ExitStack() as stack:
            for player in sorted(losses, key=id):
                stack.enter_context(player._lock)  # noqa: SLF001 (this module's)
            players[0][0]._minimize(players, weight, lot)  # noqa: SLF001
    return {optimizer: optimizer.report for optimizer in losses}


def optimizer(name: str, params: Any, *args: Any, **kwargs: Any) -> Optimizer:
    """Builds the optimizer that is called `name`, in any letter case."""
    built: Optimizer = registry.class_named(name)(params, *args, **kwargs)
    return built


def _check_options(
    kind: type, differentiable: bool, compact: Any, summaries: Any, privacy: Any, replicas: Any
) -> None:
    if not hasattr(kind, "rule"):
        raise TypeError("gs.Optimizer has no rule: use a subclass, such as gs.AdamW")
    if differentiable:
        raise ValueError("differentiable=True: autograd cannot see through a fused step")
    if not isinstance(summaries, TensorBoard | None):
        raise TypeError(f"summaries must be a gs.TensorBoard or None, not {summaries!r}")
    if isinstance(replicas, type):
        raise TypeError(f"replicas takes an instance: write gs.{replicas.__name__}(...)")
    if compact not in (True, False, None):
        raise TypeError(f"compact must be True or False, not {compact!r}")
    if privacy is not None and not isinstance(privacy, PrivacyOption):
        raise TypeError(f"privacy must be a gs.Privacy or None, not {privacy!r}")
    if replicas is not None and not isinstance(replicas, ReplicasOption):
        raise TypeError(
            f"replicas takes a gs.AllReduce, gs.Towers or gs.ParameterServer, not {replicas!r}"
        )
