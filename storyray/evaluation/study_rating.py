"""Has a language model rate a study, as one more rater."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any

from storyray.errors import StoryrayError
from storyray.evaluation.chat_endpoint import ChatEndpoint, Refused, Unanswered
from storyray.evaluation.study_journal import Reply, appending, journal_of, read_replies
from storyray.evaluation.study_key import StudyKey
from storyray.evaluation.study_prompts import answers_in, prompt_for, schema_for, without_thoughts
from storyray.evaluation.study_questions import Question, Texts

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES, _KEPT_CHARACTERS = 15, 2000
_MAX_FAILURES_IN_A_ROW, _MAX_BAD_REPLIES_AT_FIRST = 4, 50

Row = tuple[str, Question, Texts]


def rate_with_model(
    study: Path, key: StudyKey, endpoint: ChatEndpoint, concurrency: int
) -> dict[str, Any]:
    """Asks about each subject that has no reply. If all have one, asks again where it was bad."""
    journal, questions, subjects = journal_of(study, endpoint.model), key.questions, key.subjects
    shown = key.texts_of(questions, study / "sheets")
    with appending(journal) as append:
        replies = {subjects[reply.item]: reply for reply in read_replies(key, journal)}
        waiting = [subject for subject in shown if subject not in replies]
        waiting = waiting or [subject for subject in shown if not replies[subject].answers]
        rows = [(item, questions[item], texts) for item, texts in map(shown.__getitem__, waiting)]
        has_answered = any(reply.answers for reply in replies.values())
        _Rating(endpoint, rows, append, has_answered).run(concurrency)
        answered = sum(bool(reply.answers) for reply in read_replies(key, journal))
    return {
        "model": endpoint.model,
        "asked": len(rows),
        "answered": answered,
        "bad_replies": len(shown) - answered,
        "file": str(journal),
    }


class _Rating:
    """One pass over some rows. Each thread saves its own reply, so an interrupt loses none."""

    def __init__(
        self,
        endpoint: ChatEndpoint,
        rows: Sequence[Row],
        save: Callable[[Reply], None],
        has_answered: bool,
    ) -> None:
        self._endpoint, self._save, self._has_answered = endpoint, save, has_answered
        self._waiting, self._total = deque(rows), len(rows)
        self._stop, self._lock = Event(), Lock()
        self._errors: list[Exception] = []
        self._replies, self._failures_in_a_row, self._last_fault = 0, 0, ""

    def run(self, concurrency: int) -> None:
        # They are daemons, unlike an executor's threads, so that a second Ctrl-C ends the process.
        finished: list[Event] = []
        try:
            with self._lock:  # no request is sent until every thread can be waited for
                for _ in range(min(concurrency, self._total)):
                    Thread(target=self._work, args=(done := Event(),), daemon=True).start()
                    finished.append(done)
            self._wait_for(finished)
        except KeyboardInterrupt:
            self._stop.set()
            log.warning("Waiting for the replies that are on their way. Ctrl-C again drops them.")
            self._wait_for(finished)
            raise
        if self._errors:
            raise self._errors[0]
        if missing := self._total - self._replies:
            raise StoryrayError(
                f"{missing} rows got no reply. The last fault was: {self._last_fault}\n"
                "Every reply is saved, and the same command goes on from there."
            )

    def _wait_for(self, finished: Sequence[Event]) -> None:
        for done in finished:
            while not done.wait(_SECONDS_BETWEEN_LINES):
                log.info(f"{self._replies} of {self._total} rows have a reply.")

    def _work(self, done: Event) -> None:
        try:
            while row := self._next_row():
                self._rate(*row)
        except Exception as error:  # the main thread raises it
            self._errors.append(error)
            self._stop.set()
        finally:
            done.set()

    def _next_row(self) -> Row | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting and not self._stop.is_set() else None

    def _rate(self, item: str, question: Question, texts: Texts) -> None:
        try:
            prompt, schema = prompt_for(question, texts), schema_for(question)
            message = self._endpoint.ask(prompt, schema, self._stop)
        except Unanswered as fault:
            # Once the model is known to work, a refusal is of this story, as a filter's is.
            if not (isinstance(fault, Refused) and self._has_answered):
                self._count_failure(str(fault))
                return
            text, answers = str(fault), {}
        else:
            final = without_thoughts(message.text)
            text = final or message.text
            answers = answers_in(final, question) if message.is_whole else {}
        self._save(reply := Reply(item, self._endpoint.model, answers, text[-_KEPT_CHARACTERS:]))
        self._count_reply(reply)

    def _count_failure(self, fault: str) -> None:
        with self._lock:
            self._failures_in_a_row += 1
            if not self._stop.is_set():
                self._last_fault = fault
            if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
                self._stop.set()

    def _count_reply(self, reply: Reply) -> None:
        with self._lock:
            self._replies, self._failures_in_a_row = self._replies + 1, 0
            self._has_answered |= bool(reply.answers)
            if not self._has_answered and self._replies >= _MAX_BAD_REPLIES_AT_FIRST:
                raise StoryrayError(
                    f"None of {self._replies} replies held a clear answer, so no more were asked "
                    f"for. One was {reply.text[:200]!r}. Try a more capable model."
                )
