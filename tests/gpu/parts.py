"""The parts of `make test-gpu`, each run as `python -m tests.gpu.parts PART MODE FOLDER`.

A part fails by raising an exception. The last line that it prints goes into the final table.
"""

import json
import math
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.command import STORYRAY
from tests.faults.harness import TITLES
from tests.gpu import probe
from tests.gpu.runner import ROOT, kill

ROLES = ("trainer", "sampler", "scorer")
RECIPES = {"lstm": "gpu", "transformer": "pretrained-gpu", "resume": "smoke"}
# The recipes' own widths and batches, for fewer steps. All four parts share 24 GB.
SETTINGS = {
    "lstm": "data.max_ending_tokens=16 mle.steps=100 discriminator.steps=20 adversarial.steps=20",
    "transformer": "data.max_ending_tokens=24 mle.steps=30 discriminator.steps=5 "
    "adversarial.steps=5",
    "resume": "mle.steps=20 discriminator.steps=5 adversarial.steps=60 adversarial.check_every=20 "
    "logging.checkpoint_seconds=0",
}
REHEARSAL_SIZES = (
    "mle.steps=20 mle.batch_size=16 discriminator.steps=2 discriminator.batch_size=4 "
    "adversarial.batch_size=8 data.held_out=8"
)
REHEARSAL_SETTINGS = {
    "lstm": f"{REHEARSAL_SIZES} adversarial.steps=3 tokenizer.size=512 generator.embedding=32 "
    "generator.hidden=32 discriminator.hidden=16",
    "transformer": f"{REHEARSAL_SIZES} adversarial.steps=3 mle.learning_rate=0.01",
    "resume": f"{REHEARSAL_SIZES} adversarial.steps=30",
}


@dataclass(frozen=True)
class Setup:
    """What the parts share: a folder for inputs and runs, and whether this is a rehearsal."""

    work: Path
    rehearsal: bool

    @property
    def device(self):
        return "cpu" if self.rehearsal else "cuda"

    @property
    def stories(self):
        return self.work / "stories.jsonl"

    def overrides(self, name):
        settings = ["data.held_out=64", "logging.every=1", "logging.validations=1"]
        # The runs go side by side, and each would otherwise take every core.
        settings += [f"resources.{role}s.threads=1" for role in ROLES]
        settings += ["resources.max_failures=0", *SETTINGS[name].split()]
        if name != "resume":  # the bundled reward would need a download
            settings.append(f"rewards.quality.model={self.work / 'reward'}")
        if name == "transformer":
            settings.append(f"generator.pretrained={self.work / 'generator'}")
            settings.append(f"discriminator.encoder={self.work / 'encoder'}")
        settings += REHEARSAL_SETTINGS[name].split() if self.rehearsal else []
        return list({setting.partition("=")[0]: setting for setting in settings}.values())

    def train_command(self, name):
        paths = ["--data", self.stories, "--out", self.work / name]
        return command("train", RECIPES[name], *paths, *self.overrides(name))


def make_inputs(setup):
    from tests.gpu import inputs

    small = setup.rehearsal
    words = inputs.make_words(1000 if small else 60_000)
    inputs.write_stories(setup.stories, words, 400 if small else 10_000)
    shapes = (inputs.TINY, inputs.TINY) if small else (inputs.SMOLLM2_135M, inputs.MINILM_L6)
    generator = inputs.save_generator(setup.work / "generator", words, shapes[0])
    encoder = inputs.save_encoder(setup.work / "encoder", words, shapes[1])
    inputs.save_reward(setup.work / "reward", setup.work / "generator")
    print(f"a generator of {generator:,} random weights, and an encoder of {encoder:,}")


