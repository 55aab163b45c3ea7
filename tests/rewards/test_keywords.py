import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from morph_trl.rewards import keyword_reward, keyword_reward_v2
from morph_trl.rewards.keywords import repeated_trigram_rate, words_of

WORDS = ["frog", "pond", "moon"]


def test_share_of_whole_words_in_any_case_plus_the_finish_bonus():
    completions = ["The FROG's pond.", "Frogs ponder moonlight.", [{"role": "assistant", "content": "moon"}]]
    assert keyword_reward(completions, [WORDS] * 3) == pytest.approx([2 / 3, 0, 1 / 3])
    assert keyword_reward(completions, [WORDS] * 3, [True, True, False]) == pytest.approx([2 / 3 + 0.2, 0.2, 1 / 3])


def test_v2_on_paper():
    # frog five times: 3 beyond the second. Trigrams: fff, fff, fff, ffp, so 2 of 4 are distinct.
    assert keyword_reward_v2(["frog " * 5 + "pond"], [WORDS], [True]) == pytest.approx([2 / 3 + 0.2 - 0.3 - 0.5])
    assert keyword_reward_v2(["frog frog", ""], [WORDS] * 2) == pytest.approx([1 / 3, 0])


def test_an_apostrophe_is_a_letter_in_trigrams():
    # Four words, two equal trigrams. Split at the apostrophes there would be six, two of them distinct.
    assert repeated_trigram_rate("it's it's it\N{RIGHT SINGLE QUOTATION MARK}s It's") == 0.5


def test_keywords_may_be_accented_phrases_or_one_string():
    assert keyword_reward(["Un CAFE\N{COMBINING ACUTE ACCENT} glacé"], [["Café", "glac"]]) == [0.5]
    assert keyword_reward(["ice cream", "cream ice"], [["ice cream"]] * 2) == [1, 0]
    assert keyword_reward(["a frog"], ["frog, pond"]) == [0.5]


@pytest.mark.parametrize("reward", [keyword_reward, keyword_reward_v2])
def test_a_row_without_keywords_cannot_be_judged(reward):
    assert reward(["a", "b"], words=[[], None], finished=[True, True], prompts=["", ""]) == [None, None]


@given(st.text(st.characters(codec="ascii")))
def test_ascii_words_are_runs_of_a_to_z(text):
    assert words_of(text) == re.findall("[a-z]+", text.lower())
