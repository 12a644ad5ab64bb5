"""`storyray study`."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from storyray.endings.evaluation.study_scores import score_endings
from storyray.endings.evaluation.study_sheets import Key, write_study
from storyray.endings.evaluation.study_sources import choose_contexts, name_sources
from storyray.endings.options import Options
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.evaluation import study_journal
from storyray.evaluation.study_answers import read_answers
from storyray.evaluation.study_key import FORMAT, StudyKey
from storyray.evaluation.study_questions import Answer
from storyray.narrative.evaluation.study import (
    NarrativeKey,
    create_narrative_study,
    score_narratives,
)
from storyray.narrative.run import NarrativeRun
from storyray.rewards.ratings import RatedEnding
from storyray.runs.files import read_text
from storyray.runs.output_folder import filling, require_empty_folder
from storyray.storage import StoragePath
from storyray.systems.runs import open_run

log = logging.getLogger(__name__)

_MAX_RATERS, _MAX_ROWS = 100, 1_000_000
_MAX_CONCURRENCY, _MAX_RETRIES, _MAX_TIMEOUT = 256, 100, 86_400
_PUBLISHED_SIZES = {"endings": (100, 3), "narrative": (10, 20)}  # stories and raters
_KEYS: TypeAdapter[Key | NarrativeKey] = TypeAdapter(Key | NarrativeKey)


def create_study(
    run: str | StoragePath | Sequence[str | StoragePath],
    out: str | Path,
    *,
    data: str | Path | None = None,
    stories: int | None = None,
    raters: int | None = None,
    seed: int = 0,
    stages: str | Sequence[str] = (),
    samples: int = 1,
    temperature: float | None = None,
) -> Path:
    """Writes the sheets of a blind study, and returns their folder.

    `run` is a narrative run, an ending run, or a list of ending runs. `stories` and `raters`
    default to the paper's. Each of the `stages` of each run, by default `mle` and `adversarial`,
    writes `samples` endings for random test stories, or for the contexts in `data`. One ending
    comes from the run's own decoding unless there is a `temperature`, which is 1 for several.
    """
    folder = require_empty_folder(out, ", and may hold ratings")
    paths = run if isinstance(run, Sequence) and not isinstance(run, str) else [run]
    if not (runs := {str(path): open_run(path) for path in paths}):
        raise StoryrayError("A study needs a run.")
    first = next(iter(runs.values()))
    stories = _PUBLISHED_SIZES[first.SYSTEM][0] if stories is None else stories
    raters = _PUBLISHED_SIZES[first.SYSTEM][1] if raters is None else raters
    if stories < 1 or not 1 <= raters <= _MAX_RATERS:
        raise StoryrayError(f"A study needs a story or more, and from 1 to {_MAX_RATERS} raters.")
    ending_runs = {name: each for name, each in runs.items() if isinstance(each, EndingRun)}
    if len(ending_runs) < len(runs):
        if len(runs) > 1 or stages or (data, samples, temperature) != (None, 1, None):
            raise StoryrayError(
                "--input, --stage, --samples, --temperature and further runs are for endings. "
                "A narrative run takes none."
            )
        with filling(folder) as partial:
            create_narrative_study(NarrativeRun(first.path), partial, stories, raters, seed)
        return folder / "sheets"

    temperature = 1.0 if temperature is None and samples > 1 else temperature
    sampling = Options(count=samples, temperature=temperature).sampling
    sources = name_sources(ending_runs, [stages] if isinstance(stages, str) else stages)
    contexts = choose_contexts(list(ending_runs.values()), data, stories, seed)
    if (rows := len(contexts) * len(sources) * samples * raters) > _MAX_ROWS:
        raise StoryrayError(
            f"The sheets would have {rows:,} endings to score, and the limit is {_MAX_ROWS:,}. "
            "Ask for fewer stories, samples or raters."
        )
    with filling(folder) as partial:
        endings = {
            name: source.write(contexts, samples, sampling, seed)
            for name, source in sources.items()
        }
        write_study(partial, [" ".join(context) for context in contexts], endings, raters, seed)
    return folder / "sheets"


def rate_study(
    study: str | Path,
    endpoint: str,
    model: str,
    *,
    concurrency: int = 4,
    timeout: float = 300,
    retries: int = 6,
    api_key_env: str | None = None,
) -> dict[str, Any]:
    """Has `model` rate the study, at an `endpoint` that speaks the OpenAI chat protocol.

    Each reply is saved as it comes, and another call goes on from there. `api_key_env` names the
    environment variable that holds the key. Returns the number of rows that this call `asked`
    about, how many are `answered` and how many have `bad_replies` in all, and the replies' `file`.
    """
    from storyray.evaluation.chat_endpoint import ChatEndpoint
    from storyray.evaluation.study_rating import rate_with_model

    if not model.strip() or not model.isprintable():
        raise StoryrayError("--model must be the name that the server has for the model.")
    if not (
        1 <= concurrency <= _MAX_CONCURRENCY
        and 0 <= retries <= _MAX_RETRIES
        and 0 < timeout <= _MAX_TIMEOUT
    ):
        raise StoryrayError(
            f"The concurrency must be from 1 to {_MAX_CONCURRENCY}, the retries from 0 to "
            f"{_MAX_RETRIES}, and the timeout above 0 and at most {_MAX_TIMEOUT:,} seconds."
        )
    key = load_key(folder := Path(study).expanduser())
    with closing(ChatEndpoint(endpoint, model, api_key_env, timeout, retries)) as chat:
        return rate_with_model(folder, key, chat, concurrency)


def score_study(
    study: str | Path, sheets: Sequence[str | Path] = (), *, against: str | None = None
) -> dict[str, Any]:
    """Scores `sheets`, which are files or folders, or else every rating in the study's folder.

    The leads of a study of endings are over the source `against`, by default the first.
    """
    key = load_key(folder := Path(study).expanduser())
    answers, bad_replies = _read_ratings(folder, key, [Path(sheet) for sheet in sheets])
    if isinstance(key, Key):
        scores = score_endings(key, answers, against)
    elif against is None:
        scores = score_narratives(key, answers)
    else:
        raise StoryrayError("--against is for endings. Narratives are compared with the agent's.")
    models = Counter(model for _, model in {(a.item, a.model) for a in answers} if model)
    labels = {"model_labelled": dict(sorted(models.items())), "bad_replies": bad_replies}
    metrics = key.count_rows(answers) | scores | labels
    if metrics["blank"]:
        log.warning(f"{metrics['blank']} rows have no answer, and {metrics['answered']} have one.")
    if metrics.get("unpaired"):
        log.warning(f"Left out {metrics['unpaired']} scores whose story's other ending has none.")
    return metrics


def rated_endings(study: Path) -> list[RatedEnding]:
    """Returns each score that a person or a model gave to an ending of the study."""
    if not isinstance(key := load_key(folder := study.expanduser()), Key):
        raise StoryrayError(f"{folder} is a study of narratives, so it has no rated endings.")
    scores = [answer for answer in _read_ratings(folder, key)[0] if answer.item in key.scale]
    known, subjects = key.texts_of((a.item for a in scores), folder / "sheets"), key.subjects
    shown = (known[subjects[score.item]][1] for score in scores)
    return [
        RatedEnding(texts["story"], texts["ending"], float(score.value), score.model is not None)
        for score, texts in zip(scores, shown, strict=True)
    ]


def load_key(folder: Path) -> Key | NarrativeKey:
    file = folder / "key.json"
    if not file.is_file():
        raise StoryrayError(f"{folder} has no key.json. Give the --out of `study create`.")
    try:
        key = _KEYS.validate_json(read_text(file))
    except ValidationError:
        raise StoryrayError(f"{file} is damaged: it is not a study's key.") from None
    if key.format > FORMAT:
        raise StoryrayError(f"{file} is from a newer version. Upgrade storyray.")
    return key


def _read_ratings(
    folder: Path, key: StudyKey, paths: Sequence[Path] = ()
) -> tuple[list[Answer], int]:
    """Returns the answers of people and of models, and the number of the models' bad replies."""
    own = sorted((folder / study_journal.FOLDER).glob(f"[!.]*{study_journal.SUFFIX}"))
    paths = paths or [folder / "sheets", *own]
    journals = [path for path in paths if path.suffix == study_journal.SUFFIX]
    replies = study_journal.read_replies(key, *journals)
    answers = read_answers(key.questions, [path for path in paths if path not in journals])
    answers += [Answer(r.item, *cell, r.model) for r in replies for cell in r.answers.items()]
    if not answers:
        raise StoryrayError(f"No row of {', '.join(map(str, paths))} has an answer yet.")
    return answers, sum(not reply.answers for reply in replies)
