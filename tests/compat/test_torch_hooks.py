import pytest
import torch
from neighbour_models import assert_close, by_grad, by_minimize, loss_of, make_model, train, weights
from torch.optim import optimizer as hooks

import gradstep as gs

REGISTER = {
    "pre": lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
    "post": lambda optimizer, hook: optimizer.register_step_post_hook(hook),
    "global pre": lambda _, hook: hooks.register_optimizer_step_pre_hook(hook),
    "global post": lambda _, hook: hooks.register_optimizer_step_post_hook(hook),
}


@pytest.mark.parametrize("way", [by_grad, by_minimize])
@pytest.mark.parametrize("kind", REGISTER)
def test_a_step_hook_sees_what_it_sees_in_torch(kind, way):
    def run(package, way):
        model, seen = make_model(), []
        optimizer = package.AdamW(model.parameters(), lr=0.05)

        def hook(given, args, kwargs):
            assert (given, args, kwargs) == (optimizer, (optimizer,), {})
            seen.append(weights(model))

        with REGISTER[kind](optimizer, hook):
            train(model, optimizer, range(2), way)
        train(model, optimizer, [2], way)
        assert len(seen) == 2
        return seen

    assert_close(run(gs, way), run(torch.optim, by_grad))


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_pre_hook_gets_the_closure_as_it_was_passed(by_keyword):
    def run(package):
        model, seen = make_model(), []
        optimizer = package.AdamW(model.parameters())
        optimizer.register_step_pre_hook(lambda _, args, kwargs: seen.append((len(args), *kwargs)))

        def closure():
            loss_of(model, 0).backward()
            return 7

        return optimizer.step(closure=closure) if by_keyword else optimizer.step(closure), seen

    assert run(gs) == run(torch.optim)


def test_state_dict_hooks_run_as_in_torch():
    def run(package):
        model, log = make_model(), []
        optimizer = package.AdamW(model.parameters(), lr=0.05)

        def halve_rate(_, saved):
            log.append(saved.pop("note"))
            return saved | {"param_groups": [g | {"lr": 0.025} for g in saved["param_groups"]]}

        optimizer.register_state_dict_pre_hook(lambda _: log.append("saving"))
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"note": "mine"})
        optimizer.register_load_state_dict_pre_hook(halve_rate)
        optimizer.register_load_state_dict_post_hook(lambda o: log.append(o.param_groups[0]["lr"]))
        train(model, optimizer, [0])
        optimizer.load_state_dict(saved := optimizer.state_dict())
        return log, sorted(saved)

    expected = ["saving", "mine", 0.025], ["note", "param_groups", "state"]
    assert run(gs) == run(torch.optim) == expected


@pytest.mark.parametrize("way", [by_grad, by_minimize])
def test_the_profiler_shows_each_step_once(way):
    model = make_model()
    optimizer = gs.AdamW(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(model, optimizer, range(3), way)
    assert [event.name for event in profile.events()].count("Optimizer.step#AdamW.step") == 3
