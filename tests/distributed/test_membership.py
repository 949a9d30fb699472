"""Who may join a run that has room for two workers. No Ray is involved."""

import pytest

from gradstep.distributed.parameter_server.membership import Membership

CAME = 100


def verdict(fates, job="job", waited=6):
    members = Membership(2, patience=10)
    for worker, fate in enumerate(fates):
        members.add(worker, "job", 0)
        if fate == "left":
            members.leave(worker, CAME - 1)
        else:
            members.beat(worker, {"lives": CAME + 1, "died": CAME - 1, "replaced": 5}[fate])
    return members.admits("new", job, CAME, CAME + waited)


@pytest.mark.parametrize(
    ("fates", "is_admitted"),
    [
        (["left"], True),  # it is a backup that came late
        (["lives", "died"], True),
        (["lives", "left"], True),
        (["died", "died"], True),
        (["left", "left"], False),
        (["lives", "lives"], False),
        (["replaced", "left", "left"], False),
    ],
)
def test_a_further_worker_needs_a_free_place_in_a_run_that_has_not_ended(fates, is_admitted):
    assert verdict(fates) is is_admitted


def test_another_job_joins_only_while_a_worker_is_there():
    assert verdict(["lives", "died"], "another") is True
    assert verdict(["died", "died"], "another") is False


def test_a_short_silence_decides_nothing_but_a_gradient_does():
    assert verdict(["lives", "died"], waited=2) is None
    members = Membership(1, patience=10)
    members.add("old", "job", CAME)
    members.last_gradient = CAME + 1
    assert members.admits("new", "job", CAME, CAME + 1) is True
