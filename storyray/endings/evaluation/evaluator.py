"""Evaluates runs, with the same stories, embedding space and judge for every model."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from storyray.data.sources import Data, name_of
from storyray.data.story import Story
from storyray.data.tokenizer import words_predicted
from storyray.endings.closeness import Space, closeness
from storyray.endings.evaluation import cloze, results, text_metrics
from storyray.endings.evaluation.results import SEARCH, Conditions, Evaluation, ModelResult
from storyray.endings.inference import UNTUNED, EndingModel
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.evaluation import saved
from storyray.evaluation.estimates import UNIT, UNLIMITED, Estimate, Scores
from storyray.models.hardware import Hardware
from storyray.models.policy import Sampling
from storyray.rewards.judge import LanguageJudge

log = logging.getLogger(__name__)

_LOG_EVERY_STORIES = 50


@dataclass(frozen=True)
class Options:
    """The options of `evaluate` and `report` for the ending generator."""

    cloze: Data | None = None
    """Story Cloze items, in a file or in memory."""
    judge: str | None = None
    """The name or folder of a causal language model that rates the endings."""
    space: str | None = None
    """A sentence encoder's name or folder, in place of the run's own word vectors."""
    stories: int = 200
    """The number of test stories for the quality-diversity curve and for the judge."""
    temperatures: Sequence[float] = (0.4, 0.6, 0.8, 1.0)
    untuned: bool = False
    """Also measure a pretrained generator before any tuning."""
    data: Data | None = None
    """Stories to measure on, in place of the run's test stories. The result is then not saved."""

    def __post_init__(self) -> None:
        if self.stories < 2:
            raise StoryrayError("The curve and the judge need at least 2 stories.")
        if not all(0.01 <= temperature <= 100 for temperature in self.temperatures):
            raise StoryrayError("Each temperature must be from 0.01 to 100.")


def evaluate_runs(runs: Sequence[EndingRun], options: Options) -> list[Evaluation]:
    """Measures each run's finished stages, and saves the result in it."""
    for run in runs:
        run.models.choose_stage()  # refuses an unfinished run before the minutes of work
        if options.untuned:
            run.require_untuned()
    items = [] if options.cloze is None else cloze.read_cloze(options.cloze)
    space = None
    if options.space is not None:
        from storyray.models.huggingface.text_models import EncoderSpace

        space = EncoderSpace(options.space, Hardware.detect().device)
    judge = None if options.judge is None else LanguageJudge(options.judge, Hardware.detect())

    evaluators: dict[tuple[str, int, int], Evaluator] = {}
    evaluations = []
    for run in runs:
        stories = (run.record["data"]["sha256"], run.settings.data.held_out, run.data_rules)
        if stories not in evaluators:
            evaluators[stories] = Evaluator(run, options, items, space)
        evaluations.append(evaluators[stories].evaluate(run))
    if judge is not None:
        for evaluator in evaluators.values():
            evaluator.add_ratings(judge)
    for run, evaluation in zip(runs, evaluations, strict=True):
        if options.data is None:  # a report would show its endings under the run's own contexts
            saved.save(evaluation, run)
    return evaluations


def _test_stories(run: EndingRun, data: Data | None) -> list[list[str]]:
    """Returns the run's own, or one for each context of `data` or of its own test set."""
    if data is None:
        return run.held_out("test")
    read, seen = list(run.read_to_score(data)), run.seen
    chosen = [story for story in read if story.split == "test"] or read
    stories = list({story.sentences[:-1]: list(story.sentences) for story in chosen}.values())
    if leaked := sum(bool(seen.has(story).all()) for story in stories):
        log.warning(
            f"The training stories hold every sentence of {leaked} of these {len(stories)} "
            "stories, so the figures may flatter the models."
        )
    return stories


