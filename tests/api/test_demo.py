from itertools import pairwise

import pytest

import storyray
from storyray.data.sample import right_endings, sample_stories


def test_the_grammar_allows_a_storys_own_ending_and_its_twin_but_not_another_storys():
    allowed, stories = right_endings(), [story.sentences for story in sample_stories()]

    assert all(story[-1] in allowed[story[:-1]] for story in stories)
    assert {len(endings) for endings in allowed.values()} == {2}
    assert not any(b[-1] in allowed[a[:-1]] for a, b in pairwise(stories))


@pytest.mark.slow
@pytest.mark.ray
def test_rl_raises_the_share_of_right_endings_and_the_control_does_not(tmp_path):
    right = storyray.demo(tmp_path / "demo").right

    assert right["adversarial"] > 0.15 + max(right["mle"], right["control"])
    assert right["control"] < 0.1 + right["mle"]
