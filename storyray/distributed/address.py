"""Decides which Ray a command will use, without importing Ray, which takes seconds."""

import os
import sys


def cluster_address(address: str | None) -> str | None:
    """Returns the cluster to join: `address`, or a Ray job's. None means a private Ray."""
    address = address or os.environ.get("RAY_ADDRESS")  # which Ray sets inside a job
    return None if address in ("", "local") else address


def starts_private_ray(address: str | None) -> bool:
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not connected and cluster_address(address) is None
