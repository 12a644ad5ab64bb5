"""Imports point one way, as docs/architecture.md says."""

import ast
import sys
from pathlib import Path

import pytest

import storyray

PACKAGE = Path(storyray.__file__).parent
LAYERS = (
    "cli",
    "api",
    "bench",
    "tuning",
    "distributed",
    "training",
    "evaluation",
    "runs",
    "rewards",
    "pretrained",
    "data",
    "models",
    "config",
    "storage",
    "cores",
    "errors",
)


def imports(layer):
    files = list((PACKAGE / layer).rglob("*.py")) or [PACKAGE / f"{layer}.py"]
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this check"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_part_of_the_package_has_a_layer():
    parts = {
        path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", ".", "py.typed"))
    }
    assert parts == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_and_only_two_layers_import_ray(layer):
    found = list(imports(layer))
    ours = {path[1] for path in found if path[0] == "storyray" and len(path) > 1}

    assert ours <= set(LAYERS[LAYERS.index(layer) :])
    assert any(path[0] == "ray" for path in found) == (layer in ("tuning", "distributed"))


def test_the_judge_the_cloze_test_and_gold_clusters_can_have_no_say_in_training():
    found = (path for path in imports("training") if path[:2] == ["storyray", "evaluation"])
    assert {path[-2] for path in found} == {"resemblance", "similarity", "text"}


def test_models_need_nothing_but_torch():
    roots = {".".join(path[:2]) if path[0] == "storyray" else path[0] for path in imports("models")}
    assert roots - sys.stdlib_module_names == {"torch", "storyray.models"}


def test_only_the_pretrained_layer_needs_its_extra():
    extra = {"peft", "transformers"}
    assert [layer for layer in LAYERS if extra & {path[0] for path in imports(layer)}] == [
        "pretrained"
    ]


@pytest.mark.parametrize("layer", ["evaluation", "runs"])
def test_what_opens_a_strangers_run_cannot_reach_its_reward_functions(layer):
    assert {path[2] for path in imports(layer) if path[:2] == ["storyray", "rewards"]} <= {"text"}
