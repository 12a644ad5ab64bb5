"""`make test-gpu`: checks storyray on one GPU in at most 8 minutes, with no network."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path

from tests.gpu.runner import ROOT, Part, report, run_side_by_side

# Each stage's parts run side by side. Its deadline counts seconds from the start of the command, so
# a stage has the time that earlier ones left over. The benchmarks have the GPU to themselves.
STAGES = (
    (120, ["inputs"]),
    (270, ["cuda-tests", "train-lstm", "train-transformer", "resume"]),
    (330, ["bench-lstm"]),
    (465, ["bench-transformer"]),
)
REHEARSAL_SLOWDOWN = 3
FIND_GPU = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"


def main():
    started = time.monotonic()
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts are stopped too
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if options.rehearse else first_gpu
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if missing := missing_packages():
        print(f"{sys.executable} lacks {', '.join(missing)}. A part that needs one will fail.")
    print("This is a rehearsal on the CPU, at small sizes." if options.rehearse else find_gpu())

    work, results = Path(tempfile.mkdtemp(prefix="storyray-gpu-")), []
    mode, slowdown = ("rehearsal", REHEARSAL_SLOWDOWN) if options.rehearse else ("gpu", 1)
    for deadline, names in STAGES:
        parts = [
            Part(name, [sys.executable, "-m", "tests.gpu.parts", name, mode, str(work)])
            for name in names
            if name in ("inputs", *(options.only or names))
        ]
        results += run_side_by_side(parts, options.logs, started + deadline * slowdown)

    summary = report(results)
    (options.logs / "summary.txt").write_text(summary, encoding="utf-8")
    print(f"{summary}\nIt took {time.monotonic() - started:.0f} s. The logs are in {options.logs}.")
    if any(result.outcome != "passed" for result in results):
        sys.exit(f"Not every part passed. The runs, with Ray's logs, are kept in {work}.")
    shutil.rmtree(work)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "test-gpu", metavar="DIR")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU, at small sizes")
    parts = [name for _, names in STAGES for name in names]
    parser.add_argument("--only", nargs="+", choices=parts, help="run only these parts")
    return parser.parse_args()


def missing_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["pretrained"], "pytest"]
    names = (re.match(r"[\w.-]+", requirement)[0] for requirement in wanted)
    return [name for name in names if not any(metadata.distributions(name=name))]


def find_gpu():
    """Names the GPU, or exits. A child process asks, because a broken driver can hang."""
    command = [sys.executable, "-c", FIND_GPU]
    found = subprocess.run(command, capture_output=True, text=True, timeout=STAGES[0][0])
    if found.returncode:
        cause = found.stderr.strip().rpartition("\n")[2]
        sys.exit(
            f"There is no GPU that {sys.executable} can use ({cause}).\n"
            "Run this on a host with an NVIDIA GPU, with PYTHON set to a Python that has torch for "
            "CUDA. `python -m tests.gpu --rehearse` rehearses it on the CPU."
        )
    return f"Testing on {found.stdout.strip()}."


if __name__ == "__main__":
    main()
