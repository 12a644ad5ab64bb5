"""An export is a run cut down to what writing needs, so every command that writes can open one."""

from pathlib import Path, PurePath
from typing import Any

from storyray.config.loading import to_yaml
from storyray.config.section import Section, without_folders
from storyray.config.settings import Settings
from storyray.runs.endings import EndingRun
from storyray.runs.files import write_atomically, write_json, write_tensors
from storyray.runs.folder import Run
from storyray.runs.narrative import NarrativeRun
from storyray.runs.networks import Networks, Stage
from storyray.storage import Place

_MODELS = ("pretrained", "encoder", "classifier")


def public_settings(run: Run[Any, Any]) -> Settings:
    settings: Settings = _public(run.settings)
    return settings


def _public(value: Any, name: str = "") -> Any:
    """Not validated again, which would turn a name back into any folder that is called so."""
    if isinstance(value, Section):
        return value.model_copy(update=_public(dict(value)))
    if isinstance(value, dict):
        return {key: _public(part, key) for key, part in value.items()}
    return without_folders(value) if value and name in _MODELS else value


def public_record(run: Run[Any, Any]) -> dict[str, Any]:
    record: dict[str, Any] = run.record | {"export": True}
    record.pop("from_path", None)
    record["data"]["source"] = PurePath(record["data"]["source"]).name
    return record


def export_endings(run: EndingRun, stage: Stage, folder: Path) -> None:
    networks, made, settings = run.networks, Networks(folder), run.settings
    if networks.discriminator_file(stage).exists():
        _copy(networks.discriminator_file(stage), made.discriminator_file(stage))
    if settings.generator.pretrained is None:
        _copy(networks.generator_file(stage), made.generator_file(stage))
        _copy(run.path / "tokenizer.json", folder / "tokenizer.json")
    else:
        from storyray.pretrained.sharing import save_for_transformers

        generator, length = networks.load_policy(stage).generator, settings.data.ending_length
        notes = save_for_transformers(generator, run.tokenizer, length, folder)
        write_tensors(made.generator_file(stage), {}, notes)
    _describe(run, folder)


def export_narrator(run: NarrativeRun, folder: Path) -> None:
    run.load_actor()  # which refuses a run that has not finished
    made = NarrativeRun(folder)
    for phase in run.settings.PHASES:
        _copy(run.model_file(phase), made.model_file(phase))
    _copy(run.stories_file, made.stories_file)
    _describe(run, folder)


def _describe(run: Run[Any, Any], folder: Path) -> None:
    write_atomically(folder / "settings.yaml", to_yaml(public_settings(run)))
    write_json(folder / "results.json", run.results)
    write_json(folder / "run.json", public_record(run))


def _copy(source: Place, target: Place) -> None:
    write_atomically(target, source.read_bytes())
