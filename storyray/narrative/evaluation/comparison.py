"""Pools narrative runs that differ only in their seed into metrics, a verdict and tables."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

from storyray.data.story import printable
from storyray.evaluation.estimates import MIN_STORIES, Scores, paired_differences, pooled, values_of
from storyray.evaluation.findings import Findings, Verdict, too_few
from storyray.evaluation.run_group import RunGroup
from storyray.evaluation.tables import Measure, Rows
from storyray.narrative.evaluation.evaluator import Conditions, NarrativeEvaluation
from storyray.narrative.run import NarrativeRun

MEASURES = {
    "order": Measure("order of gold clusters", 3),
    "place_order": Measure("order of mean places", 3),
    "topic": Measure("events on the main topic", 3),
    "novel": Measure("new adjacent pairs", 3),
    "repeats": Measure("repeated events", 3),
    "source": Measure("largest share from one story", 3),
    "length": Measure("length in events", 1),
    "distinct": Measure("distinct stories", 3),
    "resemblance": Measure("resemblance to a test story", 3),
}
_MIN_TEST_STORIES = 10  # for a verdict that rests on resemblance alone
_EMBEDDINGS = {
    "average_precision": Measure("mean average precision", 3),
    "nearest": Measure("nearest is in its cluster", 3),
}


class NarrativeComparison(RunGroup[NarrativeRun, NarrativeEvaluation]):
    @property
    def conditions(self) -> Conditions:
        return self.evaluations[0].conditions

    @cached_property
    def scores(self) -> dict[str, Scores]:
        results = [evaluation.tellers for evaluation in self.evaluations]
        methods = (name for name in results[0] if all(name in result for result in results))
        return {name: pooled([result[name].scores for result in results]) for name in methods}

    @cached_property
    def gains(self) -> dict[str, Scores]:
        """The agent's differences from each baseline, paired by their stories' openings."""
        results = [evaluation.tellers for evaluation in self.evaluations]
        return {
            baseline: pooled(
                [paired_differences(r["agent"].scores, r[baseline].scores) for r in results]
            )
            for baseline in ("untrained", "skipgram")
            if "agent" in self.scores
        }

    @cached_property
    def embeddings(self) -> dict[str, Scores]:
        kinds = self.evaluations[0].embeddings
        return {kind: pooled([e.embeddings[kind] for e in self.evaluations]) for kind in kinds}

    @property
    def verdict(self) -> Verdict:
        """DDPG helped if it beats both baselines on resemblance and, with gold, on order."""
        if not self.gains:
            return Verdict("unclear", "DDPG has not finished, so there is no verdict.")
        if self.conditions.stories < MIN_STORIES:
            return too_few(self.conditions.stories, MIN_STORIES, "from each method", "--stories")
        test_stories = len(self.runs[0].corpus.split("test"))
        if test_stories < _MIN_TEST_STORIES and not self.conditions.gold:
            return too_few(test_stories, _MIN_TEST_STORIES, "held out for test", "data.held_out")
        keys = ["order", "resemblance"] if self.conditions.gold else ["resemblance"]
        over_untrained, over_skipgram = self.gains.values()
        evidence = "; ".join(
            f"the {MEASURES[key].label} moved by {MEASURES[key].change(over_untrained[key])} from "
            "the untrained actor's"
            + (f" over {len(self.runs)} seeds" if len(self.runs) > 1 else "")
            + f", and by {MEASURES[key].change(over_skipgram[key])} from SkipGram's"
            for key in keys
        )
        learned, lead = (min(gains[key].sign for key in keys) for gains in self.gains.values())
        if learned < 0:
            return Verdict("no", f"DDPG made the stories worse: {evidence}.")
        if learned == 0:
            return Verdict("unclear", f"There is no evidence that DDPG helped: {evidence}.")
        if lead < 0:
            return Verdict("no", f"DDPG learned, but SkipGram alone does better: {evidence}.")
        if lead == 0:
            summary = "DDPG learned, but is not shown to beat SkipGram"
            return Verdict("unclear", f"{summary}: {evidence}.")
        return Verdict("yes", f"DDPG helped: {evidence}.")

    def findings(self) -> Findings:
        return Findings(self.verdict, self.as_json(), self.tables(), self.notes())

    def as_json(self) -> dict[str, Any]:
        metrics = {
            name: values_of(scores)
            | {"topics": self._topics(name)}
            | {"intervals": {key: estimate.bounds() for key, estimate in scores.items()}}
            for name, scores in self.scores.items()
        }
        return metrics | {
            "differences": {
                f"over_{baseline}": {
                    key: estimate.as_difference() for key, estimate in gains.items()
                }
                for baseline, gains in self.gains.items()
            },
            "embeddings": {kind: values_of(scores) for kind, scores in self.embeddings.items()},
            "runs": [
                {"run": run.path.name, **values_of(list(evaluation.tellers.values())[-1].scores)}
                for run, evaluation in zip(self.runs, self.evaluations, strict=True)
            ],
            "conditions": asdict(self.conditions),
        }

    def tables(self) -> list[Rows]:
        columns = {name.replace("skipgram", "SkipGram"): s for name, s in self.scores.items()}
        topics = ["topics told", *(str(self._topics(name)) for name in self.scores)]
        tables = [[*_rows("", MEASURES, columns), topics]]
        if all(self.embeddings.values()) and self.embeddings:
            kinds = dict(zip(("SkipGram", "TF-IDF"), self.embeddings.values(), strict=True))
            tables.append(_rows("embeddings against gold clusters", _EMBEDDINGS, kinds))
        return tables

    def notes(self) -> list[str]:
        stories, gold = self.conditions.stories, self.conditions.gold
        corpus, pairs = self.conditions.corpus_stories, self.conditions.agreed_pairs
        lines = [
            f"On {stories} stories from each method, and the corpus's {corpus} "
            "for people and shuffled. Brackets are 95% intervals. Untrained is the agent's first "
            "actor, under the same masks and decoding.",
            f"The clusters of {gold} have {pairs} pairs with an agreed order, "
            "and a second event of a cluster is a repeat."
            if gold
            else "With no --gold clusters, only the same sentence is a repeat.",
        ]
        for run in self.runs:
            if result := run.results.get("ddpg"):
                kept = f"kept round {result['kept_step']:.0f} of {result['steps']:.0f}"
                lines.append(f"{printable(run.path.name)} {kept}.")
        return lines

    def _topics(self, method: str) -> int:
        """Returns the fewest topics that the method covered with any seed."""
        return min(evaluation.tellers[method].topics for evaluation in self.evaluations)


def _rows(title: str, measures: dict[str, Measure], columns: dict[str, Scores]) -> Rows:
    return [[title, *columns]] + [
        [measure.label, *(measure.cell(scores.get(key)) for scores in columns.values())]
        for key, measure in measures.items()
        if any(key in scores for scores in columns.values())
    ]
