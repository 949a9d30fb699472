"""A line that works in a torch loop works beside `opt.backward`, or raises with its cause."""

import copy
import gc
import warnings

import pytest
import torch
from support import assert_same_weights, loss_of, mlp, precise, vector
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import gradstep as gs


def adaptive_clip(parameters):
    """As timm's does it, through a detached alias."""
    for p in parameters:
        p.grad.detach().copy_(torch.where(p.grad.abs() < 1, p.grad, p.grad / p.grad.abs()))


def assign(parameters):
    for p in parameters:
        p.grad = torch.ones_like(p)


EDITS = {
    "by norm": lambda parameters: clip_grad_norm_(parameters, 1),
    "by value": lambda parameters: clip_grad_value_(parameters, 1),
    "adaptively": adaptive_clip,
    "through .data": lambda parameters: [p.grad.data.clamp_(-1, 1) for p in parameters],
    "by assigning .data": lambda ps: [setattr(p.grad, "data", p.grad.data.sign()) for p in ps],
    "by assigning": assign,
}
WINDOWS = pytest.mark.parametrize(
    ("dtype", "loss_scale", "weights"),
    [
        (torch.float32, None, [1]),
        (torch.float32, None, [3, 5]),
        (torch.float32, 1024, [2]),
        (torch.bfloat16, None, [1, 1, 1]),
        (torch.float16, 4, [1]),
    ],
)


def accumulated(dtype, loss_scale, weights):
    model = nn.ParameterList([vector(0.0, dtype=dtype)])
    opt = gs.SGD(model, lr=1, loss_scale=loss_scale)
    for weight in weights:
        opt.backward(2048 * model[0].float().sum(), weight)
    return model, opt


@WINDOWS
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_clipping_between_backward_and_step(edit, dtype, loss_scale, weights):
    """Case 55."""
    model, opt = accumulated(dtype, loss_scale, weights)
    edit(list(model))
    opt.step()
    assert precise(opt, model[0]).item() == pytest.approx(-1)
    assert model[0].grad is None


@WINDOWS
def test_grad_shows_the_true_mean_and_accumulation_goes_on_from_it(dtype, loss_scale, weights):
    model, opt = accumulated(dtype, loss_scale, weights)
    assert model[0].grad.tolist() == pytest.approx([2048])
    opt.backward(1024 * model[0].float().sum(), sum(weights))
    assert float(model[0].grad.norm()) == pytest.approx(1536)
    kept = model[0].grad
    opt.step()
    for weight in weights:
        opt.backward(model[0].float().sum(), weight)
    assert (precise(opt, model[0]).item(), kept.item()) == pytest.approx((-1536, 1536))


@WINDOWS
@pytest.mark.parametrize("set_to_none", [False, True])
def test_the_models_zero_grad_starts_afresh(set_to_none, dtype, loss_scale, weights):
    """Case 56."""
    model, opt = accumulated(dtype, loss_scale, weights)
    model.zero_grad(set_to_none)
    opt.minimize(model[0].float().sum(), weight=1)
    assert precise(opt, model[0]).item() == -1


@pytest.mark.parametrize("loss_scale", [None, 8])
def test_one_gradient_can_be_cancelled_or_added_to(loss_scale):
    a, b, c = vector(0.0), vector(0.0), vector(0.0)
    opt = gs.SGD([a, b, c], lr=1, loss_scale=loss_scale)
    opt.backward((a + b).sum())
    a.grad = None
    (10 * (b + c)).sum().backward()
    opt.step()
    assert (a.item(), b.item(), c.item()) == (0, -11, -10)


def test_a_parameter_that_was_unfrozen_shows_its_gradient_too():
    early, late = vector(0.0), vector(0.0).requires_grad_(False)
    opt = gs.SGD([early, late], lr=1, loss_scale=4)
    for _ in range(2):
        opt.backward(8 * (early + late).sum())
        clip_grad_value_([early, late], 1)
        opt.step()
        late.requires_grad_(True)
    assert (early.item(), late.item()) == (-2, -1)


