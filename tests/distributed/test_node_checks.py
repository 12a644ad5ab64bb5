import pytest
import torch

from storyray import StoryrayError
from storyray.distributed.cluster.node_checks import NodeChecker, versions
from storyray.models.inference import Scorer


def test_a_node_with_another_version_is_named():
    with pytest.raises(StoryrayError, match=r"It has torch .*, not 1\.0\. Run `ray up`"):
        NodeChecker(0).versions(versions() | {"torch": "1.0"})


def test_a_gpu_that_ray_counts_and_torch_cannot_use_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StoryrayError, match="Ray counts 2 GPUs, but"):
        NodeChecker(2).cuda()


def test_a_rollout_passes_and_wrong_arithmetic_does_not(device, monkeypatch):
    checker, rewards = NodeChecker(device.type == "cuda"), Scorer.rewards
    assert f"equal to the reference on {device.type}" in checker.rollout()

    monkeypatch.setattr(Scorer, "rewards", lambda *given: 1.01 * rewards(*given))
    with pytest.raises(StoryrayError, match="differs from the reference"):
        checker.rollout()
