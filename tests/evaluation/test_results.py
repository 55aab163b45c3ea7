import json
from itertools import combinations

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from morph_trl.evaluation import Evaluation, compare
from morph_trl.evaluation.intervals import interval, paired_interval, pass_at
from morph_trl.evaluation.results import conclusion
from morph_trl.utils.errors import MorphError
from tests.evaluation.toy import graded


def ends(entry):
    return entry["low"], entry["high"]


@pytest.mark.parametrize("right, n", [(0, 1), (1, 1), (0, 20), (20, 20), (1, 3), (205, 500)])
def test_right_or_wrong_gives_wilsons_interval(right, n):
    entry = graded([1] * right + [0] * (n - right)).metrics["accuracy"]
    assert entry["value"] == right / n
    assert ends(entry) == pytest.approx(tuple(stats.binomtest(right, n).proportion_ci(method="wilson")), abs=1e-9)


def test_an_unbounded_metric_gives_students_interval():
    values = [2.0, 3.5, 1.0, 7.0]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert ends(graded(values).metrics["accuracy"]) == pytest.approx(tuple(expected))
    assert ends(graded([2.0]).metrics["accuracy"]) == (None, None)


def test_copies_of_a_sample_do_not_narrow_the_interval():
    values = [1, 0, 0, 1, 1, 0, 1]
    copies = graded([[value] * 8 for value in values])
    assert (copies.n, copies.prompts) == (56, 7)
    assert copies.metrics["accuracy"] == pytest.approx(graded(values).metrics["accuracy"])


@pytest.mark.parametrize("n", [5, 20, 200])
@pytest.mark.parametrize("a, b", [(0.1, 2), (1, 1), (20, 5)])
def test_intervals_cover_the_truth_with_several_samples(n, a, b):
    rng, truth = np.random.default_rng(0), a / (a + b)
    chances = rng.beta(a, b, (600, n))
    first, second = rng.binomial(4, chances) / 4, rng.binomial(4, chances * 0.8) / 4
    single = [ends(interval(row.mean(), row, 1.0)) for row in first]
    paired = [ends(paired_interval(row.mean(), row, 1.0)) for row in first - second]
    assert np.mean([low <= truth <= high for low, high in single]) >= 0.92
    assert np.mean([low <= 0.2 * truth <= high for low, high in paired]) >= 0.92
    if n == 200:  # and not by being wide
        assert np.mean([high - low for low, high in single]) < 1.15 * 2 * 1.96 * first.mean(1).std()


@given(st.lists(st.lists(st.floats(0, 1), min_size=1, max_size=3), min_size=1, max_size=8))
def test_a_shares_interval_holds_its_value_and_is_never_a_point(groups):
    entry = graded(groups).metrics["accuracy"]
    assert 0 <= entry["low"] <= entry["value"] <= entry["high"] <= 1 + 1e-12
    assert entry["high"] > entry["low"]


def test_pass_at_k_equals_counting_the_subsets():
    samples = [1, 1, 0, 0, 0, 0]
    for k in range(1, 7):
        assert pass_at(k, 6, 2) == pytest.approx(np.mean([any(pick) for pick in combinations(samples, k)]))


def test_pass_at_k_and_the_majority_vote():
    evaluation = graded([[1, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]])
    votes = ["a", "a", "b", "a", "b", "b", "a", "b", None, None, None, None]  # right, wrong, a tie, no answer
    for row, vote in zip(evaluation.rows, votes, strict=True):
        row["vote"] = vote
    values = {name: entry["value"] for name, entry in evaluation.metrics.items()}
    expected = {"accuracy": 1 / 3, "pass@1": 1 / 3, "pass@2": 7 / 12, "pass@3": 3 / 4, "majority_vote": 1.5 / 4}
    assert values == pytest.approx(expected)


def test_unjudged_rows_are_counted_and_not_wrong():
    evaluation = graded([1, None, 0, 1])
    assert (evaluation.n, evaluation.unjudged, evaluation.metrics["accuracy"]["value"]) == (4, 1, 2 / 3)


def test_chrf_is_sacrebleus_corpus_score():
    texts, references = ["the cat sat", "", "猫が好き"], ["the cat sat down here", "a dog", "猫が好きです"]
    evaluation = graded([0, 0, 0], "chrf")
    for row, text, reference in zip(evaluation.rows, texts, references, strict=True):
        row |= {"completion": text, "reference": reference}
    entry = evaluation.metrics["chrf"]
    assert entry["value"] == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score)
    assert 0 < entry["low"] < entry["value"] < entry["high"] < 100


def test_pairing_finds_a_gain_that_overlapping_intervals_hide():
    before, after = graded([1] * 50 + [0] * 50), graded([1] * 60 + [0] * 40)
    assert after.metrics["accuracy"]["low"] < before.metrics["accuracy"]["high"]
    difference = compare(before, after)
    assert difference["accuracy"]["value"] == pytest.approx(0.1)
    assert conclusion(difference, "A", "B").startswith("B is better than A: accuracy is higher by 0.100")
    assert conclusion(compare(after, before), "B", "A").startswith("A is worse than B")


@pytest.mark.parametrize("n", [10, 300])
@pytest.mark.parametrize("wins", [1, 2, 3, 4, 7, 9])
def test_the_verdict_agrees_with_the_exact_sign_test(n, wins):
    entry = compare(graded([0] * n), graded([1] * wins + [0] * (n - wins)))["accuracy"]
    assert (entry["direction"] == "higher") == (stats.binomtest(wins, wins).pvalue < 0.05)
    assert ("could be noise" in entry["verdict"]) == (wins < 6)


def test_a_lower_loss_is_better():
    difference = compare(graded([3.0, 4.0, 5.0], "loss"), graded([2.0, 3.1, 3.9], "loss"))
    assert conclusion(difference, "A", "B").startswith("B is better than A: loss is lower by 1.000")


def test_compare_uses_the_prompts_that_both_were_judged_on():
    entry = compare(graded([1, None, 0]), graded([1, 1, 0, 1]))["accuracy"]
    assert (entry["value"], entry["prompts"], entry["verdict"]) == (0, 2, "the same on every prompt")
    assert entry["low"] < 0 < entry["high"]
    other = graded([1, 1])
    other.rows[1]["prompt"] = "another"
    with pytest.raises(MorphError, match="different prompts"):
        compare(graded([1, 1]), other)


def test_save_and_load(tmp_path, monkeypatch):
    evaluation, path = graded([[1, 0], [None, 1]]), tmp_path / "new" / "eval.json"
    evaluation.save(path)
    assert Evaluation.load(path) == evaluation
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(MorphError, match="version 2"):
        Evaluation.load(path)
    monkeypatch.setenv("RANK", "1")
    evaluation.save(tmp_path / "second.json")
    assert not (tmp_path / "second.json").exists()


def test_a_reward_that_contradicts_the_headline_is_named():
    def both(hits, reward):
        evaluation = graded([hits] * 20, "hit_rate")
        return Evaluation([row | {"metrics": row["metrics"] | {"reward": reward}} for row in evaluation.rows])

    said = conclusion(compare(both(1, 0), both(0, 1)), "A", "B")
    assert said.startswith("The measures disagree on B against A: the reward is higher") and "hit_rate is lower" in said
    assert conclusion(compare(both(1, 1), both(0, 0)), "A", "B").startswith("B is worse than A")
    assert "paired on 20 prompts. But the reward is higher" in conclusion(compare(both(1, 0), both(1, 1)), "A", "B")
