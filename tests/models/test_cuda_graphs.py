import gc
from unittest.mock import MagicMock

import torch

from storyray.models.cuda_graphs import GraphCache


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    for name in ("CUDAGraph", "graph", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    collecting = []

    def function(tensor):
        collecting.append(gc.isenabled())
        return [tensor]

    GraphCache().run(function, None, torch.ones(1))

    assert collecting == [True, False]  # the warm-up, and then the capture
    assert gc.isenabled()