def two_passes(opt, loss):
    for _ in range(2):
        opt.backward(loss(), 1)


@pytest.mark.parametrize("end", ["step", "zero_grad"])
def test_a_kept_grad_never_turns_into_a_later_one(end):
    w = vector(0.0)
    opt = gs.SGD([w], lr=1)
    two_passes(opt, w.sum)
    kept = w.grad
    getattr(opt, end)()
    two_passes(opt, w.sum)
    with pytest.raises(RuntimeError, match="clone"):
        w.grad - kept
    assert w.grad.item() == 1


@pytest.mark.parametrize("reads", [False, True])
def test_one_grad_can_be_assigned_to_another(reads):
    a, b = vector(0.0), vector(0.0)
    opt = gs.SGD([a, b], lr=1)
    two_passes(opt, lambda: (a + 7 * b).sum())
    a.grad, b.grad = b.grad, a.grad
    assert not reads or a.grad.item() == 7
    opt.step()
    assert (a.item(), b.item()) == (-7, -1)


def test_a_call_that_goes_around_the_placeholder_raises():
    w, other = vector(0.0), torch.zeros(1)
    opt = gs.SGD([w], lr=1)
    two_passes(opt, w.sum)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        other.data = w.grad
    other.data = w.grad.data
    assert other.item() == 1


@WINDOWS
def test_zeroing_through_data_starts_afresh(dtype, loss_scale, weights):
    model, opt = accumulated(dtype, loss_scale, weights)
    model[0].grad.data.zero_()
    opt.minimize(model[0].float().sum(), weight=1)
    assert precise(opt, model[0]).item() == -1


@pytest.mark.parametrize("loss_scale", [None, 8])
def test_a_gradient_that_came_out_as_zero_still_counts(loss_scale):
    w = vector(0.0)
    opt = gs.SGD([w], lr=1, loss_scale=loss_scale)
    opt.backward(0 * w.sum())
    assert w.grad.item() == 0
    opt.minimize(4 * w.sum(), weight=1)
    assert w.item() == -2


def test_assigning_zeros_starts_afresh():
    w = vector(0.0)
    opt = gs.SGD([w], lr=1)
    two_passes(opt, w.sum)
    w.grad = torch.zeros_like(w)
    two_passes(opt, lambda: 6 * w.sum())
    opt.step()
    assert w.item() == -6


def test_a_parameter_that_joins_before_the_step_brings_its_grad():
    a, b = vector(0.0), vector(0.0)
    opt = gs.SGD([a], lr=1)
    two_passes(opt, a.sum)
    opt.add_param_group({"params": [b]})
    b.grad = torch.full_like(b, 3)
    opt.step()
    assert (a.item(), b.item()) == (-1, -3)


def test_a_chain_of_players_that_share_weights_loses_no_gradient():
    a, b = vector(0.0), vector(0.0)
    players = [gs.SGD(own, lr=1) for own in ([a], [a, b], [b])]
    for opt in players:
        opt.backward((a + b).sum())
    for opt in players:
        opt.step()
    assert (a.item(), b.item()) == (-2, -2)


def test_the_average_can_be_swapped_into_a_model_that_was_widened():
    model = nn.ParameterList([vector(0.0)])
    opt = gs.SGD(model, lr=1, average=0.5)
    opt.minimize(model[0].sum())
    model.double()
    with opt.averaged():
        assert model[0].item() == opt.state[model[0]]["average"].item() != -1


def test_a_rule_cannot_name_a_state_as_the_library_does():
    class Clashing(gs.Optimizer):
        @staticmethod
        def rule(w, g, average, *, lr):
            return w - lr * g, average + g

    with pytest.raises(TypeError, match="stores 'average' itself"):
        Clashing([vector(0.0)], {"lr": 1})


