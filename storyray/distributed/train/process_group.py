"""How trainers find each other, on one machine and on several."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.train.torch import TorchConfig
from ray.train.torch.config import _setup_torch_process_group, _TorchBackend


@dataclass
class FileRendezvous(TorchConfig):
    """For one machine, with nothing opened to the network. Torch's TCP store listens on every
    interface whatever address it is given, and asks DNS for its peers' names."""

    folder: Path = Path()

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        if size == 1:
            return  # a lone trainer has nobody to meet
        # A new file each time, since a group that died leaves its keys behind.
        meeting = (backend_config.folder / f"group-{uuid.uuid4().hex}").as_uri()
        joining = [
            worker_group.execute_single_async(
                rank, _setup_torch_process_group, backend_config.backend, rank, size, meeting
            )
            for rank in range(size)
        ]
        ray.get(joining)


class NodeInterface(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _InterfaceBackend


class _InterfaceBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(use_rays_interface)
        super().on_start(worker_group, backend_config)


def use_rays_interface() -> None:
    """Gloo would take the address of the host's name, which on Debian and Ubuntu is loopback."""
    address = ray.util.get_node_ip_address()
    for name, bound in psutil.net_if_addrs().items():
        if any(each.address == address for each in bound):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
