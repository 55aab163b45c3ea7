import pytest

from benchmarks import learning
from tests.evaluation.toy import graded

STAGES = learning.fourth_stages()


@pytest.mark.parametrize("method", STAGES)
def test_every_method_runs(method, tiny_dir, tmp_path):
    small = {"max_steps": 1, "max_new_tokens": 2, "task_options": {"train_size": 40, "test_size": 3}}
    run, evaluations = learning.measure(
        STAGES[method], tmp_path / f"{method}-1", 1, model_name_or_path=tiny_dir, **small
    )
    assert run["minutes"] > 0 and [evaluation.prompts for evaluation in evaluations.values()] == [3] * 3


def test_seeds_are_pooled_by_prompt():
    def seed(start, end):
        run = {"minutes": 2.0, "start": sum(start) / 4, "end": sum(end) / 4}
        return run, {"base": graded([0] * 4), "start": graded(start), "end": graded(end)}

    result = learning.summarize([seed([0, 0, 0, 1], [1, 1, 0, 1]), seed([0, 0, 0, 0], [1, 1, 1, 1])])
    assert (result["gain"]["value"], result["gain"]["prompts"]) == (pytest.approx(0.75), 4)
    assert result["gain_over_base"]["value"] == pytest.approx(0.875)
    assert "0.250 to 0.750, 0.000 to 1.000" in learning.markdown({"method": result})
