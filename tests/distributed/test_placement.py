import itertools

import pytest

from storyray.distributed.cluster.placement import Capacity, Node, make_plan
from storyray.errors import StoryrayError
from storyray.systems.recipes import load_settings


def plan(nodes, *overrides, take_turns=True, **capacity):
    resources = load_settings("paper", [f"resources.{each}" for each in overrides]).resources
    return make_plan(resources, Capacity([Node(*node) for node in nodes], **capacity), take_turns)


def shares(made):
    return made.trainers, made.samplers, made.scorers


@pytest.mark.parametrize(("cores", "count"), list(itertools.product([1, 2, 7, 64], [1, 2, 5])))
def test_any_number_of_each_role_fits_any_machine(cores, count):
    counts = (f"{role}.count={count}" for role in ("trainers", "samplers", "scorers"))
    made = shares(plan([(cores, 0)], *counts, private=True))

    assert sum(share.count * share.cpus for share in made) <= cores
    assert all(share.cpus <= 1 or float(share.cpus).is_integer() for share in made)


def test_roles_that_take_turns_each_use_the_whole_machine_and_others_divide_it():
    turns, overlapped = (plan([(16, 0)], take_turns=each, private=True) for each in (True, False))

    assert [share.threads for share in shares(turns)] == [16, 16, 16]
    assert [share.threads for share in shares(overlapped)] == [4, 8, 2]
    assert overlapped.mle_threads == 16


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (0, [], [0, 0, 0]),
        (1, [], [0.52, 0.24, 0.24]),
        (2, [], [1, 0.5, 0.5]),
        (8, [], [1, 1, 1]),
        (2, ["trainers.count=2", "samplers.count=4", "scorers.count=2"], [0.52, 0.16, 0.16]),
        (2, ["scorers.gpus=0"], [1, 1, 0]),
        (1, ["trainers.gpus=0.25"], [0.25, 0.37, 0.37]),
        (1, ["samplers.gpus=0.4"], [0.52, 0.4, 0.08]),
        (2, ["samplers.gpus=1"], [0.52, 1, 0.48]),
        (3, ["samplers.count=2", "samplers.gpus=0.5", "scorers.gpus=1"], [1, 0.5, 1]),
    ],
)
def test_gpus_are_used_when_present(gpus, overrides, expected):
    assert [share.gpus for share in shares(plan([(8, gpus)], *overrides))] == expected


def test_shares_shrink_to_fit_small_nodes():
    assert max(share.cpus for share in shares(plan([(2, 0)] * 20))) == 2


@pytest.mark.parametrize(
    ("nodes", "overrides", "message"),
    [
        ([(2, 0)], ["samplers.gpus=0.5"], "can have 0 in all.*resources.samplers.gpus"),
        ([(4, 0), (4, 0)], ["scorers.cpus=6"], "4 on its largest node.*resources.scorers.cpus"),
        ([(2, 0)], ["trainers.cpus=2", "samplers.cpus=1"], "resources.samplers.cpus"),
        ([(8, 1)], ["trainers.count=2"], "resources.trainers.gpus or resources.trainers.count"),
        ([(8, 1)], ["trainers.gpus=1"], "trainers 1 x 1, .*resources.samplers.gpus"),
        ([(8, 2)], ["trainers.count=2", "trainers.gpus=0.5"], "NCCL"),
    ],
)
def test_what_can_never_fit_is_refused_with_the_setting_to_change(nodes, overrides, message):
    with pytest.raises(StoryrayError, match=message):
        plan(nodes, *overrides)


def test_nothing_is_ruled_out_while_an_autoscaler_may_add_nodes():
    assert plan([(2, 0)], "samplers.gpus=1", may_grow=True).samplers.gpus == 1
