"""Reads what `sitecustomize.py` notes down about each process of a part.

The processes report on themselves because, in a container, `nvidia-smi` cannot tell them apart.
"""

import json
from pathlib import Path
from typing import NamedTuple

FOLDER = "STORYRAY_TEST_PROBE"
"""The environment variable that names the folder of notes."""


class Note(NamedTuple):
    pid: int
    title: str  # Ray names a worker's process after its actor
    gpu_bytes: int  # the most that torch has reserved


def read(folder):
    return [Note(*json.loads(file.read_bytes())) for file in Path(folder).glob("*.json")]