def test_a_grad_that_no_step_has_applied_raises():
    """Case 57."""
    w = vector(0.0)
    opt, dropped = gs.SGD([w], lr=1), torch.optim.SGD([w])
    dropped.cycle = dropped
    del dropped
    (10 * w).sum().backward()
    with pytest.raises(RuntimeError, match="no step has applied"):
        opt.minimize(w.sum())
    assert (w.item(), w.grad.item()) == (0, 10)


class Reversible(torch.autograd.Function):
    """Calls backward from a helper, as Hugging Face's Reformer does."""

    @staticmethod
    def forward(context, x, block):
        context.x, context.block = x.detach(), block
        return block(x)

    @staticmethod
    def backward(context, gradient):
        return recompute(context.block, context.x, gradient), None


@torch.enable_grad()
def recompute(block, x, gradient):
    block(x := x.clone().requires_grad_()).backward(gradient)
    return x.grad


HIDING = {
    "reversible": lambda block, x: Reversible.apply(x, block),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
}


@pytest.mark.parametrize("loss_scale", [None, 64])
@pytest.mark.parametrize("run", HIDING.values(), ids=HIDING)
def test_blocks_that_hide_their_parameters_train_as_in_torch(run, loss_scale):
    """Cases 58 and 60."""
    model, x = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), mlp()]), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    # The block's input is another player's, and it is followed by a hidden block of that player's.
    first, last, opt = (
        gs.SGD(model[0]),
        gs.SGD(model[2]),
        gs.SGD(model[1], 1, loss_scale=loss_scale),
    )
    opt.minimize(run(model[2], run(model[1], model[0](x))).square().mean())
    twin[2](twin[1](twin[0](x))).square().mean().backward()
    torch.optim.SGD(twin[1].parameters(), lr=1).step()
    assert_same_weights(model, twin)
    assert first.gradients() == last.gradients() == {}


def test_a_stock_reformer_trains_every_tensor():
    import transformers as hf

    sizes = dict(hidden_size=8, attention_head_size=4, num_attention_heads=2, feed_forward_size=8)
    settings = dict(attn_layers=["local"] * 2, axial_pos_embds=False, local_attn_chunk_length=4)
    model = hf.ReformerModelWithLMHead(hf.ReformerConfig(**sizes, **settings, is_decoder=True))
    tokens = torch.randint(9, (2, 8))
    model(tokens, labels=tokens).loss.backward()
    expected = [name for name, p in model.named_parameters() if p.grad is not None]
    model.zero_grad()
    assert list(gs.AdamW(model).minimize(model(tokens, labels=tokens).loss).tensors) == expected


def test_a_torch_optimizer_that_minimize_starves_raises():
    """Case 59."""
    model, x = mlp(), torch.randn(5, 4)
    ours, theirs = gs.AdamW(model[2]), torch.optim.Muon([model[0].weight])
    ours.minimize(loss_of(model, x))
    assert model[0].weight.grad is None
    with pytest.raises(RuntimeError, match="Muon has no gradient"):
        theirs.step()
    before = model[0].weight.clone()
    loss_of(model, x).backward()  # as a GAN's other player does
    theirs.step()
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize("kind", [gs.SGD, torch.optim.SGD])
def test_no_other_optimizer_steps_on_a_waiting_gradient(kind):
    w = vector(0.0)
    ours, theirs = gs.SGD([w], lr=1), kind([w], lr=1)
    ours.backward(w.sum())
    w.sum().backward()
    with pytest.raises(RuntimeError, match=r"opt\.backward has a"):
        theirs.step()
    assert w.item() == 0


def test_players_that_share_a_weight_keep_their_gradients_apart():
    model = nn.ParameterList([vector(0.0)])
    a, b, w = gs.SGD(model, lr=1), gs.SGD(model, lr=1), model[0]
    a.backward(1000 * w.sum())
    b.backward(1000 * w.sum())
    with pytest.raises(RuntimeError, match="two optimizers"):
        clip_grad_norm_(w, 1)
    model.zero_grad()
    a.backward(5 * w.sum())
    b.backward(1000 * w.sum())
    b.zero_grad()
    b.backward(30 * w.sum())
    a.step()
    clip_grad_value_(w, 20)
    b.step()
    assert w.item() == -25


