import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import storyray
from storyray.narrative.ddpg.episodes import collect_episodes
from storyray.narrative.environment import StoryVectorEnv
from storyray.narrative.narrator import Narrator
from storyray.narrative.settings import RewardSettings
from storyray.narrative.skipgram import EventEmbedding
from storyray.narrative.story_state import STOP, StoryState
from tests.scripts import step_of

TERMS = ("expected", "aim", "unexpected", "order", "theme", "repeat", "ending", "goal")


@pytest.fixture(scope="module")
def narrator(narrative_run):
    return Narrator(narrative_run)


def state_after(narrator, *sentences, count=1, **settings):
    settings = narrator.env_spec.settings.model_copy(update=settings)
    state = StoryState(replace(narrator.env_spec, settings=settings), torch.arange(count))
    for sentence in sentences:
        state.append(torch.full((count,), narrator.space.ids[sentence]))
    return state


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("state", ["summary", "events"])
def test_it_passes_gymnasiums_checker(narrative_run, state, tmp_path):
    settings = shutil.copytree(narrative_run.path, tmp_path / "run") / "settings.yaml"
    settings.write_text(settings.read_text().replace("state: summary", f"state: {state}"))
    check_env(storyray.StoryEnv(tmp_path / "run"), skip_render_check=True)


def test_the_papers_state_is_the_concatenated_embeddings_so_far(narrator):
    story = ["Ana saw the kettle.", "Ana saw the water."]
    (observation,) = state_after(narrator, *story, state="events").observation()

    vectors = narrator.space.embed(story).packed.flatten()
    assert torch.equal(observation[: len(vectors)], vectors)
    assert not observation[len(vectors) :].any()


def test_an_action_maps_to_the_event_that_it_points_at_or_past_the_last_place_to_the_end(narrator):
    state = state_after(
        narrator, "Ana saw the kettle.", "Ana saw the water.", temperature=0.001, choices=1
    )
    target = narrator.space.embed(["Ana saw the hose."])

    def event_at(place):
        return int(
            state.action_to_event(
                EventEmbedding(target.meaning, target.theme, place / 0.6 - 1).packed
            )
        )

    assert step_of(narrator.space.sentences[event_at(target.place)]) == ("garden", 5)
    assert event_at(torch.tensor([1.01])) == STOP


def test_however_sharp_an_action_is_it_leaves_a_choice_of_events(narrator):
    state = state_after(
        narrator, narrator.space.sentences[0], count=200, temperature=0.001, choices=3
    )
    actions = torch.full((200, narrator.space.vectors.shape[1]), 0.1)
    assert len(state.action_to_event(actions).unique()) == 3


def test_the_expected_event_earns_most_and_each_fault_costs_in_its_own_term(narrator):
    state = state_after(narrator, "Ana saw the kettle.", "Ana saw the water.", "Ana saw the stove.")

    def terms(sentence):
        event = STOP if sentence is None else narrator.space.ids[sentence]
        rewards = state.reward_terms(narrator.space.vectors[[event]], torch.tensor([event]))
        return {name: float(term) for name, term in rewards.items()}

    right, back, off_topic = (terms(f"Ana saw the {step}.") for step in ("cup", "kettle", "cabin"))
    assert right["expected"] > 0.5 > off_topic["expected"]
    assert (right["unexpected"], off_topic["unexpected"]) == (0, -1)
    assert right["order"] > 0 > back["order"]
    assert right["theme"] > 0.9 > 0.5 > off_topic["theme"]
    assert back["repeat"] == pytest.approx(-1, abs=1e-5)
    assert {name for name, value in terms(None).items() if value} == {"ending", "order"}
    assert max(terms(None)["ending"], terms(None)["order"]) < 0


def test_the_reward_is_the_sum_of_its_terms_and_each_has_its_own_scale(narrator):
    env_spec = replace(narrator.env_spec, goal=torch.linspace(0, 1, len(narrator.space.vectors)))

    def totals(**scales):
        envs = StoryVectorEnv(env_spec, RewardSettings(**dict.fromkeys(TERMS, 1) | scales), 40)
        return collect_episodes(
            envs, lambda _: torch.zeros(40, *envs.single_action_space.shape), range(40), 1
        ).means

    plain = totals()
    assert plain["return"] == pytest.approx(sum(plain[f"reward/{t}"] for t in TERMS), abs=1e-4)
    for term in TERMS:
        gain = totals(**{term: 3})["return"] - plain["return"]
        assert gain == pytest.approx(2 * plain[f"reward/{term}"], abs=1e-3)
        assert gain


def test_a_story_does_not_depend_on_its_batch_and_repeats_no_event(narrator):
    def stories(seeds):
        envs = StoryVectorEnv(narrator.env_spec, RewardSettings(), len(seeds))
        action = np.zeros(envs.action_space.shape, np.float32)
        collect_episodes(envs, lambda _: torch.from_numpy(action), seeds, noise=0.6)
        return envs.story_state.stories()

    together = stories(list(range(12)))
    assert together == [stories([seed])[0] for seed in range(12)]
    assert len(set(map(len, together))) > 1
    for story in together:
        assert len({step_of(narrator.space.sentences[event]) for event in story}) == len(story) > 1


def test_skipgram_draws_events_as_often_as_it_predicts_them(narrator):
    count, table = 4000, narrator.env_spec.table
    first = torch.tensor([narrator.space.ids["Ana saw the stove."]])
    state = state_after(narrator, "Ana saw the stove.", count=count, max_similarity=2)

    frequencies = state.sample_from_skipgram().bincount(minlength=len(table.counts)) / count

    exact = (table.pmi(first)[0] + table.counts.log()).softmax(0)
    torch.testing.assert_close(frequencies, exact, atol=0.025, rtol=0)
    assert step_of(narrator.space.sentences[frequencies.argmax()]) == ("tea", 3)
