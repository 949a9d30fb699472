"""Clip + AdamW + average, against torch's fastest assembly of the same work.

In half precision both sides keep float32 masters, and in fp16 both unscale and check.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from models import DTYPES, LARGEST, MODELS, OTHER_MODELS, Feed, parameters
from race import Contestant, duration, print_header, print_row, race

import gradstep as gs

CLIP, DECAY = 1.0, 0.999
NEVER = 10**9  # a scale that grew would overflow in the end, and a skipped step is no fair race
FUSED = partial(torch.optim.AdamW, fused=True)


def ours(weights: list) -> Contestant:
    scale = gs.DynamicScale(growth_interval=NEVER, enabled=weights[0].dtype is torch.float16)
    optimizer, feed = (
        gs.AdamW(weights, clip_norm=CLIP, average=DECAY, loss_scale=scale),
        Feed(weights),
    )

    def prepare() -> None:
        assert optimizer.backend != "eager", "the compiled back end cannot run here"
        assert optimizer.report.skips == 0, "a skipped step would be no fair race"
        # As for the peer, gradients lie in `.grad`. Only our own backward applies our loss scale.
        optimizer.backward(feed.loss()) if scale.enabled else feed.fill_grad()

    return Contestant(optimizer.step, prepare)


def assembly(weights: list, adamw: Callable = FUSED) -> Contestant:
    feed, dtype = Feed(weights), weights[0].dtype
    is_half = dtype is not torch.float32
    masters = [weight.detach().float() for weight in weights] if is_half else weights
    averages = [master.detach().clone() for master in masters]
    optimizer = adamw(masters)
    scaler = torch.amp.GradScaler(
        weights[0].device.type, growth_interval=NEVER, enabled=dtype is torch.float16
    )
    scaler.scale(weights[0].new_ones(()))
    wide_gradients = [torch.zeros_like(master) for master in masters] if is_half else []
    for master, gradient in zip(masters, wide_gradients, strict=False):
        master.grad = gradient

    @torch.no_grad()
    def step() -> None:
        if is_half:
            torch._foreach_copy_(wide_gradients, [weight.grad for weight in weights])
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(masters, CLIP, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        if is_half:
            torch._foreach_copy_(weights, masters)
        torch._foreach_lerp_(averages, masters, 1 - DECAY)

    return Contestant(step, lambda: feed.fill_grad(scaler.get_scale()))


def heavyball(weights: list) -> Contestant:
    """The same assembly around HeavyBall's AdamW, which compiles itself."""
    from heavyball import AdamW

    return assembly(weights, partial(AdamW, lr=1e-3, weight_decay=0.01, consume_grad=False))


def compiled(weights: list) -> Contestant:
    """The same step, skip included, as one function under `torch.compile`."""
    feed, dtype = Feed(weights), weights[0].dtype
    scale = 2.0**16 if dtype is torch.float16 else 1.0
    masters = [weight.detach().float() for weight in weights]  # the weights themselves, in fp32
    state = [(w, w.clone(), torch.zeros_like(w), torch.zeros_like(w)) for w in masters]
    count = masters[0].new_zeros(())

    @torch.compile(fullgraph=True, dynamic=False)
    def step(weights: list, gradients: list) -> None:
        wide = [gradient.float() for gradient in gradients]
        norm = torch.stack(torch._foreach_norm(wide)).norm() / scale
        good, factor = norm.isfinite(), CLIP / norm.clamp(min=CLIP) / scale
        count.add_(good)
        rate, root = 1e-3 / (1 - 0.9**count), (1 - 0.999**count).sqrt()
        for weight, g, (w, average, m, v) in zip(weights, wide, state, strict=True):
            m.copy_(torch.where(good, m.lerp(g * factor, 0.1), m))
            v.copy_(torch.where(good, v.lerp((g * factor).square(), 0.001), v))
            w.copy_(torch.where(good, w * (1 - 1e-5) - rate * m / (v.sqrt() / root + 1e-8), w))
            average.copy_(torch.where(good, average.lerp(w, 1 - DECAY), average))
            if dtype is not torch.float32:
                weight.copy_(w)

    plain, gradients = [weight.detach() for weight in weights], feed.gradients()
    return Contestant(lambda: step(plain, gradients), lambda: feed.gradients(scale))


def largest(seconds: float) -> None:
    """Every parameter moves 40 bytes, in fp32 and in half precision alike."""
    print_header("model", "dtype", "gradstep", "GB/s", "copy, GB/s", "share")
    source, target = torch.ones(2, 2**29, device="cuda")
    for name, dtype in DTYPES.items():
        weights = parameters(LARGEST, dtype, "cuda")
        contestants = {"step": ours(weights), "copy": Contestant(lambda: target.copy_(source))}
        times = race(contestants, seconds, "cuda")
        reached = 40 * sum(weight.numel() for weight in weights) / times["step"] / 1e9
        copy = 2 * source.nbytes / times["copy"] / 1e9
        cells = duration(times["step"]), f"{reached:.0f}", f"{copy:.0f}", f"{reached / copy:.0%}"
        print_row("1B", name, *cells)
        del weights, contestants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--other", action="store_true", help="shapes that nothing was tuned on")
    parser.add_argument("--models", nargs="+", help="only these")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="race torch.compile too, which takes minutes to compile (default: on a GPU)",
    )
    parser.add_argument("--heavyball", action="store_true", help="race HeavyBall too")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seconds", type=float, default=4, help="for each cell")
    arguments = parser.parse_args()
    device, models = arguments.device, OTHER_MODELS if arguments.other else MODELS
    with_compile = device == "cuda" if arguments.compile is None else arguments.compile
    makers = {"torch": assembly, **({"compiled": compiled} if with_compile else {})}
    if arguments.heavyball:
        makers["HeavyBall"] = heavyball
    makers["gradstep"] = ours
    wanted = arguments.models or [*models, "1B"]

    if device == "cuda" and "1B" in wanted:
        largest(arguments.seconds)
        models = models | {"1B": LARGEST}
    print_header("model", "dtype", *makers, "ratio")
    ratios = []
    for model in filter(wanted.__contains__, models):
        for name in arguments.dtypes:
            dtype = DTYPES[name]
            if with_compile or arguments.heavyball:
                torch.compiler.reset()
            times = race_models(makers, models[model], dtype, arguments.seconds, device)
            *peers, own = times.values()
            ratios.append(min(peers) / own)
            print_row(model, name, *map(duration, times.values()), f"{ratios[-1]:.2f}x")
    print(f"\ngeometric mean: {statistics.geometric_mean(ratios):.2f}x")


def race_models(
    makers: dict, shapes: list, dtype: torch.dtype, seconds: float, device: str
) -> dict:
    """Three sets of state for a billion parameters do not fit one card, so those take turns."""
    heats = [[key] for key in makers] if shapes is LARGEST else [makers]
    times = {}
    for heat in heats:
        times |= race(
            {key: makers[key](parameters(shapes, dtype, device)) for key in heat}, seconds, device
        )
    return times


if __name__ == "__main__":
    main()
