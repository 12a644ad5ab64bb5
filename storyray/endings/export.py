"""Exports one stage of a run of the ending generator."""

from pathlib import Path

from storyray.endings.model_store import ModelStore, Stage
from storyray.endings.run import EndingRun
from storyray.runs.export import copy_file, write_description
from storyray.runs.files import write_tensors


def export_endings(run: EndingRun, stage: Stage, folder: Path) -> None:
    networks, made, settings = run.models, ModelStore(folder), run.settings
    if networks.discriminator_file(stage).exists():
        copy_file(networks.discriminator_file(stage), made.discriminator_file(stage))
    if settings.generator.pretrained is None:
        copy_file(networks.generator_file(stage), made.generator_file(stage))
        copy_file(run.path / "tokenizer.json", folder / "tokenizer.json")
    else:
        from storyray.models.huggingface.export import save_for_transformers

        generator, length = networks.load_policy(stage).generator, settings.data.ending_length
        notes = save_for_transformers(generator, run.tokenizer, length, folder)
        write_tensors(made.generator_file(stage), {}, notes)
    write_description(run, folder)
