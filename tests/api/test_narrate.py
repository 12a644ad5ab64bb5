import json
import shutil

import pytest

from storyray import StoryrayError, generate, narrate
from storyray.narrative.narrator import METHODS
from tests.command import storyray
from tests.scripts import step_of


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_fixes_the_stories_whatever_their_number(narrative_run, method):
    stories = narrate(narrative_run.path, 300, method=method, seed=3)

    assert narrate(narrative_run.path, 4, method=method, seed=3) == stories[:4]
    assert narrate(narrative_run.path, 4, method=method, seed=4) != stories[:4]
    assert {event for story in stories for event in story} <= set(
        narrative_run.corpus.training_events
    )
    assert min(map(len, stories)) > 1


@pytest.mark.parametrize("method", METHODS)
def test_a_topic_is_kept_to_and_a_start_is_kept(narrative_run, method):
    for story in narrate(
        narrative_run.path, 20, method=method, topic="Garden", start="Hi. It rained."
    ):
        assert story[:2] == ["Hi.", "It rained."]
        assert {step_of(event)[0] for event in story[2:]} <= {"garden"}


def test_an_unseen_start_sets_the_topic_and_the_place(narrative_run):
    stories = narrate(narrative_run.path, 50, start="Bo unpacked in his cabin.")
    steps = [step_of(event) for story in stories for event in story[1:]]
    assert sum(topic == "voyage" and place > 3 for topic, place in steps) > 0.9 * len(steps)


def test_two_agents_take_turns_each_in_its_own_events(narrative_run, tiny_narrative_run):
    stories = narrate(
        narrative_run.path, 20, partner=tiny_narrative_run.path, turn=2, method="untrained"
    )

    ours = set(narrative_run.corpus.events)
    assert max(map(len, stories)) > 4
    for story in stories:
        assert [event in ours for event in story] == [n % 4 < 2 for n in range(len(story))]


def test_the_ending_generator_writes_the_last_sentence(narrative_run, tiny):
    plain, ended = narrate(narrative_run.path, 3), narrate(narrative_run.path, 3, ending=tiny.path)

    written = generate(tiny.path, [story[:-1] for story in plain])
    assert ended == [[*done.context, done.endings[0].text] for done in written]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topic": "war"}, "no topic 'war'. The run has: 'garden', 'tea', 'voyage'"),
        ({"method": "best"}, "Choose agent, untrained, skipgram, random"),
        ({"start": " "}, "--start: the story is empty"),
        ({"start": "Go. " * 12}, "leaves no room"),
        ({"count": 0}, "Ask for 1 to"),
    ],
)
def test_what_cannot_be_told_is_refused(narrative_run, options, message):
    with pytest.raises(StoryrayError, match=message):
        narrate(narrative_run.path, **options)


def test_each_command_refuses_the_other_systems_run(narrative_run, tiny):
    with pytest.raises(StoryrayError, match="of the endings system, and this needs"):
        narrate(tiny.path)
    with pytest.raises(StoryrayError, match="of the narrative system, and this needs"):
        generate(narrative_run.path, "Hi.")


def test_the_command_prints_a_line_of_json_for_each_story(narrative_run):
    lines = storyray(
        "narrate", narrative_run.path, "-n", 3, "--seed", 2, "--json"
    ).stdout.splitlines()
    assert list(map(json.loads, lines)) == [
        {"events": s} for s in narrate(narrative_run.path, 3, seed=2)
    ]


def test_a_strangers_run_cannot_drive_the_terminal(tiny_narrative_run, tmp_path):
    file = shutil.copytree(tiny_narrative_run.path, tmp_path / "run") / "data" / "stories.jsonl"
    file.write_text(file.read_text().replace('."', '.\\u001b]0;title\\u0007"'))

    (story,) = narrate(tmp_path / "run")

    assert all("title" in event and event.isprintable() for event in story)
