"""How trainers find each other, on one machine and on several."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.train.torch import TorchConfig

from storyray.distributed import compat
from storyray.distributed.cluster.placement import RoleResources
from storyray.distributed.session import private_folder

_TorchBackend: Any = TorchConfig().backend_cls


def torch_config(trainers: RoleResources) -> TorchConfig:
    backend, folder = "nccl" if trainers.gpus else "gloo", private_folder()
    if folder is None and trainers.count > 1:
        return NodeInterface(backend)  # the trainers may be on different nodes
    return FileRendezvous(backend, folder=folder or Path())


def rendezvous_file(folder: Path) -> str:
    """Returns the URL of a new file, because a group that died leaves its keys in the old one."""
    return (folder / f"group-{uuid.uuid4().hex}").as_uri()


@dataclass
class FileRendezvous(TorchConfig):
    """Forms the process group through a file, so that nothing is opened to the network.

    Torch's TCP store listens on every interface, and asks DNS for its peers' names.
    """

    folder: Path = Path()

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if (size := len(worker_group)) > 1:
            run_on, backend = worker_group.execute_single_async, backend_config.backend
            join, url = compat.join_process_group, rendezvous_file(backend_config.folder)
            ray.get([run_on(rank, join, backend, rank, size, url) for rank in range(size)])


class NodeInterface(TorchConfig):
    """Forms the process group across nodes, on the network interface that Ray uses."""

    @property
    def backend_cls(self) -> type:
        return _InterfaceBackend


class _InterfaceBackend(_TorchBackend):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(use_rays_interface)
        super().on_start(worker_group, backend_config)


def use_rays_interface() -> None:
    """Points Gloo at Ray's interface. It would resolve the host's name, often to loopback."""
    address = ray.util.get_node_ip_address()
    for name, bound in psutil.net_if_addrs().items():
        if any(each.address == address for each in bound):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
