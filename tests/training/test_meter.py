import torch
from torch.overrides import TorchFunctionMode

from storyray.training.data_parallel import DistContext
from storyray.training.meter import Mean, Meter


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "__float__", "__bool__", "cpu")
        return function(*args, **(kwargs or {}))


def test_metrics_stay_on_the_device_until_they_are_read_together(device):
    meter = Meter(DistContext(device))
    with HostReads() as reads:
        for loss, tokens in ((2.0, 1), (4.0, 3)):
            total = torch.tensor(loss, device=device, requires_grad=True)
            meter.update({"loss": Mean(total, torch.tensor(tokens, device=device)), "lag": Mean(1)})
            meter.add_seconds("step", 3)
        assert reads.count == 0
        assert meter.read(steps=2) == {"loss": 1.5, "lag": 1, "seconds/step": 3}
        assert reads.count == 1
