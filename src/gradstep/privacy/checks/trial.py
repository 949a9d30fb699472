"""One check of the contract: dry runs of a batch, and of some of its examples alone.

A trial is a generator of batches. Whoever iterates it computes their losses and calls `backward`,
which ends up in `TrialRun.observe`. So the same trial serves `minimize` and a user's own loop.
"""

import math
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gradstep.kernels.element import new_like, upcast
from gradstep.privacy.checks import errors
from gradstep.privacy.checks.comparison import HALF, SINGLE, Outcome, Reference
from gradstep.privacy.checks.draws import forked_other_generators
from gradstep.privacy.checks.dry_run import DryRun, forked_generators
from gradstep.privacy.checks.model_state import ModelState, Slot, Writes, are_equal
from gradstep.privacy.lots import Sample, size_of
from gradstep.privacy.per_example.batch_layout import BatchLayout
from gradstep.privacy.per_example.clipping import Bound, Clipper
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.step.suspension import suspension

_random = random.SystemRandom()  # which leaves the user's generator alone


class Player(Protocol):
    """One private optimizer, as a trial sees it."""

    roots: list[nn.Module]
    clipper: Clipper

    def note_graph(self, graph: Graph, batch_layout: BatchLayout, in_trial: bool) -> None: ...


Key = tuple[Player, int]  # with the number of its earlier steps on the batch


class TrialRun:
    """Clips the examples at `picks` as a step would. With None, it runs plain autograd."""

    def __init__(self, rows: int, picks: Sequence[int] | None) -> None:
        self.rows, self._picks = rows, picks
        self.outcomes: dict[Key, Outcome] = {}
        self.writes: Writes = {}
        self.width = 0.0  # values in the batch, for each example
        self._counts: dict[Player, int] = {}

    @torch.no_grad()
    def observe(self, player: Player, graph: Graph, bound: Bound) -> None:
        # A loop may split the batch over several backward calls, or step on it several times.
        turn, start = divmod(self._counts.get(player, 0), self.rows)
        self._counts[player] = self._counts.get(player, 0) + graph.examples
        if start + graph.examples > self.rows:
            raise errors.miscount(self.rows, self._counts[player])
        outcome = self.outcomes.setdefault((player, turn), Outcome(bound))
        outcome.losses += (graph.losses / bound.scale).tolist()
        if self._picks is None:
            seeds = torch.full_like(graph.losses, 1 / self.rows)
            gradients = graph.backward(seeds, list(graph.parameters.values()))
            for i, gradient in zip(graph.parameters, gradients, strict=True):
                if gradient is not None:
                    gradient = upcast(gradient.to_dense()) / bound.scale
                    outcome.gradient[i] = gradient.add_(outcome.gradient.get(i, 0))
            return
        batch_layout = player.clipper.survey(graph, player.roots)
        player.note_graph(graph, batch_layout, in_trial=True)
        outcome.shared.update(
            (graph.kinds[i], graph.shape(Edge(i, 0))) for i in batch_layout.suspects
        )
        if self._picks:
            player.clipper.find_hooks(graph, batch_layout)
            only = [start + i in self._picks for i in range(graph.examples)]
            clipped = player.clipper.clip(graph, batch_layout, bound, True, only)
            for i in graph.parameters.keys() - outcome.gradient.keys():
                outcome.gradient[i] = new_like(graph.parameters[i]).contiguous().zero_()
            clipped.add_to(outcome.gradient)
            outcome.dropped += clipped.dropped
            norms = (clipped.norms.T / bound.scale).tolist()
            outcome.norms += (dict(zip(graph.parameters, row, strict=True)) for row in norms)

    def check_counts(self) -> None:
        for count in self._counts.values():
            if count % self.rows:
                raise errors.miscount(self.rows, count)


Runs = Generator[Any, None, TrialRun]


