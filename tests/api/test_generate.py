import pytest

from storyray import StoryrayError, generate
from storyray.data.sample import sample_stories
from tests.local import TINY, train_locally

CONTEXTS = [story.sentences[:-1] for story in sample_stories(20, seed=1)]


def texts(run, contexts=CONTEXTS, **options):
    return [
        [ending.text for ending in done.endings] for done in generate(run.path, contexts, **options)
    ]


def test_endings_name_characters_whom_training_never_saw(trained):
    starts, ends = ("Xio", "Woj", "Kel", "Dra", "Ophe"), ("mara", "ciech", "lia", "vin")
    names = [start + end for start in starts for end in ends]
    story = (
        "{} had lost her cat. It was all she could think about. She searched every street. "
        "Weeks passed and nobody called."
    )
    assert not any(name in " ".join(s.sentences) for s in sample_stories() for name in names)

    endings = texts(trained, [story.format(name) for name in names], stage="mle")

    right = [
        text in (f"{name} never saw the cat again.", f"{name} still misses her cat.")
        for name, (text,) in zip(names, endings, strict=True)
    ]
    assert sum(right) > len(names) / 2, endings  # without copying, none could be right


def test_a_text_and_its_sentences_are_the_same_context(trained):
    (whole,) = generate(trained.path, " ".join(CONTEXTS[0]))

    assert whole.context == list(CONTEXTS[0])
    assert [whole.endings[0].text] == texts(trained)[0]


def test_samples_follow_the_seed_and_not_the_other_contexts(trained):
    first = texts(trained, temperature=1.5, seed=1)

    assert texts(trained, CONTEXTS[::-1], temperature=1.5, seed=1) == first[::-1]
    assert texts(trained, temperature=1.5, seed=2) != first
    assert texts(trained, seed=1) == texts(trained, seed=2) == texts(trained, top_k=1)


def test_several_endings_differ_and_come_best_first(trained):
    (done,) = generate(trained.path, CONTEXTS[:1], count=5)

    scores = [ending.score for ending in done.endings]
    assert len({ending.text for ending in done.endings}) == 5
    assert scores == sorted(scores, reverse=True)
    assert 0 < scores[-1] < scores[0] < 1


def test_the_paper_recipe_writes_lower_case_words_and_never_unk(tmp_path):
    run = train_locally(tmp_path, *TINY, "tokenizer.size=300", "mle.steps=40", recipe="paper")

    written = " ".join(text for (text,) in texts(run) + texts(run, temperature=1.0))

    assert written.islower()
    assert "<unk>" not in written


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": "final"}, "no stage 'final'"),
        ({"temperature": 0}, "temperature must be"),
        ({"top_p": 1.5}, "top-p"),
        ({"count": 0}, "from 1"),
        ({"beams": 10**6}, "from 1"),
        ({"beams": 2, "top_k": 3}, "does not sample"),
        ({"beams": 2, "best_of": 3}, "does not sample"),
        ({"count": 4, "best_of": 3}, "Best-of must be from 4"),
        ({"contexts": "  "}, "Context 1: the story is empty"),
    ],
)
def test_impossible_requests_are_refused(trained, options, message):
    with pytest.raises(StoryrayError, match=message):
        texts(trained, **options)
