"""The gradients of a private optimizer: clipped, counted, summed, and released with noise."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from gradstep import autograd
from gradstep.gradients import Gradients
from gradstep.kernels.element import working_dtype
from gradstep.privacy import calls, recurrent, refusals
from gradstep.privacy.clipping import Clipped, clip_examples
from gradstep.privacy.ledger import Ledger
from gradstep.privacy.lots import Lot
from gradstep.privacy.ownership import Surveyor
from gradstep.privacy.tape import Tape
from gradstep.roster import Roster
from gradstep.scaling import Scaler
from gradstep.selection import Selection
from gradstep.source import Outline, Overlap, ScaleFor, Source

if TYPE_CHECKING:
    from gradstep.privacy.privacy import Privacy


@dataclass
class _Window:
    """What has happened since the last step."""

    lot: Lot | None
    losses: int = 0
    fault: str | None = None  # why it must never be released
    reported: bool = False  # whether a step has raised over it


class _Batch(NamedTuple):
    losses: int
    clipped: Clipped | None
    fault: str | None


class PrivateSource(Source):
    def __init__(self, roster: Roster, scaler: Scaler, privacy: Privacy) -> None:
        super().__init__(roster, must_scale=False)
        self.privacy: Privacy = privacy
        self._roots: list[nn.Module] = []
        self._window: _Window | None = None
        self._sums = _Sums([])
        self._surveyor = Surveyor()
        self._scaler = scaler
        self._used_scale: float | None = None
        self._warned = False
        refusals.keep_others_off(self)

    def admit(self, items: Sequence[object]) -> None:
        for item in items:
            if not isinstance(item, Selection):
                raise TypeError(
                    "a private optimizer must see the model's layers: pass a module or "
                    "gs.select(module, ...), and not its parameters"
                )
            refusals.check_model(item.root)
            self._listen(item.root)

    def complete(self) -> None:
        self.privacy._meet_tensors(sum(p.requires_grad for p in self.roster.parameters))

    def differentiate(
        self,
        loss: Any,
        weight: Any,
        count: bool,
        retain_graph: bool,
        scale_for: ScaleFor,
        overlap: Overlap | None = None,
    ) -> _Batch:
        losses = _check_losses(autograd.only_loss(loss), weight, count)
        window, privacy = self._open_window(), self.privacy
        if window is None:
            for root in self._roots:
                refusals.check_model(root)
        self._used_scale = scale = scale_for([losses])
        tape = Tape(autograd.scaled(losses, scale or 1.0), self.roster.parameters)
        if not tape.nodes:
            autograd.refuse_unreached(self.roster)
        # The step reports a wrong count, as it must for a lot that falls short.
        if (lot := privacy._lot) is not None:
            if len(losses) + (window.losses if window else 0) > lot._size:
                return _Batch(len(losses), None, None)
        elif (rows := calls.rows_given(tape.operations())) and len(losses) not in rows:
            fault = f"the model was given {max(rows)} rows, and backward {len(losses)} losses"
            return _Batch(len(losses), None, f"{fault}. {_ONE_EACH}")
        ownership = self._surveyor.survey(tape, self._roots, self.roster.names)
        clipped = clip_examples(
            tape, ownership, privacy.clip, privacy.per_tensor, scale or 1.0, retain_graph
        )
        if clipped.slow and len(losses) > 1 and not self._warned:
            self._warned = True
            names = ", ".join(self.roster.names[i] for i in clipped.slow[:5])
            warnings.warn(
                f"{len(clipped.slow)} tensors ({names}) have a use with no fast path for clipping "
                "examples. They take an exact, slower one, which replays each example.",
                stacklevel=4,
            )
        return _Batch(len(losses), clipped, None)

    def keep(self, new: _Batch) -> None:
        window = self._open_window() or self._start_window()
        window.losses += new.losses
        fault = window.fault or new.fault
        # If the sums are left half done, a second try would count some examples twice.
        window.fault = "a backward call of this step was cut short"
        if not self._sums.serves(self._trainable()):
            fault = _CHANGED
        elif new.clipped is not None:
            new.clipped.add_to(self._sums.by_index)
        window.fault = fault

    def take(self) -> Gradients | None:
        return self._release() if self._check() else None

    def outline(self, optimizer: Any) -> Outline:
        """No rank tells another how many examples it drew: the first one names the divisor."""
        privacy, has_step = self.privacy, self._check()
        if self._window is not None:
            self._window.reported = True  # if another rank raises, this step has raised too
        examples = 0 if privacy._part.rank else privacy.lot_size
        terms = privacy._terms(), [p.requires_grad for p in self.roster.parameters]
        return Outline(has_step, 1.0, examples, self._shown_scale(), terms=terms)

    def take_with_others(self, optimizer: Any) -> Gradients:
        """A rank with no examples is charged too, and may be the one that adds the noise."""
        if self._window is None:
            self._start_window()
        return self._release()

    def _check(self) -> bool:
        """Whether there is a step to take. Raises if it would break the guarantee."""
        if self.any_grad():
            if self._window is not None:
                self._window.reported = True
            raise RuntimeError(
                "a private parameter has a .grad, which did not pass through clipping. Use "
                "opt.backward(losses), not loss.backward(). If another player's backward left it, "
                "call zero_grad() before the private backward."
            )
        privacy, window = self.privacy, self._open_window()
        if window is None and privacy._lot is None:
            return False
        window = window or self._start_window()
        # The noise covers the sums, and which those are must not depend on a lot or a rank.
        if not self._sums.serves(self._trainable()):
            window.fault = window.fault or _CHANGED
        if fault := window.fault or _miscount(window):
            self._window = None if window.fault or not window.losses else window
            window.reported = True
            raise RuntimeError(f"no private step was taken, because {fault}")
        return True

    def _release(self) -> Gradients:
        privacy, sums, parameters = self.privacy, self._sums, self.roster.parameters
        privacy._release(sums.flat, len(sums.by_index))
        self._window = None
        found = Gradients(
            sums.parameters, sums.tensors(), 1.0, privacy.lot_size, self._shown_scale()
        )
        found.align(parameters)
        return found

    def is_empty(self) -> bool:
        return self._window is None

    def let_go(self) -> None:
        self._window = None

    def supplying(self, *arguments: Any) -> NoReturn:
        raise RuntimeError("a private optimizer has no apply: its gradients must pass clipping")

    def by_name(self) -> NoReturn:
        raise RuntimeError("a private optimizer has no gradients(): they have had no noise yet")

    def save(self) -> str:
        return self.privacy._saved_ledger()

    def check_saved(self, ledger: str | None, has_gradients: bool) -> None:
        if has_gradients:
            raise ValueError("the state holds kept gradients, which did not pass through clipping")
        if ledger is not None:
            Ledger.from_text(ledger)

    def restart(self, kept: Gradients | None, ledger: str | None) -> None:
        self.let_go()
        if ledger is not None:
            self.privacy._ledger.absorb(Ledger.from_text(ledger))

    def __getstate__(self) -> dict[str, Any]:
        if self._window is not None:
            raise RuntimeError("a private optimizer cannot be copied between backward and step")
        return vars(self) | {"_sums": _Sums([]), "_surveyor": Surveyor()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)  # the copied model brings the listening hooks along
        self.privacy._has_optimizer = True
        refusals.keep_others_off(self)

    def _listen(self, root: nn.Module) -> None:
        if root not in self._roots:
            self._roots.append(root)
            calls.listen(root, owner=self)
            recurrent.unfuse(root, owner=self)

    def _open_window(self) -> _Window | None:
        window = self._window
        if window is not None and window.lot is not self.privacy._lot:
            if not window.reported:
                raise RuntimeError(
                    "the gradients that backward kept are from another lot than the open one. "
                    "Call step before the next lot is drawn, or drop them with zero_grad()."
                )
            self._window = None
        return self._window

    def _start_window(self) -> _Window:
        trainable = self._trainable()
        if self._sums.serves(trainable):
            torch._foreach_zero_(self._sums.flat)
        else:
            self._sums = _Sums(trainable)
        self._window = _Window(self.privacy._lot)
        return self._window

    def _shown_scale(self) -> float | None:
        """Only a loss's graph shows autocast, so the true scale can tell that a lot was empty."""
        privacy = self.privacy
        if self._used_scale and (privacy._lot is None or privacy.lot_size >= _NEVER_EMPTY):
            return self._used_scale
        return self._scaler.for_graph(any(p.dtype is torch.float16 for p in self.roster.parameters))

    def _trainable(self) -> list[Tensor | None]:
        return [p if p.requires_grad else None for p in self.roster.parameters]


class _Sums:
    """A window's sums, as views of flat tensors that take their noise in one sweep."""

    def __init__(self, trainable: list[Tensor | None]) -> None:
        self._description = _describe(trainable)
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


_NEVER_EMPTY = 64  # the chance that such a lot is empty is below 1e-27
_CHANGED = "parameters were frozen, added or moved between backward and step"
_ONE_EACH = (
    "Give backward one loss for each example: add up an example's tokens, and its real and fake "
    "terms, first."
)


def _miscount(window: _Window) -> str | None:
    lot = window.lot
    if lot is not None and window.losses != lot._size:
        counts = f"the lot has {lot._size} examples, and backward got {window.losses} losses"
        return f"{counts}. {_ONE_EACH}"
    if lot is not None and not lot._served:
        return "not all of the lot's batches were read, so the losses cannot be its examples'"
    return None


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