class Trial:
    """Use it as a context, which puts back the model and the random generators."""

    def __init__(self, sample: Sample, indices: list[int], roots: list[nn.Module]) -> None:
        self._sample, self._indices, self._roots = sample, indices, roots
        self.harmless = set[Slot]()  # written, but with no data
        self.players = set[Player]()  # those that took part
        self.saw_padding = False  # whether an example took less room alone than in the batch
        self.level_matters = False
        self.disturbed = False  # whether the runs were anything but ordinary
        self._tolerance = SINGLE

    def __enter__(self) -> "Trial":
        with ExitStack() as stack:
            tensors = (parameter for root in self._roots for parameter in root.parameters())
            stack.enter_context(forked_generators(tensors))
            self._examples = self._fetch(self._indices)
            self.state = ModelState(self._roots)
            self._own = set(self.state.modules)
            suspension.intercepted = False
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self._undo:
            written, has_gradients = self.state.restore_modules(), self.state.restore_gradients()
        self.disturbed |= written or has_gradients or suspension.intercepted

    def returns_scalar(self, function: Callable[[Any], Any], level: float) -> bool:
        """Tries `function` on pairs of copies, which collate whatever their lengths."""
        runs = []
        for example in self._examples[0], self._examples[-1]:
            with self._running([example] * 2, level, None) as (run, batch), torch.enable_grad():
                result = function(batch)
            runs.append(run)
        self._compare_writes(runs[0], runs[1:])
        return not isinstance(result, Tensor) or result.dim() == 0

    def check(self, level: float, due: set[Any]) -> Generator[Any, None, bool]:
        """Raises if the contract is broken. Returns False if none of `due` called backward."""
        count = len(self._examples)
        picks = self._pick()
        whole = yield from self._run(self._examples, level, picks)
        if due.isdisjoint(self.players):
            return False
        if count == 1:
            yield from self._check_single(whole, level)
            return True
        references = yield from self._run_alone(whole, picks, picks, level)
        # One example that is not finite may have spoiled others, which only they alone can show.
        if any(map(_may_have_spread, whole.outcomes.values())) or not self._agree(
            whole, references
        ):
            del references
            yield from self._check_all(whole, picks, level)
        if any(outcome.shared for outcome in whole.outcomes.values()):
            yield from self._check_shared(level)
        return True

    def _pick(self) -> list[int]:
        """The last example is the first to lose out in a queue, and the shortest is padded most."""
        count = len(self._examples)
        places = _random.sample(range(count - 1), count - 1)
        return [*sorted(places, key=lambda i: size_of(self._examples[i]))[:1], count - 1]

    def _run_alone(
        self, whole: TrialRun, places: Sequence[int], summed: Sequence[int], level: float
    ) -> Generator[Any, None, dict[Key, Reference]]:
        # Much code fails on a batch of one, so an example is "alone" beside a copy of itself.
        copies = 2 if whole.rows > 2 else 1
        references = {key: Reference() for key in whole.outcomes}
        runs: list[TrialRun] = []
        for place in places:
            alone = yield from self._run([self._examples[place]] * copies, level, None)
            self._compare_writes(whole, runs := [*runs[:1], alone])
            self.saw_padding |= alone.width < whole.width
            for key, reference in references.items():
                reference.add(place, _same_call(alone, key), place in summed)
        return references

    def _agree(
        self, run: TrialRun, references: dict[Key, Reference], order: list[int] | None = None
    ) -> bool:
        pairs = references.items()
        return all(each.agrees(_same_call(run, key), self._tolerance, order) for key, each in pairs)

    def _check_all(
        self, whole: TrialRun, picks: list[int], level: float
    ) -> Generator[Any, None, None]:
        """Tells a broken contract from an outlier, and from a batch that was only reordered."""
        order = list(range(whole.rows))
        # Mixup keeps the sum over all examples nearly as it is, but not that over half of them.
        half = sorted({*picks, *_random.sample(order, whole.rows // 2)})
        references = yield from self._run_alone(whole, order, half, level)
        for key, reference in references.items():
            if reference.lost_more(whole.outcomes[key], self._tolerance):
                raise errors.spread_nan()
        if not self._agree((yield from self._run(self._examples, level, half)), references, order):
            key, reference = next(iter(references.items()))
            order = reference.likeliest_order(whole.outcomes[key])
            again = yield from self._run(self._examples, level, [order[i] for i in half])
            if not self._agree(again, references, order):
                raise errors.dependence()

    def _check_single(self, first: TrialRun, level: float) -> Generator[Any, None, None]:
        """A single example has nothing to mix with, but it may still leave data behind."""
        self.state.restore_modules()
        again = yield from self._run(self._examples, level, ())
        population = range(len(self._sample.fetcher.dataset))
        for other in self._fetch(_random.sample(population, min(len(population), 3))):
            self._compare_writes(first, [again, (yield from self._run([other], level, ()))])
        after_others = yield from self._run(self._examples, level, ())
        for key, outcome in first.outcomes.items():
            losses = [_same_call(run, key).losses for run in (again, after_others)]
            repeats, stays = (np.allclose(outcome.losses, x, 1e-4, 1e-6, True) for x in losses)
            if repeats and not stays:
                raise errors.dependence()

    def _check_shared(self, level: float) -> Generator[Any, None, None]:
        """Autograd shows tensors that reach several losses. Those made of examples' rows mix them.

        One more copy of an example makes these grow, and leaves a table of positions as it is.
        """
        examples = self._examples[: max(len(self._examples) - 1, 2)]
        before = yield from self._run(examples, level, ())
        after = yield from self._run([*examples, examples[0]], level, ())
        for key, outcome in before.outcomes.items():
            grown = _same_call(after, key).shared
            if any(grown[node] != count for node, count in outcome.shared.items()):
                raise errors.mixing()

    def _compare_writes(self, whole: TrialRun, others: list[TrialRun]) -> None:
        """`others` are batches of one size.

        Outside the private model a write may depend on that size, as a generator's batch norm does.
        """
        for slot in set(whole.writes).union(*(run.writes for run in others)):
            first, *rest = (run.writes.get(slot, []) for run in (whole, *others))
            reference = first if slot.module in self._own or not (first and rest[0]) else rest[0]
            if not all(are_equal(reference, each) for each in rest):
                raise errors.written(self.state.describe(slot))

    def _run(self, examples: list[Any], level: float, picks: Sequence[int] | None) -> Runs:
        with self._running(examples, level, picks) as (run, batch):
            yield batch
        run.check_counts()
        self.players.update(player for player, _ in run.outcomes)
        return run

    @contextmanager
    def _running(
        self, examples: list[Any], level: float, picks: Sequence[int] | None
    ) -> Iterator[tuple[TrialRun, Any]]:
        run, dry_run = TrialRun(len(examples), picks), DryRun(self.state, level)
        copies = list(map(_copy, examples))  # a collate function may change them in place
        self._sample.run = run
        try:
            with dry_run.running():
                batch = self._sample.fetcher.collate(copies)
                run.width = size_of(batch) / len(examples)
                yield run, batch
        finally:
            self._sample.run = None
        run.writes, touched = self.state.take_writes()
        self.harmless |= touched
        self._tolerance = HALF if dry_run.saw_half_precision else self._tolerance
        self.disturbed |= dry_run.draws.any_held
        self.level_matters |= dry_run.draws.level_matters

    def _fetch(self, indices: list[int]) -> list[Any]:
        """A data set may augment at random, so examples are read once, with real draws."""
        with forked_other_generators():
            examples = self._sample.fetcher.examples(indices)
        if not isinstance(examples, list | tuple) or len(examples) != len(indices):
            raise TypeError(
                "the data set's __getitems__ must return a list of examples, so that each can be "
                "collated alone. Stack them in collate_fn."
            )
        return list(examples)


def _same_call(run: TrialRun, key: Key) -> Outcome:
    if key not in run.outcomes:
        raise errors.miscount(run.rows, 0)
    return run.outcomes[key]


def _may_have_spread(outcome: Outcome) -> bool:
    return outcome.dropped > max(sum(not math.isfinite(x) for x in outcome.losses), 1)


def _copy(example: Any) -> Any:
    """`deepcopy` would copy the whole data set behind an example that is a view of it."""
    return tree_map_only(
        (Tensor, np.ndarray), lambda x: x.clone() if isinstance(x, Tensor) else x.copy(), example
    )
