"""Answers a keyword that is misspelt, or is another library's, with the right one."""

import inspect
from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# What to write here, and what other libraries call it. The first that the callee takes is given.
_KNOWN_AS = {
    "lr": "learning_rate step_size",
    "lr=gs.schedules.cosine(..., warmup=...)": "warmup warmup_steps num_warmup_steps scheduler",
    "betas": "beta1 beta2 beta_1 beta_2 b1 b2 adam_beta1 adam_beta2 adamw_betas momentum",
    "eps": "epsilon adam_epsilon",
    "weight_decay": "wd l2 decay",
    "clip": "max_grad_norm l2_norm_clip clip_norm max_norm",
    "clip_norm": "max_grad_norm max_norm grad_clip clip_grad clip gradient_clip_val",
    "average": "ema ema_decay ema_momentum ema_rate use_ema polyak moving_average_decay",
    "loss_scale": "scaler grad_scaler loss_scaling amp fp16 mixed_precision",
    "compact": "optim_bits bits quantize",
    "summaries": "writer tensorboard log_dir",
    "replicas": "ddp distributed process_group world_size",
    "params": "model parameters var_list",
    "noise": "noise_multiplier sigma",
    "lot_size": "batch_size expected_batch_size logical_batch_size sample_rate",
    "examples": "dataset_size num_examples sample_size",
    "epsilon": "target_epsilon eps",
    "delta": "target_delta",
    "budget=(epsilon, delta)": "epsilon delta target_epsilon target_delta",
    "privacy=gs.Privacy(...)": "noise noise_multiplier l2_norm_clip target_epsilon privacy_engine",
    "batch_size": "max_physical_batch_size",
    "steps": "total_steps max_steps num_training_steps T_max epochs",
    "floor": "min_lr eta_min lr_min",
    "warmup": "warmup_steps num_warmup_steps",
    "group": "process_group",
    "shard": "zero sharded",
}


def suggests_keywords(function: Function) -> Function:
    """Makes a function or a class answer an unknown keyword with the one that was meant."""
    if isinstance(function, type):
        function.__init__ = suggests_keywords(function.__init__)  # type: ignore[misc]
        return cast(Function, function)
    known = set(inspect.signature(function).parameters) - {"self", "cls"}

    @wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        if unknown := [name for name in keywords if name not in known]:
            callee, names = function.__qualname__, known
            if function.__name__ == "__init__":  # a subclass may have passed its keywords on
                callee, names = type(args[0]).__name__, _keywords_of(type(args[0]))
            raise TypeError(" ".join(_refusal(callee, name, names - {name}) for name in unknown))
        return function(*args, **keywords)

    return cast(Function, checked)


def _keywords_of(kind: type) -> set[str]:
    """Those of its constructor, and of the bases to which that passes `**keywords`."""
    names: set[str] = set()
    for base in kind.__mro__:
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names |= {x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
            if not any(x.kind is x.VAR_KEYWORD for x in parameters):
                break
    return names


def _refusal(callee: str, given: str, names: Collection[str]) -> str:
    answers = {name.lower(): name for name in names}
    for ours, theirs in _KNOWN_AS.items():
        if ours.partition("=")[0] in names:
            answers = dict.fromkeys(theirs.lower().split(), ours) | answers
    refusal = f"{callee}() got an unexpected keyword argument {given!r}."
    if close := get_close_matches(given.lower(), answers, n=1, cutoff=0.75):
        return f"{refusal} Did you mean {answers[close[0]]!r}?"
    return f"{refusal} It takes {', '.join(sorted(names))}."
