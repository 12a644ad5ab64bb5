"""Which Ray a command will use. This module imports no Ray, which takes seconds."""

import os
import sys


def cluster_address(address: str | None) -> str | None:
    """Of the cluster to join: `address`, or a Ray job's. None means a private Ray."""
    address = address or os.environ.get("RAY_ADDRESS")  # which Ray sets inside a job
    return None if address in ("", "local") else address


def starts_private_ray(address: str | None) -> bool:
    """Whether storyray will start a Ray of its own on this machine."""
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not connected and cluster_address(address) is None
