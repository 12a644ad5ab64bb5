"""The checks that `storyray doctor` runs on a node. Each returns what it saw, or raises."""

import hashlib
import platform
import shutil
import socket
import uuid
from datetime import timedelta
from importlib import metadata
from pathlib import Path

import ray
import torch
import torch.distributed as dist

import storyray
from storyray.data.tokens import END, PAD, START
from storyray.distributed.train.process_group import use_rays_interface
from storyray.errors import StoryrayError
from storyray.models import naive
from storyray.models.discriminators.lstm import DiscriminatorShape, LstmDiscriminator
from storyray.models.hardware import Hardware
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Policy, Sampling
from storyray.models.randomness import example_keys, seeded
from storyray.models.seq2seq import Seq2Seq, Seq2SeqShape
from storyray.runs.files import write_atomically
from storyray.storage import StoragePath

_LIBRARIES = ("ray", "torch", "numpy", "pyarrow", "safetensors", "tokenizers", "gymnasium")
_RENDEZVOUS_SECONDS = 60


def versions() -> dict[str, str]:
    """Returns the versions that all nodes must share, with a hash of storyray's own code.

    A CPU build of a library counts as the same version.
    """
    package, digest = Path(storyray.__file__).parent, hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(file.read_bytes())
    return {
        "storyray": f"{storyray.__version__} ({digest.hexdigest()[:8]})",
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: metadata.version(name).partition("+")[0] for name in _LIBRARIES},
    }


class NodeChecker:
    """The actor that checks one node. `gpus` is how many GPUs Ray counts there."""

    def __init__(self, gpus: float) -> None:
        self._gpus = gpus
        self._device = "cuda" if gpus and torch.cuda.is_available() else "cpu"

    def versions(self, expected: dict[str, str]) -> str:
        own = versions()
        if different := [f"{n} {own[n]}, not {v}" for n, v in expected.items() if own[n] != v]:
            raise StoryrayError(
                f"It has {'; '.join(different)}. Run `ray up` again, and submit with --working-dir."
            )
        return ", ".join(f"{name} {own[name]}" for name in ("storyray", "python", "ray", "torch"))

    def cuda(self) -> str:
        if self._device == "cuda":
            product = torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
            assert float(product.sum()) == 512
            return f"{self._gpus:g} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
        if not self._gpus:
            reason = "torch is a CPU build" if torch.version.cuda is None else "Ray was given none"
            return f"no GPU is used: {reason}" if shutil.which("nvidia-smi") else "no GPU"
        if torch.version.cuda is None:
            raise StoryrayError(
                f"Ray counts {self._gpus:g} GPUs, but torch is a CPU build. Install one for CUDA."
            )
        raise StoryrayError(
            f"Ray counts {self._gpus:g} GPUs, but torch cannot use them. See that `nvidia-smi` "
            f"works and shows CUDA {torch.version.cuda} or later; if not, update the driver."
        )

    def rollout(self) -> str:
        """Compares the fast rollout on this node's device with the reference one on its CPU."""
        with seeded("doctor"):
            banned = torch.zeros(24, END + 1)
            banned[:, [PAD, START]] = 1
            policy = Policy(Seq2Seq(Seq2SeqShape(24, 16, 16, True, True, True, 0.0)), banned)
            network = LstmDiscriminator(DiscriminatorShape(24, 16, 16, True, 0.0))
        contexts = torch.tensor([[START, 7, 9, END, 11, END], [START, 20, 5, 6, END, PAD]])
        rng_keys, hardware = example_keys(2, "doctor"), Hardware.detect(self._device, "float32")
        endings, expected = naive.rewards(policy, network, contexts, rng_keys, 2, 5)
        rollouts = Sampler(policy, hardware).sample(contexts, rng_keys, 2, 5, Sampling())
        rewards = Scorer(network, hardware).rewards(contexts, rollouts.tokens)
        gap = float((rewards.cpu() - expected).abs().max())
        if not (torch.equal(rollouts.endings.long().cpu(), endings) and gap < 1e-3):
            raise StoryrayError(
                f"Its rollout differs from the reference, by {gap:.2g} in a reward. Reinstall the "
                "pinned torch, and do not train on this node until this passes."
            )
        return f"equal to the reference on {self._device}, within {gap:.0e}"

    def storage(self, folder: StoragePath, marker: str) -> str:
        """Reads the driver's marker, and writes, reads and deletes a file of its own."""
        if not (folder / marker).exists():
            raise StoryrayError(f"It cannot see {folder}. Use a bucket, or mount it on every node.")
        own = folder / f".storyray-{uuid.uuid4().hex}"
        write_atomically(own, "written")
        try:
            assert own.read_bytes() == b"written"
        finally:
            own.unlink()
        return f"can read and write {folder}"

    def rendezvous_url(self) -> str:
        with socket.create_server((address := ray.util.get_node_ip_address(), 0)) as free:
            return f"tcp://{address}:{free.getsockname()[1]}"

    def all_reduce(self, backend: str, url: str, rank: int, size: int) -> str:
        use_rays_interface()
        timeout = timedelta(seconds=_RENDEZVOUS_SECONDS)
        try:
            dist.init_process_group(backend, url, timeout, world_size=size, rank=rank)
            total = torch.tensor([rank + 1.0], device="cuda" if backend == "nccl" else "cpu")
            dist.all_reduce(total)
            assert float(total) == size * (size + 1) / 2
        except (RuntimeError, ValueError) as error:
            raise StoryrayError(
                f"{str(error).splitlines()[0].rstrip('.')}. Let the nodes reach each other on "
                f"every port, or name their interface in {backend.upper()}_SOCKET_IFNAME."
            ) from None
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        return f"{backend} among {size} processes"
