import random
from collections import Counter

import pytest

from storyray.endings.training.corruptions import corrupt, with_name_of

MIA = ["Mia lost her cat.", "Mia looked all day.", "At last Mia found it in the old barn."]
TOM = ["Tom ran a race.", "Tom was fast.", "Everyone cheered for Tom."]


@pytest.mark.parametrize("seed", range(20))
def test_each_corruption_spoils_the_ending_in_its_own_way(seed):
    copied, repeating, renamed = corrupt(MIA, TOM, random.Random(seed))

    assert any(copied.split()[-2:] == sentence.split()[-2:] for sentence in MIA[:-1])
    assert len(repeating.split()) == len(MIA[-1].split())
    assert max(Counter(repeating.rstrip(".").split()).values()) == 2
    assert renamed == "At last Tom found it in the old barn."


def test_an_ending_without_a_name_has_its_pronouns_swapped():
    story = [*MIA[:-1], "She hugged her cat."]
    assert corrupt(story, TOM, random.Random(0))[2] == "He hugged his cat."


def test_another_storys_ending_takes_this_storys_name():
    assert with_name_of(MIA, TOM) == "Everyone cheered for Mia."


@pytest.mark.parametrize("story", [["", ""], ["Hi."], ["Go.", "!"], ["猫がいた。", "帰った。"]])
def test_a_story_that_cannot_be_spoiled_keeps_its_ending(story):
    assert corrupt(story, story, random.Random(0))[1:] == [story[-1]] * 2
