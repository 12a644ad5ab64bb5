from itertools import islice

import pytest

from storyray.data.reading import read_stories
from storyray.data.sentences import split_text


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. and Mrs. Lee met Dr. J. K. Rao.", "They paid $3.50 for it!", "Why?"],
        ["She woke at 6 a.m. on Monday.", "She left at 7 a.m.", "Tom stayed."],
        [
            "He moved to the U.S. last year.",
            "He loves the U.S.",
            "She got an A.",
            "So did I.",
            "Bo won.",
        ],
        ['"Stop! Wait!" she said.', '"Why?" Tom asked.', 'He said, "Go home."', "They left."],
        ["It was 5'2\" tall.", "It grew."],
        ['He had a 32" TV.', "It broke.", "He went out.", 'He bought a 40" one.'],
        ['It was 5\'2" by 24"x36".', "It grew.", 'Now it is 9½".', 'Mine is 32."', 'His is 40."'],
        ["He had a 32” TV.", "She said, “Sell it. Now.”", "He did."],
        ['She said, "Sell the 32" TV. Buy a 40" one."', "He did.", 'It was 50" wide.'],
        ['"Wait. I am 32" he said.', 'She had a 9" pan.', '"Good. So am I."', "They left."],
        ["He waited... and waited...", "Nobody came"],
        ["tom was sad.", "he went home."],
        ["‘Stop. Don’t go,’ she said.", "'Why? I can't!' he asked.", "The boys' dog left."],
        ["Get 'em.", "It was the dogs' turn.", "They ran."],
        ["« Viens ! Vite ! »", "Il court.", "«Ven. Ya.»", "Corre."],
        ["„Halt. Komm her!“ rief sie.", "»Nein. Nie.«", "Er ging.", "»Gut.«"],
        ["He lived on Main St.", "He loved St. Louis."],
        ["1. Tom ran.", "He was 9.", "He fell."],
        ["وہ گیا۔", "Նա գնաց։", "እሱ ሄደ።", "So."],
        [
            '"Is it?" Pip asks.',
            '"Yes!" Mrs. Fox whispered as she left.',
            '"Go." Bo said.',
            "He did.",
        ],
        [
            '"Stop!"',
            'Bo said, "No."',
            '"Why?"',
            "Nobody answered.",
            '"Go!"',
            "Then he asked again.",
        ],
        [
            "`` Wait . Stop ! '' he cried .",
            "Mr . Lee waited . . . and left .",
            "`` Why ? ''",
            "So .",
        ],
        ["It ran.", "... And ran. :)"],
        ["Мама ушла.", "Кот спал."],
    ],
)
def test_joined_sentences_split_back(sentences):
    assert split_text(" ".join(sentences)) == sentences


def test_scripts_without_spaces_split_too():
    assert split_text("猫がいた。犬もいた！") == ["猫がいた。", "犬もいた！"]
    assert split_text("「你好。再见。」他走了。") == ["「你好。再见。」", "他走了。"]


def test_real_stories_split_back_wherever_their_writers_used_full_stops(corpora):
    stories = (story.sentences for story in read_stories(corpora / "rocstories" / "train.csv"))
    punctuated = [s for s in islice(stories, 20_000) if all(text[-1] in ".!?" for text in s)]
    assert sum(tuple(split_text(" ".join(s))) != s for s in punctuated) < 0.003 * len(punctuated)
