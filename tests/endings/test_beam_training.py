from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from storyray.bench.context import bench_context
from storyray.data.tokens import split_sentences
from storyray.endings.inference import EndingModel
from storyray.endings.settings import AdversarialSettings
from storyray.endings.training.batches import random_batch
from storyray.endings.training.corpus_rewards import closeness_rewards, fluency_rewards
from storyray.endings.training.floors import Floors
from storyray.endings.training.validation import ProblemDetector
from storyray.models.beam_search import beam_search
from storyray.models.inference import Sampler
from storyray.systems.recipes import load_settings
from storyray.training.data_parallel import DistContext
from tests import toy
from tests.local import TINY, TRAINED, column, train_locally, weights

BEAMS = (*TINY, "adversarial={credit: beams, group: 3, batch_size: 12}", "decoding.beams=2")
WINDOW = 512  # 16 updates of 32 stories
VARIED = torch.arange(1, 1 + 4 * WINDOW).view(WINDOW, 4)
STOCK, NEW, SHORT = [1, 2, 3, 4], [-1, -2, -3, -4], [-1, -2, 0, 0]


def floors_after(best, turns, **settings):
    """Returns the bonuses of STOCK, NEW and SHORT, once the policy has long written `best`."""
    floors = Floors(
        AdversarialSettings(batch_size=128, **settings),
        4,
        lambda row: " ".join(f"w{n % 9999}" for n in row if n),
    )
    floors.start(VARIED)
    for _ in range(turns):
        bonuses, _ = floors.bonuses(torch.tensor([STOCK, NEW, SHORT]), best)
    return bonuses.tolist()


def test_prices_fall_to_nothing_while_the_floors_hold():
    assert floors_after(VARIED, 20) == [0, 0, 0]


def test_new_words_are_paid_for_more_the_longer_variety_is_short():
    bland = torch.tensor([STOCK] * WINDOW)
    (stock, new, _), (stock_later, new_later, _) = (floors_after(bland, turns) for turns in (2, 5))

    assert 0 < new - stock < new_later - stock_later
    assert floors_after(bland, 5, min_variety=0, min_length=0) == [0, 0, 0]


def test_length_is_paid_for_while_endings_are_too_short():
    stock, new, short = floors_after(VARIED * torch.tensor([1, 1, 0, 0]), 2, min_variety=0)
    assert stock == new == 2 * short > 0


def test_a_sampler_finds_the_beams_in_chunks_and_repeats_the_best_where_they_run_out(kind, device):
    policy, contexts = toy.make_policy(device, kind=kind), toy.make_contexts(device)
    sampler, rules = Sampler(policy, toy.hardware(device, tile_rows=6)), (0.6, 0.4, 2)

    found = sampler.search(contexts, 3, toy.LENGTH, rules)
    few = sampler.search(contexts, 6, 1, rules)[0, :, 0].tolist()

    expected = beam_search(policy, contexts, 3, toy.LENGTH, *rules).tokens
    assert torch.equal(found[..., : expected.shape[2]], expected)
    assert len(set(few)) < 6
    assert set(few[len(set(few)) :]) == {few[0]}


def test_training_on_beams_raises_the_reward_of_what_generate_writes(tmp_path, trained):
    reward = "rewards={discriminator.weight: 0, long.function: 'tests.rewards.functions:as_array'}"
    search = "adversarial={credit: beams, group: 6, batch_size: 48, steps: 15, check_every: 15}"
    free = "adversarial={learning_rate: 0.003, min_variety: 0, min_length: 0}"
    run = train_locally(tmp_path, *TRAINED, reward, search, free, source=trained)

    contexts = [story[:-1] for story in run.held_out("test")]
    before, after = (
        sum(map(len, EndingModel(run, stage).write(contexts))) / len(contexts)
        for stage in ("mle", "adversarial")
    )
    results = run.results["adversarial"]
    assert after > 1.1 * before
    assert [results["reward/long_before"], results["reward/long"]] == pytest.approx([before, after])


def test_training_on_beams_resumes_bit_for_bit(tmp_path, tiny):
    def stop(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    settings = (*BEAMS, "adversarial.min_variety=2", "logging.checkpoint_seconds=0")
    unbroken = train_locally(tmp_path / "unbroken", *settings, source=tiny)
    with pytest.raises(KeyboardInterrupt):
        train_locally(tmp_path / "resumed", *settings, source=tiny, report=stop)
    resumed = train_locally(tmp_path / "resumed", *settings)

    assert torch.equal(weights(resumed), weights(unbroken))
    assert column(unbroken, "adversarial", "variety_price")[-1] > 1


@pytest.mark.parametrize(
    ("variety", "words", "floor", "bland"),
    [(0.91, 1, 1.1, False), (0.89, 1, 1.1, True), (0.6, 1, 0.5, False), (1, 0.84, 0, True)],
)
def test_a_check_under_a_floor_is_bland(variety, words, floor, bland):
    settings = load_settings("cpu", [f"adversarial.min_variety={floor}"])
    ctx = SimpleNamespace(dist=DistContext(torch.device("cpu")), settings=settings)
    initial = dict.fromkeys(("distinct_2", "words", "perplexity", "discriminator_accuracy"), 1)

    found = ProblemDetector(ctx).find(initial | {"distinct_2": variety, "words": words}, initial)

    assert found["bland"] == bland


def test_the_corpus_rewards_prefer_the_human_ending_and_a_likely_one(trained):
    ctx = bench_context(trained, trained.settings, torch.device("cpu"))
    batch = random_batch(ctx.splits.train, 32, ctx.dist, ctx.settings, "any")
    policy, human = trained.models.load_policy("mle"), batch.human_endings

    def closeness(endings):
        return closeness_rewards(ctx, trained.space, batch, endings)

    assert_close(closeness(human), torch.ones(32))
    assert closeness(batch.mismatched).mean() < 0.7
    assert closeness(split_sentences(batch.contexts)[:, 0]).abs().max() == 0  # a copy
    likely, garbled = (fluency_rewards(ctx, policy, batch, e) for e in (human, human.roll(1, 1)))
    assert (likely > garbled).all()


def test_the_corpus_rewards_are_added_by_their_weights_and_the_rate_can_decay(tmp_path, tiny):
    corpus = "adversarial={closeness: 2, fluency: 0.1}"
    run = train_locally(tmp_path / "constant", *BEAMS, corpus, source=tiny)
    decayed = train_locally(
        tmp_path / "decay", *BEAMS, corpus, "adversarial.decay=true", source=tiny
    )

    names = ("reward", "reward/discriminator", "closeness_reward", "fluency_reward")
    total, *parts = torch.tensor([column(run, "adversarial", name) for name in names])
    assert_close(total, torch.tensor([1, 2, 0.1]) @ torch.stack(parts))
    start = weights(run, "mle")
    assert (weights(decayed) - start).norm() < (weights(run) - start).norm()
