"""Ray still has the private names in compat.py, and no other module uses any."""

import ast
import contextlib
import inspect
import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "storyray"
COMPAT = PACKAGE / "distributed" / "compat.py"

# What compat.py uses on Ray's objects, which cannot be read off its imports.
MEMBERS = {
    "ray.actor.ActorHandle": ["_actor_id"],
    "ray.actor": ["__ray_ready__"],
    "ray.init": ["_temp_dir"],
    "ray._private.ray_constants": ["ENABLE_RAY_CLUSTER"],
    "ray._private.state.GlobalState": ["_connect_and_get_accessor", "get_cluster_config"],
    "ray._private.worker": ["print_to_stdstream", "core_worker"],
    "ray._raylet.CoreWorker": ["kill_actor"],
    "ray._raylet.GlobalStateAccessor": ["get_worker_table"],
    "ray._raylet.AuthenticationTokenLoader": ["reset_cache"],
    "ray.train.v2._internal.execution.callback.ControllerCallback": ["after_controller_start"],
    "ray.train.v2._internal.execution.controller.TrainController": ["abort"],
    "ray.rllib.env.env_runner_group.EnvRunnerGroup": ["_worker_manager"],
    "ray.rllib.algorithms.AlgorithmConfig": [
        "_env_to_module_connector",
        "_module_to_env_connector",
        "_learner_connector",
    ],
    "ray.rllib.core.rl_module.RLModule": ["_forward", "_forward_train"],
    "ray.tune.Trainable": ["_setup_logdir", "_storage", "_logdir"],
    "ray.dashboard.modules.job.job_supervisor": ["RAY_JOB_CONFIG_JSON_ENV_VAR"],
}
# RLlib's manual tells every RLModule to override these.
DOCUMENTED_HOOKS = {"_forward", "_forward_train"}


def nodes_of(file):
    return list(ast.walk(ast.parse(file.read_text("utf-8"))))


def is_private(name):
    return name.startswith("__ray") or (name.startswith("_") and not name.endswith("__"))


def ray_names(nodes):
    """The full name of all that is imported from Ray, and of the attributes that are read on it."""
    imported, names = {"ray": "ray"}, set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            names.add(f"{imported[node.value.id]}.{node.attr}")
    return {name for name in (*names, *imported.values()) if name.startswith("ray.")}


def private_members(nodes):
    """Private attributes of objects other than `self`, and private keyword arguments."""
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    names = {node.attr for node in attributes if getattr(node.value, "id", None) != "self"}
    names |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    return set(filter(is_private, names))


def exists(full_name):
    try:
        pkgutil.resolve_name(full_name)
    except (ImportError, AttributeError):
        return False
    return True


def in_source(full_name):
    """Instance attributes and keyword arguments show only in the source."""
    owner, _, name = full_name.rpartition(".")
    with contextlib.suppress(ImportError, AttributeError, TypeError, OSError):
        return re.search(rf"\b{name}\b", inspect.getsource(pkgutil.resolve_name(owner)))


def test_ray_still_has_every_private_name():
    nodes = nodes_of(COMPAT)
    listed = {f"{owner}.{name}" for owner, names in MEMBERS.items() for name in names}

    moved = [name for name in sorted(ray_names(nodes)) if not exists(name)]
    moved += [name for name in sorted(listed) if not (exists(name) or in_source(name))]

    assert moved == [], f"Ray has moved or dropped {', '.join(moved)}. Update {COMPAT.name}."
    checked = {name.rpartition(".")[2] for name in ray_names(nodes) | listed}
    assert private_members(nodes) - checked == set(), "add these to MEMBERS"


def inherited_private_names(module_name, nodes):
    """The private names that a module's classes share with their base classes in Ray."""
    module = import_module(module_name)
    for node in (node for node in nodes if isinstance(node, ast.ClassDef)):
        bases = getattr(module, node.name, object).__mro__
        bases = [base for base in bases if base.__module__.startswith("ray.")]
        inherited = {name for base in bases for name in vars(base)}
        for _, method in (m for base in bases for m in inspect.getmembers_static(base)):
            if inspect.isfunction(method):  # for the attributes that it sets or reads
                inherited.update(inspect.unwrap(method).__code__.co_names)
        for each in ast.walk(node):
            name = getattr(each, "attr", None) or getattr(each, "name", None)
            if name in inherited and is_private(name):
                yield name


def test_no_other_module_uses_a_private_name():
    """Only these two folders may import Ray, as test_architecture.py checks."""
    files = {*PACKAGE.glob("distributed/**/*.py"), *PACKAGE.glob("tuning/**/*.py")} - {COMPAT}
    used = {}
    for file in files:
        nodes = nodes_of(file)
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        names = {name for name in ray_names(nodes) if re.search(r"\._(?!_)|^ray\.core\.", name)}
        names |= private_members(nodes)
        names |= set(inherited_private_names(module.removesuffix(".__init__"), nodes))
        if names := names - DOCUMENTED_HOOKS:
            used[module] = names

    assert used == {}, f"Move these to {COMPAT.name}."


def test_importing_it_loads_neither_train_nor_rllib_nor_torch():
    code = "import sys, storyray.distributed.compat; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )

    assert {"ray.train", "ray.rllib", "ray.tune", "torch"} & set(loaded.stdout.split()) == set()