class Evaluator:
    """Evaluates runs that held out the same stories. A model that they share is measured once."""

    def __init__(
        self, run: EndingRun, options: Options, items: Sequence[Story], space: Space | None
    ) -> None:
        self._options, self._items, self._words = options, items, run.space
        self._space = space or self._words
        self._seen, self._stories = run.seen, _test_stories(run, options.data)
        self._contexts = [story[:-1] for story in self._stories]
        self._human = [story[-1] for story in self._stories]
        self._answered = bool(items) and items[0].answer is not None
        self._results: dict[str, ModelResult] = {}
        cloze.warn_of_leaks(items, self._seen)
        contents = repr([(item.sentences, item.candidates, item.answer) for item in items])
        self._conditions = Conditions(
            test_stories=len(self._stories),
            curve_stories=min(options.stories, len(self._stories)),
            space=self._space.name,
            judge=options.judge,
            cloze=None if options.cloze is None else Path(name_of(options.cloze)).name,
            cloze_items=len(items),
            cloze_sha256=hashlib.sha256(contents.encode()).hexdigest() if items else None,
        )
        right = [item.candidates[item.answer - 1] for item in items if item.answer]
        self._people = ModelResult(self._human, self._text_scores(self._human, right))
        self._people.curve[SEARCH] = self._curve_point(self._human, with_closeness=False)

    def evaluate(self, run: EndingRun) -> Evaluation:
        models = results.fingerprints(run)
        base = f"{UNTUNED} {run.settings.generator.pretrained} {run.settings.decoding}"
        for stage, fingerprint in [*([(UNTUNED, base)] * self._options.untuned), *models.items()]:
            if fingerprint not in self._results:
                log.info(f"Measuring the {stage} model of {run.path.name}.")
                self._results[fingerprint] = self._measure(run, stage)
        stages = {stage: self._results[fingerprint] for stage, fingerprint in models.items()}
        untuned = self._results.get(base)
        return Evaluation(self._conditions, self._people, stages, models, untuned, version=2)

    def add_ratings(self, judge: LanguageJudge) -> None:
        """Adds the judge's scores. It rates a story's endings together, to share their prefill."""
        models = [self._people, *self._results.values()]
        all_results = [part for model in models for part in (model, *model.curve.values())]
        count, ratings = self._conditions.curve_stories, []
        for index, context in enumerate(self._contexts[:count]):
            if index % _LOG_EVERY_STORIES == 0:
                log.info(f"{judge.name} has judged {index} of {count} stories.")
            endings = (part.endings[index] for part in all_results)
            ratings.append(judge.rate(" ".join(context), endings))
        for part in all_results:
            own = [rated[ending] for rated, ending in zip(ratings, part.endings, strict=False)]
            part.scores["coherence"] = Estimate.mean([rating.coherence for rating in own], UNIT)
            part.scores["fluency"] = Estimate.mean(
                [rating.fluency for rating in own], (UNLIMITED[0], 0)
            )
            part.scores["relevance"] = Estimate.mean([rating.relevance for rating in own])

    def _measure(self, run: EndingRun, stage: str) -> ModelResult:
        model, items = EndingModel(run, stage), self._items
        endings = model.write(self._contexts)
        cloze_endings = model.write(item.sentences for item in items)
        scores = {
            "perplexity": self._perplexity(model),
            "closeness": closeness(self._space, endings, self._stories),
            "bleu": text_metrics.bleu(endings, self._human),
        }
        result = ModelResult(endings, scores | self._text_scores(endings, cloze_endings))
        by_method = (
            cloze.margins(model, items, cloze_endings, self._space, self._words) if items else {}
        )
        for method, margins in by_method.items():
            if self._answered:
                result.scores[f"cloze/{method}"] = cloze.accuracy(margins, items)
            else:
                result.choices[method] = np.where(margins >= 0, 1, 2).tolist()
        result.curve[SEARCH] = self._curve_point(endings)
        contexts = self._contexts[: self._conditions.curve_stories]
        for temperature in sorted(self._options.temperatures):
            result.curve[temperature] = self._curve_point(
                model.write(contexts, Sampling(temperature))
            )
        return result

    def _perplexity(self, model: EndingModel) -> Estimate:
        rows = [
            (-float(tokens.sum()), words_predicted(ending))
            for tokens, ending in zip(model.log_probs(self._stories), self._human, strict=True)
        ]
        return Estimate.of_sums(lambda sums: np.exp(sums[0] / sums[1]), rows, (1, UNLIMITED[1]))

    def _text_scores(self, endings: Sequence[str], cloze_endings: Sequence[str]) -> Scores:
        """Measures copying and diversity.

        Diversity falls as a sample grows, so it is measured on the cloze items, if any, as in the
        paper.
        """
        scores = {}
        if sample := cloze_endings if self._items else endings:
            scores["distinct_1"] = text_metrics.distinct(sample, 1)
            scores["distinct_2"] = text_metrics.distinct(sample, 2)
            scores["self_bleu"] = text_metrics.self_bleu(sample)
            scores["length"] = text_metrics.length(sample)
        return scores | {
            "copied_from_training": Estimate.share(self._seen.has(endings)),
            "copied_from_context": text_metrics.copied_from_context(endings, self._contexts),
        }

    def _curve_point(self, endings: Sequence[str], with_closeness: bool = True) -> ModelResult:
        count = self._conditions.curve_stories
        first = list(endings[:count])
        scores = {
            "distinct_2": text_metrics.distinct(first, 2),
            "length": text_metrics.length(first),
        }
        if with_closeness:
            scores["closeness"] = closeness(self._space, first, self._stories[:count])
        return ModelResult(first, scores)
