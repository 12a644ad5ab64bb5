"""Imports point one way, as docs/architecture.md says. Imports inside functions count too."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

import storyray

PACKAGE = Path(storyray.__file__).parent
LAYERS = [
    {"cli"},
    {"api"},
    {"bench"},
    {"tuning"},
    {"distributed"},
    {"systems"},
    {"endings", "narrative"},
    {"training", "evaluation"},
    {"rewards"},
    {"runs"},
    {"models"},
    {"data"},
    {"config"},
    {"storage", "cores"},
    {"errors"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if "_workspace" not in file.parts
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this check"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


# The package's own `__init__` imports the commands only for type checkers.
IMPORTS = {name: set(imports_of(file)) for name, file in FILES.items() if name != "storyray"}


def inside(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def importers(*packages):
    """The modules that import any of `packages`, without `storyray.` before their names."""
    found = (name for name, used in IMPORTS.items() if any(inside(u, *packages) for u in used))
    return {name.removeprefix("storyray.") for name in found}


def reachable(*packages):
    """Every module of ours that those in `packages` import, directly or not."""
    found, waiting = set(), [name for name in IMPORTS if inside(name, *packages)]
    while waiting:
        new = IMPORTS[waiting.pop()] & IMPORTS.keys() - found
        found |= new
        waiting += new
    return found


def test_every_part_of_the_package_has_a_layer():
    assert {name.split(".")[1] for name in IMPORTS} - {"__main__"} == DEPTH.keys()


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_imports_point_down_and_neither_paper_imports_the_other(part):
    users = {name.split(".")[0] for name in importers(f"storyray.{part}")} - {part, "__main__"}
    assert {user for user in users if DEPTH[user] >= DEPTH[part]} == set()


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # its CycleError names the files


def test_only_two_layers_import_ray():
    assert {name.split(".")[0] for name in importers("ray")} == {"distributed", "tuning"}


def test_the_judge_the_cloze_test_and_gold_clusters_can_have_no_say_in_training():
    used = reachable("storyray.endings.training", "storyray.narrative.training")
    assert {name for name in used if name.endswith((".judge", ".cloze", ".gold"))} == set()


def test_our_own_networks_need_nothing_but_torch():
    wrappers = ("huggingface", "discriminators.encoder", "discriminators.text")
    files = (name for name in IMPORTS if FILES[name].name != "__init__.py")
    own = [name for name in files if name.startswith("storyray.models.")]
    own = [name for name in own if not inside(name.removeprefix("storyray.models."), *wrappers)]
    roots = {used.split(".")[0] for name in {*own, *reachable(*own)} for used in IMPORTS[name]}
    assert roots - sys.stdlib_module_names == {"torch", "storyray"}


def test_only_the_hugging_face_folder_needs_its_extra():
    assert all(inside(name, "models.huggingface") for name in importers("peft", "transformers"))


def test_a_command_that_scores_nothing_cannot_reach_a_runs_reward_functions():
    readers = (f"storyray.api.{name}" for name in ("narrate", "export", "study"))
    papers = (f"storyray.{name}.evaluation" for name in ("endings", "narrative"))
    assert "storyray.rewards.process" not in reachable(*readers, *papers, "storyray.api.evaluate")
