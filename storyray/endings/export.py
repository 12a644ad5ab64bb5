"""Exports one stage of a run of the ending generator."""

import logging
from pathlib import Path

from storyray.endings.model_store import ModelStore, Stage
from storyray.endings.run import EndingRun
from storyray.runs.export import write_description
from storyray.runs.files import copy_file, write_tensors

log = logging.getLogger(__name__)


def export_endings(run: EndingRun, stage: Stage, folder: Path) -> None:
    source, target, settings = run.models, ModelStore(folder), run.settings
    if source.discriminator_file(stage).exists():
        copy_file(source.discriminator_file(stage), target.discriminator_file(stage))
    if settings.generator.pretrained is None:
        copy_file(source.generator_file(stage), target.generator_file(stage))
        copy_file(run.path / "tokenizer.json", folder / "tokenizer.json")
    else:
        from storyray.models.huggingface.export import save_for_transformers

        generator, length = source.load_policy(stage).generator, settings.data.ending_length
        notes = save_for_transformers(generator, run.tokenizer, length, folder)
        write_tensors(target.generator_file(stage), {}, notes)
    write_description(run, folder)
    if settings.generator.pretrained and not settings.decoding.searches_greedily:
        log.warning("`transformers` will decode it greedily, and not as the run's `decoding` says.")
