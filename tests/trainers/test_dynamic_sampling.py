"""Dynamic sampling, and the history of prompts behind it."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from morph_trl import MorphGRPOConfig
from morph_trl.rewards.monitor import flat_groups
from morph_trl.trainers.prompt_history import PromptHistory
from morph_trl.utils.errors import MorphError
from tests.trainers.sides import assert_same_gradients, build, rows, train

DYNAMIC = {"dynamic_sampling": True, "per_device_train_batch_size": 8}


def by_digit(seen):
    """Varies within a group only if the prompt's last digit is odd."""

    def reward(prompts, completion_ids, log_extra, **_):
        seen.append(prompts[::4])
        log_extra("asked", prompts)
        return [float(sum(ids) * (int(prompt[-2]) % 2)) for prompt, ids in zip(prompts, completion_ids, strict=True)]

    return reward


def weights(run):
    return {name: p.detach() for name, p in run.trainer.model.named_parameters() if p.requires_grad}


def test_flat_groups_are_replaced_and_the_log_describes_all_that_was_sampled(tmp_path):
    seen = []
    options = {"max_steps": 1, "shuffle_dataset": False, "extra": {"reward_funcs": by_digit(seen)}}
    run = train("grpo", True, tmp_path, **options, **DYNAMIC)
    prompts, logs, table = rows("grpo")["prompt"], run.logs[0], run.trainer._logs
    assert seen == [prompts[:2], prompts[2:4]]
    assert list(table["prompt"]) == list(table["extra"]["asked"]) == [prompts[1]] * 4 + [prompts[3]] * 4
    assert (logs["sampling/prompts"], logs["sampling/informative"], logs["frac_reward_zero_std"]) == (4, 1, 0.5)
    assert logs["reward"] == logs["rewards/reward/mean"] == pytest.approx(np.mean(table["rewards"]["reward"]) / 2)


@pytest.mark.parametrize("options", [{}, {"beta": 0.1}, {"scale_rewards": "batch"}, {"num_iterations": 2}])
def test_the_update_is_stock_trls_on_the_kept_prompts(tmp_path, options):
    def fixed(prompt_ids, *_, **__):
        completions = [[3 + sum(ids) % 200 + row % 4] * (1 + row % 4) for row, ids in enumerate(prompt_ids)]
        return completions, None, None

    common = {"shuffle_dataset": False, "per_device_train_batch_size": 8, "lora": True, **options}
    ours = build("grpo", True, tmp_path, dynamic_sampling=True, **common)
    stock = build("grpo", False, tmp_path, data=rows("grpo").select([1, 3, 5, 7]), **common)
    for side in (ours, stock):
        side.trainer._generate_single_turn = fixed
        side.trainer.train()
    assert_same_gradients(ours, stock)


def test_at_the_cap_flat_groups_fill_the_batch(tmp_path, caplog):
    seen = []
    options = {"data": rows("grpo").select([0, 2, 4, 6]), "extra": {"reward_funcs": by_digit(seen)}, "max_steps": 4}
    run = train("grpo", True, tmp_path, max_sampling_rounds=2, **options, **DYNAMIC)
    assert list(map(len, seen)) == [2] * 8 and run.logs[3]["sampling/informative"] == 0
    assert run.logs[3]["sampling/skipped"] > 0 and "groups had equal rewards" in caplog.text


def test_prompts_that_stay_flat_are_drawn_less(tmp_path):
    seen = []
    train("grpo", True, tmp_path, max_steps=24, extra={"reward_funcs": by_digit(seen)}, lora=True, **DYNAMIC)
    drawn = Counter(int(prompt[-2]) % 2 for prompts in seen for prompt in prompts)
    assert 4 <= drawn[0] < drawn[1] / 3


@pytest.mark.parametrize("options", [{}, {"num_iterations": 2}])
def test_it_resumes_exactly(tmp_path, options):
    def side(seen):
        extra = {"reward_funcs": by_digit(seen), "samples": True}
        saving = {"max_steps": 9, "save_strategy": "steps", "save_steps": 5}
        return build("grpo", True, tmp_path, lora=True, extra=extra, **saving, **options, **DYNAMIC)

    whole, resumed = side(all_seen := []), side(later := [])
    whole.trainer.train()
    resumed.trainer.train(str(tmp_path / "out" / "checkpoint-5"))
    assert later and later == all_seen[-len(later) :]
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_an_abandoned_step_leaves_the_history_as_it_was(tmp_path):
    trainer = train("grpo", True, tmp_path, **DYNAMIC).trainer
    before, roll_back = trainer.prompt_history, trainer.resume_state.snapshot()
    trainer._generate_and_score_completions([rows("grpo")[0]] * 8)
    assert trainer.prompt_history.position > before.position
    roll_back()
    assert trainer.prompt_history is before


def test_what_it_cannot_do_is_refused(tmp_path):
    with pytest.raises(MorphError, match="does not work with a streamed dataset"):
        build("grpo", True, tmp_path, data=rows("grpo").to_iterable_dataset(), **DYNAMIC)
    for options in ({"max_sampling_rounds": 2}, {"max_sampling_rounds": 0, "dynamic_sampling": True}):
        with pytest.raises(MorphError, match="max_sampling_rounds"):
            MorphGRPOConfig(str(tmp_path), **options)
    assert not MorphGRPOConfig(str(tmp_path)).dynamic_sampling


@given(st.integers(1, 30), st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 99), st.data())
def test_draws_do_not_depend_on_how_they_are_split(size, counts, seed, data):
    streaks = np.array(data.draw(st.lists(st.integers(0, 2), min_size=size, max_size=size)), dtype=np.uint8)
    history, parts = PromptHistory(streaks), []
    for count in counts:
        indices, history = history.draw(count, seed, True)
        parts += indices
    assert parts == PromptHistory(streaks).draw(sum(counts), seed, True)[0]
    assert sorted(PromptHistory.empty(size).draw(size, seed, True)[0]) == list(range(size))


def test_a_streak_lowers_a_prompts_chance_and_one_unequal_group_ends_it():
    history = PromptHistory.empty(3).record([1, 2, 2, 2], [True] * 4)
    drawn = Counter(history.draw(4200, 0, True)[0])
    assert [drawn[row] for row in range(3)] == pytest.approx([3200, 800, 200], rel=0.15)
    assert history.record([2], [False]).streaks.tolist() == [0, 1, 0]


@given(st.lists(st.lists(st.sampled_from([0.0, 1.0, -2.5, None]), min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_group_is_flat_unless_two_judged_rewards_differ(groups):
    rewards = torch.tensor([[torch.nan if x is None else x] for group in groups for x in group])
    assert flat_groups(rewards, torch.ones(1), 3).tolist() == [len(set(group) - {None}) < 2 for group in groups]
