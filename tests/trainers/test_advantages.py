"""`scale_rewards="mean"`, and the logged share of flat groups."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from morph_trl import MorphGRPOConfig
from morph_trl.trainers.advantages import mean_scaled_advantages
from morph_trl.utils.errors import MorphError
from tests.trainers.sides import build, train

NAN = float("nan")


def test_right_samples_weigh_the_same_in_sum_however_rare_they_are():
    rewards = torch.tensor([1, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 1, NAN, 0, 0, *[NAN] * 4])
    expected = [3, -1, -1, -1, 1, 1, -1, -1, *[0] * 8, 2, 0, -1, -1, *[0] * 4]
    assert mean_scaled_advantages(rewards, 4).tolist() == pytest.approx(expected, abs=2e-3)


@given(st.lists(st.integers(-5, 5), min_size=2, max_size=8), st.integers(-9, 9), st.integers(1, 9))
def test_advantages_sum_to_zero_and_ignore_the_rewards_offset_and_scale(group, offset, scale):
    rewards = torch.tensor(group, dtype=torch.float)
    advantages = mean_scaled_advantages(rewards, len(group))
    assert advantages.sum().item() == pytest.approx(0, abs=1e-4)
    torch.testing.assert_close(
        mean_scaled_advantages(rewards * scale + offset, len(group)), advantages, atol=0.01, rtol=0
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_trainer_learns_from_them_and_logs_them(tmp_path, dynamic):
    def first_of_each_group(completions, **_):
        return [float(row % 4 == 0) for row in range(len(completions))]

    options = {"scale_rewards": "mean", "dynamic_sampling": dynamic, "per_device_train_batch_size": 8, "max_steps": 1}
    trainer = build("grpo", True, tmp_path, extra={"reward_funcs": first_of_each_group}, **options).trainer
    trainer.train()
    expected = pytest.approx([3, -1, -1, -1] * 2, abs=2e-3)
    assert list(trainer._logs["advantages"]) == expected
    trained = torch.cat([batch["advantages"] for batch in trainer._buffered_inputs])
    assert sorted(trained.tolist()) == pytest.approx([-1] * 6 + [3] * 2, abs=2e-3)


def test_it_needs_the_rewards_summed_first(tmp_path):
    with pytest.raises(MorphError, match="sum_then_normalize"):
        MorphGRPOConfig(str(tmp_path), scale_rewards="mean", multi_objective_aggregation="normalize_then_sum")


def test_equal_rewards_that_round_badly_are_logged_as_flat(tmp_path):
    options = {"num_generations": 8, "per_device_train_batch_size": 8, "max_steps": 1}
    run = train("grpo", True, tmp_path, extra={"reward_funcs": lambda completions, **_: [0.7] * 8}, **options)
    assert run.logs[0]["frac_reward_zero_std"] == 1
