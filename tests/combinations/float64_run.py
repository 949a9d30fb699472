"""A scenario as the mathematics has it: whole float64 tensors, and no code of the library's."""

import math
import statistics
from collections import defaultdict

import torch
from private_support import norm
from reference_rules import TFAdam, blend, reference
from scenario import LOT_SIZE, OVERWRITTEN


def expect(scenario, lots):
    """What `library_run.Run.train` should see. `lots` are the examples that a private run drew."""
    weights = {name: p.detach().double().clone() for name, p in scenario.model().named_parameters()}
    players = [Optimizer(scenario, i, weights) for i in range(len(scenario.players))]
    steps = []
    for step in range(scenario.steps):
        if step == scenario.save_at and not scenario.saves_in_window:
            players[0].last_share = 0
        if step == scenario.overwrite_at:
            # Until it is read, the last term of an average is of the weights as the user left them.
            if len(players) == 1 and players[0].averages:
                change = OVERWRITTEN - weights["plain"]
                players[0].averages["plain"] += players[0].last_share * change
            weights["plain"].fill_(OVERWRITTEN)
        if step == scenario.save_at:
            players[0].last_share = 0
        reports = [p.private_step(step, lots[step]) if lots else p.step(step) for p in players]
        steps.append({"reports": reports, "weights": {n: w.clone() for n, w in weights.items()}})
    return {"steps": steps, "averages": [player.averages for player in players]}


class Optimizer:
    def __init__(self, scenario, index, weights):
        self.scenario, self.index, self.player = scenario, index, scenario.players[index]
        self.weights = {n: weights[n] for n in self.player.names if n not in scenario.frozen}
        groups = [{"params": [weights[n] for n in names]} for names, _ in self.player.groups]
        kind = GlowAdam2 if self.player.rule == "GlowAdam2" else reference(self.player.rule)
        self.rule = kind(groups, **self.player.settings)
        self.scale = Scale(self.player.loss_scale)
        self.updates, self.skips, self.averages, self.last_share = 0, 0, {}, 0
        self.norms = []

    def step(self, step):
        shares = [self._share(step, replica) for replica in range(self.scenario.replicas)]
        examples = sum(count for _, count, _ in shares)
        gradients, squares = defaultdict(int), defaultdict(int)
        for sums, count, _ in shares:
            for name, total in sums.items():
                gradients[name] += total / examples
                squares[name] += (total / count) ** 2 * count / examples
        scaled = any(scaled for _, _, scaled in shares)
        report = self._update(gradients, squares) | {
            "loss_scale": self.scale.value if scaled else 1
        }
        if scaled and not report["spike"]:
            self.scale.adapt(report["applied"])
        return report

    def private_step(self, step, lot):
        clip, per_tensor = self.scenario.privacy["clip"], self.scenario.privacy["per_tensor"]
        gradients = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        for index in lot:
            example = self.scenario.example(step, self.index, index)
            # A gradient that is not finite makes the loss so too, whoever owns the weight.
            if norm(example.values()).isfinite():
                own = {name: example[name].double() for name in self.weights}
                for name, gradient in own.items():
                    size = norm([gradient] if per_tensor else own.values())
                    gradients[name] += gradient * clip / max(size, clip) / LOT_SIZE
        return self._update(gradients, {})

    def _share(self, step, replica):
        """One replica's weighted sums, its count of examples, and whether it scaled a loss."""
        scenario, sums, examples, scaled = self.scenario, defaultdict(int), 0, False
        for gradients, weight, count in scenario.batches(step, self.index, replica):
            if weight == 0:
                continue
            reached = {scenario.dtypes[name] for name in gradients.keys() - scenario.frozen}
            wanted = scenario.way != "grad" and self.scale.applies(torch.float16 in reached)
            scale = self.scale.value if wanted else 1
            for name in gradients.keys() & self.weights:
                # Autograd hands over each gradient in its weight's dtype, where it may overflow.
                rounded = (gradients[name] * scale).to(scenario.dtypes[name])
                sums[name] += weight * rounded.double() / scale
            examples, scaled = examples + weight * count, scaled or wanted
        return sums, examples, scaled

    def _update(self, gradients, squares):
        size = norm(gradients.values()).item()
        if (spike := self._is_spike(size)) or not math.isfinite(size):
            self.skips += 1
            return {"applied": False, "spike": spike, "updates": self.updates, "skips": self.skips}
        player = self.player
        factor = player.clip_norm / max(size, player.clip_norm) if player.clip_norm else 1
        if player.average and not self.updates:
            self.averages = {name: weight.clone() for name, weight in self.weights.items()}
        for group, (_, rate) in zip(self.rule.param_groups, player.groups, strict=True):
            group["lr"] = self._now(rate)
        for name, gradient in gradients.items():
            self.weights[name].grad = factor * gradient
        if isinstance(self.rule, GlowAdam2):
            self.rule.replicas = self.scenario.replicas
            for name, square in squares.items():
                self.rule.state[self.weights[name]]["square"] = factor**2 * square
        self.rule.step()
        self.rule.zero_grad()
        for name, average in self.averages.items():
            self.last_share = 1 - self._now(player.average)
            average += self.last_share * (self.weights[name] - average)
        self.updates += 1
        counts = {"applied": True, "spike": False, "updates": self.updates, "skips": self.skips}
        norms = {name: gradient.norm().item() for name, gradient in gradients.items()}
        return counts | {"grad_norm": size, "norms": norms}

    def _is_spike(self, size):
        if not (self.player.skip_spikes and math.isfinite(size)):
            return False
        recent, self.norms = self.norms[-128:], [*self.norms, size]
        if len(recent) < 64:
            return False
        return size > statistics.mean(recent) + self.player.skip_spikes * statistics.stdev(recent)

    def _now(self, setting):
        return setting(self.updates) if callable(setting) else setting


class Scale:
    DEFAULTS = dict(init_scale=2**16, floor=0, ceiling=math.inf)
    DEFAULTS |= dict(growth_factor=2, growth_interval=2000, backoff_factor=0.5, backoff_interval=1)

    def __init__(self, option):
        self.option, self.good, self.bad = option, 0, 0
        if isinstance(option, int):
            option = dict(init_scale=option, floor=option, ceiling=option)
        self.policy = self.DEFAULTS | (option if isinstance(option, dict) else {})
        self.value = self.policy["init_scale"]

    def applies(self, graph_holds_fp16):
        return graph_holds_fp16 if self.option == "auto" else self.option is not None

    def adapt(self, applied):
        self.good, self.bad = (self.good + 1, self.bad) if applied else (0, self.bad + 1)
        for count, move in (self.good, "growth"), (self.bad, "backoff"):
            if count == self.policy[f"{move}_interval"]:
                moved = self.value * self.policy[f"{move}_factor"]
                self.value = min(max(moved, self.policy["floor"]), self.policy["ceiling"])
                self.good = self.bad = 0


class GlowAdam2(TFAdam):
    """Its second moment follows the replicas' mean square, and not the square of their mean."""

    DEFAULTS = TFAdam.DEFAULTS | dict(scale_beta2=False)

    def update(self, w, g, s, betas, scale_beta2, **others):
        beta2 = max(0, 1 - self.replicas * (1 - betas[1])) if scale_beta2 else betas[1]
        super().update(w, g, s, betas=(betas[0], beta2), **others)

    def size(self, s, beta2, g):
        return blend(s, "v", beta2, s["square"]).sqrt()
