"""`storyray doctor` and `storyray workspace`."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import storyray
from storyray.runs.output_folder import filling, require_empty_folder
from storyray.storage import locate

_BESIDE_THE_PACKAGE = ("cluster", "constraints.txt", ".rayignore")


def doctor(storage: str | Path | None = None, *, address: str | None = None) -> dict[str, Any]:
    """Checks every node of a cluster, or this machine. `storage` is where runs are to be kept."""
    from storyray.distributed.cluster.doctor import check_cluster
    from storyray.distributed.session import connect, private_folder

    with connect(address):
        if storage is None and private_folder() is not None:
            storage = "."
        findings = check_cluster(None if storage is None else locate(storage))
    return {"ok": all(finding.ok for finding in findings), "checks": list(map(asdict, findings))}


def workspace(folder: str | Path) -> Path:
    """Makes a folder in which to run `ray up` and `ray job submit`, without a git clone."""
    target, package = require_empty_folder(folder), Path(storyray.__file__).parent
    shipped = package / "_workspace" if (package / "_workspace").is_dir() else package.parent
    with filling(target) as partial:
        ignore = shutil.ignore_patterns("__pycache__", "_workspace")
        shutil.copytree(package, partial / "storyray", ignore=ignore)
        for name in _BESIDE_THE_PACKAGE:
            copy = shutil.copytree if (shipped / name).is_dir() else shutil.copy
            copy(shipped / name, partial / name)
    return target