def test_hooks_after_accumulation_run():
    """Case 60."""
    w = vector(0.0)
    w.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(max=2) is None or None)
    gs.SGD([w], lr=1).minimize(5 * w.sum())
    assert w.item() == -2


def test_a_step_hook_can_clip_under_minimize():
    w = vector(0.0)
    opt = gs.SGD([w], lr=1, loss_scale=8)
    opt.register_step_pre_hook(lambda *_: clip_grad_value_(w, 1))
    opt.minimize(5 * w.sum())
    assert w.item() == -1


@pytest.mark.parametrize("clears", [None, False, True])
def test_the_two_ways_take_turns(clears):
    """Case 61."""
    w = vector(0.0)
    opt = gs.SGD([w], lr=1)
    for _ in range(2):
        opt.minimize(w.sum())
        (10 * w).sum().backward()
        opt.step()
        if clears is not None:
            opt.zero_grad(clears)
    assert w.item() == -22


def test_a_second_backward_with_no_weight_warns_at_the_users_line():
    """Case 62."""
    w = vector(0.0)
    opt = gs.SGD([w], lr=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opt.backward(w.sum() / 4)
        opt.backward(w.sum() / 4, weight=1)
        opt.backward(w.sum() / 4, count=True)
        assert not caught
        opt.backward(w.sum() / 4)
    assert [(x.filename, "averaged" in str(x.message)) for x in caught] == [(__file__, True)]
    opt.step()
    assert w.item() == -0.25


@pytest.mark.filterwarnings("error")
def test_a_grad_scaler_works_on_fp16_weights():
    """Case 63."""
    w = vector(0.0, dtype=torch.float16)
    opt, scaler = gs.SGD([w], lr=1), torch.amp.GradScaler("cpu", init_scale=2.0**16)
    for factor in 1, 2.0**-30:  # the first overflows, and the second would underflow
        scaler.scale(factor * w.float().sum()).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    assert (precise(opt, w).item(), scaler.get_scale()) == (-(2.0**-30), 2**15)
    w.float().sum().backward()
    with pytest.warns(UserWarning, match="nothing scales"):
        opt.step()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_constant_gradient_is_scaled_like_the_rest(autocast):
    """Case 64."""

    class AddsAuxiliaryLoss(torch.autograd.Function):
        @staticmethod
        def forward(context, x, share, auxiliary):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient, None, torch.tensor(0.25)

    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2))
    model.to(dtype := torch.float32 if autocast else torch.float16)
    opt, x = gs.SGD(model), torch.ones(1, dtype=dtype)
    for _ in range(2):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            y = AddsAuxiliaryLoss.apply(model[0](x), None, model[1](x).float().sum())
        report = opt.minimize(y.float().sum() / 8)
        assert report.loss_scale == 2**16
        assert [each.norm for each in report.tensors.values()] == [1 / 8, 1 / 4]


BARE = {
    "parameters()": lambda model: model.parameters(),
    "named_parameters()": lambda model: model.named_parameters(),
    "a filter": lambda model: filter(lambda p: p.requires_grad, model.parameters()),
    "groups": lambda model: [{"params": [p]} for p in model.parameters()],
}


@pytest.mark.parametrize("bare", BARE.values(), ids=BARE)
def test_bare_parameters_get_the_guards_and_names_of_their_model(bare):
    """Case 65."""
    model = copy.deepcopy(nn.ModuleDict({"net": mlp(norm=True)}))
    opt, x = gs.AdamW(bare(model)), torch.randn(5, 4)
    assert list(opt.minimize(loss_of(model.net, x)).tensors) == [*dict(model.named_parameters())]
    assert not opt.minimize(loss_of(model.net, x * torch.inf)).applied
    assert model.net[1].running_var.isfinite().all()
    model.net[3] = nn.Linear(8, 2)
    with pytest.raises(RuntimeError, match="was replaced"):
        opt.minimize(loss_of(model.net, x))


