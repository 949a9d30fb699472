"""Drawn combinations on towers equal one model that has all of the batches."""

from itertools import zip_longest

import pytest
from library_run import Run
from scenario import Batch, draw
from support import assert_identical
from table import check_column
from verdict import check_with_resume

import gradstep as gs


class TowersRun(Run):
    def new_replicas(self):
        return gs.Towers(self.model, ["cpu"] * self.scenario.replicas)

    def batches(self, step, player):
        """Here a batch has a list of gradients and one of weights. `count` holds for all."""
        towers = range(self.scenario.replicas)
        queues = [self.scenario.batches(step, player, tower) for tower in towers]
        return [
            Batch([b.gradients for b in row], [b.weight for b in row], count)
            for count in (True, False)
            for row in zip_longest(
                *([b for b in queue if b.count == count] for queue in queues),
                fillvalue=Batch(None, 0),
            )
        ]

    def loss(self, batch):
        pairs = zip(self.replicas.models, batch.gradients, strict=True)
        return [gradients and model.loss(gradients) for model, gradients in pairs]

    def weights(self):
        """Every tower has the first one's."""
        weights = super().weights()
        for model in self.replicas.models:
            assert_identical(dict(model.state_dict()), weights)
        return weights


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_run(seed):
    scenario = draw(seed, "towers", replicas=2 + seed % 2, ways=["step", "minimize"])
    backend = "eager" if seed else "numba"
    check_with_resume(scenario, lambda resume: [TowersRun(scenario, backend).train(resume)])


def test_the_manuals_table():
    check_column("Towers", lambda model: gs.Towers(model, ["cpu", "cpu"]))
