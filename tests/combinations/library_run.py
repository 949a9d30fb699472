"""Takes a scenario through gradstep's public interface, and notes all that can be seen of it."""

import copy
from functools import partial

from scenario import EXAMPLES, LOT_SIZE, OVERWRITTEN, STEPS
from support import is_matrix, through_disk
from torch.utils.data import default_collate

import gradstep as gs


class Run:
    """One process with one model. A subclass adds replicas."""

    rank = 0

    def __init__(self, scenario, backend):
        self.scenario, self.backend = scenario, backend
        self.build()

    def train(self, resume):
        """Returns what was seen, and the examples of each lot that this process drew."""
        scenario, steps, lots = self.scenario, [], []
        for step in range(scenario.steps):
            # A save has the average take in the weights as they are, so the unbroken run saves too.
            save = (self.resume if resume else self.save) if step == scenario.save_at else None
            if save and not scenario.saves_in_window:
                save()
            if step == scenario.overwrite_at:
                if len(self.optimizers) > 1:
                    self.save()
                self.model.plain.data.fill_(OVERWRITTEN)
            if self.privacy:
                lots.append(self.private_step(step))
            elif scenario.way == "grad":
                self.step_from_grad(step)
            else:
                self.step(step, save if scenario.saves_in_window else None)
            reports = [describe(opt.report) for opt in self.optimizers]
            steps.append({"reports": reports, "weights": self.weights()})
        return {"steps": steps, "players": [*map(self.holdings, self.optimizers)]}, lots

    def build(self):
        self.model, self.privacy = self.scenario.model(), None
        if self.scenario.privacy:
            self.privacy = gs.Privacy(EXAMPLES, LOT_SIZE, noise=0, **self.scenario.privacy)
        self.replicas = self.new_replicas()
        self.optimizers = list(map(self.new_optimizer, self.scenario.players))

    def new_replicas(self):
        return None

    def new_optimizer(self, player):
        scale = player.loss_scale
        form = self.scenario.random("form", player.names).choice(["plain", "bare", "by group"])
        rule, settings = player.rule, player.settings
        groups = [
            {"params": gs.select(self.model, *names), "lr": lr} for names, lr in player.groups
        ]
        if rule == "MuonAdamW":
            settings = settings | {"muon": is_matrix}
        for group in groups:
            if form == "bare":
                group["params"] = list(group["params"])
            elif form == "by group" and rule != "MuonAdamW":
                group |= {"rule": player.rule, **player.settings}
                rule, settings = "Lion", {}
        return gs.optimizer(
            rule,
            groups,
            clip_norm=player.clip_norm,
            average=player.average,
            skip_spikes=player.skip_spikes,
            loss_scale=gs.DynamicScale(**scale) if isinstance(scale, dict) else scale,
            privacy=self.privacy,
            replicas=self.replicas,
            backend=self.backend,
            **settings,
        )

    def save(self):
        return [part.state_dict() for part in (self.model, *self.optimizers)]

    def resume(self):
        """Goes on with new objects, which load in any order."""
        saved = through_disk(self.save())
        self.build()
        loads = list(zip((self.model, *self.optimizers), saved, strict=True))
        self.scenario.random("order").shuffle(loads)
        for part, state in loads:
            part.load_state_dict(state)

    def batches(self, step, player):
        return self.scenario.batches(step, player, self.rank)

    def loss(self, batch):
        return self.model.loss(batch.gradients)

    def step(self, step, save):
        way, players = self.scenario.way, range(len(self.optimizers))
        queues = [self.batches(step, player) for player in players]
        finals = [queue.pop(0) if way == "minimize" and queue else None for queue in queues]
        habits = self.scenario.random("habits", step, self.rank)
        if habits.random() < 0.3:  # gradients that the model's own zero_grad must drop
            for player, opt in enumerate(self.optimizers):
                for batch in self.batches(step + 1, player)[:1]:
                    opt.backward(self.loss(batch), batch.weight)
            self.model.zero_grad()
        may_edit = self.replicas is None and len(players) == 1 and habits.random() < 0.5
        # The players' micro-batches interleave.
        turns = [(player, batch) for player in players for batch in queues[player]]
        self.scenario.random("turns", step).shuffle(turns)
        for i, (player, batch) in enumerate(turns):
            self.optimizers[player].backward(self.loss(batch), batch.weight, batch.count)
            if may_edit and batch.count and batch.weight:
                self.edit_grads()
            if save and i == len(turns) // 2:
                save()
        if save and not turns:
            save()
        if all(final and final.weight == finals[0].weight for final in finals):
            losses = zip(self.optimizers, map(self.loss, finals), strict=True)
            gs.minimize(dict(losses), finals[0].weight)
            return
        for opt, final in zip(self.optimizers, finals, strict=True):
            if final:
                opt.minimize(self.loss(final), final.weight)
            elif way == "apply":
                opt.apply(opt.gradients())
            else:
                opt.step()

    def edit_grads(self):
        """In two ways that undo each other exactly."""
        for p in self.model.parameters():
            if p.grad is not None:
                p.grad.data.neg_()
                p.grad.mul_(-1)

    def step_from_grad(self, step):
        for player, opt in enumerate(self.optimizers):
            [batch] = self.batches(step, player)
            self.model.zero_grad()
            self.loss(batch).backward()
            opt.step()

    def private_step(self, step):
        size = self.scenario.random("batch size").choice([None, 2])
        lot = next(self.privacy.lots(range(EXAMPLES), STEPS, batch_size=size, collate_fn=list))
        drawn = [index for indices in lot for index in indices]

        def losses_of(player, indices):
            rows = [self.scenario.example(step, player, index) for index in indices]
            return self.model(default_collate(rows))

        players = {opt: partial(losses_of, i) for i, opt in enumerate(self.optimizers)}
        if self.scenario.random("form", step).random() < 0.5:
            gs.minimize(players, lot=lot)
            return drawn
        for indices in lot:
            for opt, function in players.items():
                opt.backward(function(indices))
        for opt in players:
            opt.step()
        return drawn

    def weights(self):
        return copy.deepcopy(dict(self.model.state_dict()))

    def holdings(self, opt):
        """An optimizer's state by name, and the weights inside `averaged()`."""
        saved, swapped = opt.state_dict(), {}
        names = [name for group in saved["param_groups"] for name in group["param_names"]]
        if opt.average is not None:
            with opt.averaged():
                swapped = self.weights()
        return {
            "state": {names[i]: entry for i, entry in saved["state"].items()},
            "averaged": swapped,
        }


def describe(report):
    fields = "applied", "updates", "spike", "skips", "loss_scale"
    seen = {field: getattr(report, field) for field in fields}
    if report.applied:
        norms = {name: tensor.norm for name, tensor in report.tensors.items()}
        seen |= {"grad_norm": report.grad_norm, "norms": norms}
    return seen
