"""The cluster files, read and never run."""

import json
import re
import shutil
import tomllib
import zipfile
from importlib import resources

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from storyray import StoryrayError, workspace
from storyray.distributed.cluster.capacity import _node
from storyray.distributed.cluster.placement import Capacity, make_plan, trial_slots
from storyray.systems.recipes import load_settings
from tests.cluster.hosts import ROOT

CLUSTER = ROOT / "cluster"


def read(name):
    return yaml.safe_load((CLUSTER / f"{name}.yaml").read_text())


@pytest.mark.parametrize("name", ["aws", "gcp", "ssh"])
def test_a_file_meets_rays_schema_and_keeps_none_of_its_open_defaults(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = prepare_config(read(name))
    validate_config(config)

    commands = json.dumps({key: value for key, value in config.items() if "commands" in key})
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in commands
    assert not re.search(r"0\.0\.0\.0|pip install", commands)
    assert all((ROOT / path).is_file() for path in config["file_mounts"].values())


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_in_a_cloud_trainers_are_on_demand_actors_on_spot_and_the_head_has_no_gpu(name):
    kinds = read(name)["available_node_types"]
    nodes = [
        _node(kind["resources"]) for kind in kinds.values() for _ in range(kind["max_workers"] or 1)
    ]

    plan = make_plan(load_settings("gpu").resources, Capacity(nodes), take_turns=False)

    for share, spot in ((plan.trainers, False), (plan.samplers, True), (plan.scorers, True)):
        (kind,) = (kind for kind in kinds.values() if share.pool in kind["resources"])
        assert ("spot" in json.dumps(kind["node_config"]).lower()) == spot
        assert share.gpus == 1 <= share.cpus <= kind["resources"]["CPU"]
    assert "GPU" not in kinds["head"]["resources"]
    assert (trial_slots(1, 1, Capacity(nodes)), trial_slots(1, 0, Capacity(nodes))) == (6, 36)


def test_gcps_nodes_use_only_fields_and_values_of_the_compute_api():
    """Ray's schema does not look inside `node_config`. Google's client ships the API's own."""
    document = resources.files("googleapiclient") / "discovery_cache/documents/compute.v1.json"
    schemas = json.loads(document.read_text("utf-8"))["schemas"]

    def check(value, schema):
        schema = schemas[schema["$ref"]] if "$ref" in schema else schema
        assert isinstance(value, dict) == (schema["type"] == "object")
        assert isinstance(value, list) == (schema["type"] == "array")
        if isinstance(value, dict):
            for key, part in value.items():
                check(part, schema["properties"][key])
        elif isinstance(value, list):
            for part in value:
                check(part, schema["items"])
        else:
            assert value in schema.get("enum", [value])

    for kind in read("gcp")["available_node_types"].values():
        check(kind["node_config"], schemas["Instance"])


def test_nodes_install_what_storyray_needs_at_one_version_of_python_and_ray():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (
        each
        for name in ("aws", "gcp", "pretrained")
        for each in project["optional-dependencies"][name]
    )
    listed = [
        line for line in (CLUSTER / "requirements.txt").read_text().splitlines() if line[0] != "#"
    ]
    pins = dict(
        re.findall(r"^([\w-]+)==(.*)", (ROOT / "constraints.txt").read_text().lower(), re.MULTILINE)
    )
    job, _ = yaml.safe_load_all((CLUSTER / "rayjob.yaml").read_text())

    assert listed == [*project["dependencies"], *extras]
    assert {re.match(r"[\w-]+", line.lower())[0] for line in listed} <= pins.keys()
    assert job["spec"]["rayClusterSpec"]["rayVersion"] == pins["ray"]
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    python = re.search(r"PYTHON=(\S+)", (CLUSTER / "install.sh").read_text())[1]
    assert f"FROM python:{python}-" in (CLUSTER / "Dockerfile").read_text()


def test_a_job_uploads_the_code_and_the_data_but_no_secret_run_or_environment(tmp_path, tiny):
    from ray._private.runtime_env.packaging import _zip_files

    work = workspace(tmp_path / "work")
    shutil.copytree(tiny.path, work / "any name")
    for name in (".env", "deep/.env.local", ".venv/x.py", "conda/lib/site-packages/x.py", "my.csv"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("x")

    _zip_files(str(work), [], str(tmp_path / "up.zip"), include_gitignore=True)

    names = {name for name in zipfile.ZipFile(tmp_path / "up.zip").namelist() if name[-1] != "/"}
    code = {name for name in names if name.startswith(("storyray/", "cluster/"))}
    assert names - code == {"my.csv", "constraints.txt", ".rayignore"}
    assert {"storyray/runs/run.py", "storyray/tuning/sweeps/smoke.yaml"} <= code
    with pytest.raises(StoryrayError, match="not empty"):
        workspace(work)