def cuda_tests(setup):
    """Runs the tests marked `cuda`. A rehearsal runs a few of their CPU twins."""
    # Other files are not even imported, since they may need packages that a GPU host lacks.
    on_a_device = re.compile(r"def test_\w+\([^)]*\bdevice\b|@pytest\.mark\.cuda")
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [file for file in files if on_a_device.search(file.read_text("utf-8"))]
    chosen = ["-k", "cpu and bfloat16"] if setup.rehearsal else ["-m", "cuda"]
    options = ["-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest = [sys.executable, "-m", "pytest", f"--basetemp={setup.work / 'pytest'}"]
    sys.exit(subprocess.call([*pytest, *options, *chosen, *files], env=env))


def train(setup, name):
    """Trains all three phases through Ray, and checks the run and where its roles ran."""
    run_to_end(setup.train_command(name))
    rows = read_metrics(setup.work / name)
    check_metrics(rows)
    placement = check_roles(setup)
    run_to_end(command("generate", setup.work / name, "Mia had lost her cat."))
    mle, adversarial = (
        statistics.median(column(rows, phase, "seconds/step")) for phase in ("mle", "adversarial")
    )
    print(f"MLE {mle:.3f} s a step, adversarial {adversarial:.3f} s; {placement}")


def resume(setup):
    """Kills every process of a run in its adversarial phase, and gives the same command again."""
    run, arguments = setup.work / "resume", setup.train_command("resume")
    driver = psutil.Popen(arguments)
    while not (saved := list(run.glob("checkpoints/adversarial-*.safetensors"))):
        if driver.poll() is not None:
            sys.exit(driver.returncode or "The run ended without a checkpoint.")
        time.sleep(0.02)
    kill(killed := [driver, *driver.children(recursive=True)])
    driver.wait()
    assert not has_finished(run), "the run finished before it could be killed"
    step = max(int(file.stem.rpartition("-")[2]) for file in saved)
    kept = [
        row for row in read_metrics(run) if row["phase"] != "adversarial" or row["step"] <= step
    ]

    run_to_end(arguments)

    rows = read_metrics(run)
    last = read_results(run)["adversarial"]["steps"]
    assert rows[: len(kept)] == kept, "steps before the checkpoint were trained again"
    steps = [step for step in column(rows, "adversarial", "step") if step]
    assert steps == list(range(1, last + 1)), f"steps were lost or repeated: {steps}"
    check_metrics(rows)
    placement = check_roles(setup, ignored={process.pid for process in killed})
    print(f"killed after step {step} and resumed to step {last}; {placement}")


def bench(setup, name):
    """Runs the rollout benchmark, and checks that its two sides compute the same thing."""
    run = setup.work / name
    if not has_finished(run):
        from tests.local import train_locally

        print("Training through Ray did not finish, so this trains a run in one process.")
        run = setup.work / f"{name}-without-ray"
        where = {"recipe": RECIPES[name], "data": setup.stories, "device": setup.device}
        train_locally(run, *setup.overrides(name), **where)
    repeats = 1 if setup.rehearsal else {"lstm": 5, "transformer": 2}[name]
    options = ["--device", setup.device, "--repeats", repeats, "--json"]
    printed = run_to_end(command("bench", "rollouts", run, *options), stdout=subprocess.PIPE)
    metrics = json.loads(printed)
    print(json.dumps(metrics, indent=2))
    means = metrics["mean_reward" if name == "lstm" else "completed_words"]
    assert math.isclose(means["ours"], means["baseline"], rel_tol=0.1, abs_tol=0.02), means
    print(
        f"{metrics['speedup']:.1f} times the baseline's speed in {metrics['dtype']} "
        f"({metrics['seconds_ours']['median']:.3f} s), {metrics['speedup_float32']:.1f} in float32"
    )


def check_metrics(rows):
    for row in rows:
        odd = [key for key, value in row.items() if key != "phase" and not math.isfinite(value)]
        assert not odd, f"{', '.join(odd)} is not finite at {row['phase']} step {row['step']}"
    losses = column(rows, "mle", "loss")
    first, last = statistics.fmean(losses[:5]), statistics.fmean(losses[-5:])
    assert last < first, f"the MLE loss went from {first:.3f} to {last:.3f}"
    gap = column(rows, "adversarial", "log_prob_gap")[0]  # later ones include the sampler's lag
    assert gap < 0.1, f"the sampler's and the trainer's log-probabilities differ by {gap:.3f}"


def check_roles(setup, ignored=()):
    """Checks that each role had a process, which held GPU memory unless this is a rehearsal."""
    notes = [note for note in probe.read(os.environ[probe.FOLDER]) if note.pid not in ignored]
    peaks = []
    for role in ROLES:
        sizes = [note.gpu_bytes for note in notes if TITLES[role] in note.title]
        assert sizes, f"no process was a {role}: {[note.title for note in notes]}"
        assert setup.rehearsal or all(sizes), f"a {role} held no GPU memory"
        peaks.append(f"{role} {max(sizes) / 2**30:.2f}")
    return f"GPU GiB: {', '.join(peaks)}"


def command(*arguments):
    return [*STORYRAY, *map(str, arguments)]


def run_to_end(arguments, **options):
    """Runs a command. If it fails, so does the part, with the command's error as its last line."""
    print("$", shlex.join(arguments))
    done = subprocess.run(arguments, **options)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def read_metrics(run):
    lines = (run / "metrics.jsonl").read_text("utf-8").split("\n")
    return [json.loads(line) for line in lines[:-1]]  # a kill can leave the last one unfinished


def read_results(run):
    return json.loads((run / "results.json").read_bytes())


def has_finished(run):
    return (run / "results.json").exists() and "adversarial" in read_results(run)


def column(rows, phase, name):
    return [row[name] for row in rows if row["phase"] == phase and name in row]


PARTS = {
    "inputs": make_inputs,
    "cuda-tests": cuda_tests,
    "train-lstm": lambda setup: train(setup, "lstm"),
    "train-transformer": lambda setup: train(setup, "transformer"),
    "resume": resume,
    "bench-lstm": lambda setup: bench(setup, "lstm"),
    "bench-transformer": lambda setup: bench(setup, "transformer"),
}

if __name__ == "__main__":
    part, mode, work = sys.argv[1:]
    PARTS[part](Setup(Path(work), rehearsal=mode == "rehearsal"))