def test_a_state_of_bare_parameters_loads_whatever_holds_the_model():
    model = mlp()
    opt = gs.Adam(list(model.parameters()))
    opt.minimize(loss_of(model, torch.randn(5, 4)))
    holder = nn.ModuleDict({"net": (twin := mlp())})
    for params in list(holder.parameters()), twin:
        (other := gs.Adam(params)).load_state_dict(opt.state_dict())
        opt.load_state_dict(other.state_dict())
        assert torch.equal(
            other.state[twin[2].bias]["exp_avg"], opt.state[model[2].bias]["exp_avg"]
        )


@pytest.mark.parametrize("package", [gs, torch.optim])
def test_state_can_be_reset_and_can_hold_other_keys(package):
    """Case 66."""
    w = vector(0.0, dtype=torch.bfloat16)
    opt, other = package.SGD([w], lr=1, momentum=0.5), gs.SGD([w], lr=0)
    for resets in False, True, False:
        if resets:
            opt.__setstate__({"state": type(opt.state)(dict)})
        opt.state["best"], opt.state["log"] = 0.25, {"epoch": 3}
        w.grad = torch.ones_like(w)
        opt.step()
        other.step()
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert (w.item(), opt.state["best"], opt.state["log"]) == (-3.5, 0.25, {"epoch": 3})


def test_state_in_shared_memory_stays_shared():
    """Case 66. Another process's step shows here as a write to the count."""
    w = vector(0.0)
    opt = gs.Adam([w])
    opt.minimize(w.sum())
    shared = {key: value.share_memory_() for key, value in opt.state[w].items()}
    opt.minimize(w.sum())
    shared["step"] += 5
    opt.minimize(w.sum() * torch.nan)
    opt.minimize(w.sum())
    assert all(opt.state[w][key] is value and value.is_shared() for key, value in shared.items())
    assert shared["step"] == 8


def test_a_parameter_can_be_swapped():
    """Case 67."""
    model = nn.Linear(1, 1, bias=False)
    opt = gs.SGD(model, lr=1)
    opt.minimize(model.weight.sum())
    gc.collect()
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.tensor([[5.0]])))
    opt.minimize(model.weight.sum())
    assert model.weight.item() == 4


@pytest.mark.filterwarnings("ignore:Sparse")
def test_parameters_that_have_no_dense_memory_are_refused_by_name():
    """Case 67."""
    from torch.testing._internal.two_tensor import TwoTensor

    for tensor in torch.eye(2).to_sparse(), TwoTensor(torch.ones(2), torch.ones(2)):
        with pytest.raises(TypeError, match=r"table (has the layout|is a TwoTensor)"):
            gs.SGD(nn.ParameterDict({"table": nn.Parameter(tensor)}))


def test_a_gradient_that_is_only_a_part_cannot_be_edited():
    towers = gs.Towers(model := mlp(), ["cpu", "cpu"])
    opt = gs.SGD(model, replicas=towers)
    opt.backward([loss_of(tower, torch.randn(3, 4)) for tower in towers.models])
    with pytest.raises(RuntimeError, match="clip_norm="):
        clip_grad_norm_(model.parameters(), 1)
    model.zero_grad()
    opt.step()
    assert not opt.report.applied

    private = gs.SGD(model := mlp(), privacy=gs.Privacy(4, 4, clip=1, noise=1))
    for x in next(private.privacy.lots(torch.randn(4, 4), steps=1)):
        private.backward(model(x).sum(1))
    with pytest.raises(RuntimeError, match="no noise yet"):
        clip_grad_norm_(model.parameters(), 1)
    private.step()
    assert private.report.applied and model[0].weight.grad is None
