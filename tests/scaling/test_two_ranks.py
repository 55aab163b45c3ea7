"""Two real ranks under `accelerate launch`, against one process with the same rows in a step."""

import json
import os
from contextlib import chdir

import pytest
import torch
from filelock import FileLock
from torch.testing import assert_close

from tests.scaling import scenarios, sharded
from tests.scaling.launching import launch, prepare, result

CLOSE = {"atol": 1e-5, "rtol": 1e-4}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Of the first rank, the second, and the one process. Several pytest workers share one launch."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "two_ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            prepare(folder)
            ranks = launch(folder, "ddp.yaml", "ddp")
            with chdir(folder / "one"):
                others = {"scratch": sharded.SCENARIOS["scratch"], "fsdp": sharded.SCENARIOS["dpo_lora"]}
                alone = scenarios.run_all(scenarios.COMPARED | others)
            torch.save([*ranks, alone], folder / "results.pt")
    return torch.load(folder / "results.pt")


@pytest.fixture
def sides(results):
    def sides(name):
        found = [result(side, name) for side in results if name in side]
        assert not any(side.get("status") for side in found), [side["err"] for side in found]
        return found

    return sides


def logged(run, key):
    values = [entry[key] for entry in run["logs"] if key in entry]
    assert values
    return values


@pytest.mark.parametrize("name", ["sft_components", "dpo", "dpo_components", "pruning", "pruning_components"])
def test_trainers_make_the_update_of_one_process(sides, name):
    first, second, alone = sides(name)
    assert first["launch"] == second["launch"] == (2, "DistributedDataParallel") and alone["launch"][0] == 1
    assert alone["moved"] > 1e-3
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert_close(first["weights"], alone["weights"], **CLOSE)
    assert_close(logged(first, "loss"), logged(alone, "loss"), **CLOSE)


@pytest.mark.parametrize("name", ["sft", "latent", "pipeline"])
def test_commands_make_the_update_of_one_process(sides, name):
    first, _, alone = sides(name)
    assert "2 processes on cpu, under DDP: a step takes 8 rows." in first["log"]
    assert max(x.abs().max() for key, x in alone["weights"].items() if "lora_B" in key) > 1e-3
    assert_close(first["weights"], alone["weights"], **CLOSE)


def test_the_latent_terms_and_stages_are_those_of_one_process(sides):
    first, _, alone = sides("latent")
    assert logged(first, "num_latents") == [0, 1, 2]
    for key in ("loss", "lm_loss", "infonce_loss"):
        assert_close(logged(first, key), logged(alone, key), **CLOSE)


def test_a_new_model_and_its_tokenizer_are_those_of_one_process(sides):
    first, _, alone = sides("scratch")
    assert first["wrappers"] == ["DistributedDataParallel"]
    assert_close(first["weights"], alone["weights"], **CLOSE)


def test_fsdp_makes_the_update_of_one_process(sides):
    first, _, alone = sides("fsdp")
    assert first["wrappers"] == ["FSDPPeftModelForCausalLM"] and "`precompute_ref_log_probs` is off" in first["log"]
    assert_close(first["weights"], alone["weights"], **CLOSE)


def test_two_ranks_resume_to_their_own_result(sides):
    assert_close(sides("sft_resumed")[0]["weights"], sides("sft")[0]["weights"], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["grpo", "grpo_components"])
def test_grpo_trains_with_its_ranks_in_step(sides, name):
    first, second = sides(name)
    assert first["launch"] == (2, "DistributedDataParallel") and first["moved"] > 1e-3
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert logged(first, "reward") == logged(second, "reward") and first["kept"] == second["kept"]
    assert [len(kept) for kept in first["kept"]] == [4] * (name == "grpo_components")


@pytest.mark.parametrize("name", ["pruning", "pruning_components"])
def test_pruning_counts_all_ranks_and_removes_the_same_experts(sides, name):
    first, second, alone = sides(name)
    assert first["kept"] == second["kept"] == alone["kept"] and len(alone["kept"][0]) == 4
    assert torch.equal(first["tokens"], alone["tokens"]) and torch.equal(second["tokens"], alone["tokens"])


def test_evaluation_in_training_gives_the_figures_of_one_process(sides):
    first, _, alone = sides("sft")
    assert logged(first, "eval_chrf") == logged(alone, "eval_chrf") != [0]


@pytest.mark.parametrize("name, shares", [("eval", [[0, 2, 4], [1, 3]]), ("eval_one_row", [[0], []])])
def test_eval_divides_its_rows(sides, name, shares):
    first, second, alone = sides(name)
    assert [first["graded"], second["graded"]] == [2 * own for own in shares]  # the model's, then the baseline's
    assert (first["rows"], first["out"], second["out"]) == (alone["rows"], alone["out"], "")


def test_a_warning_of_the_second_rank_is_shown_by_the_first(sides):
    assert "In process 1: Row 1 is odd." in sides("eval")[0]["log"]


@pytest.mark.parametrize("name", ["eval_answers", "eval_latent"])
def test_eval_against_answers_gives_the_rows_of_one_process(sides, name):
    first, _, alone = sides(name)
    for ours, theirs in zip(first["rows"], alone["rows"], strict=True):
        assert (ours["prompt"], ours["completion"]) == (theirs["prompt"], theirs["completion"])
        assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-4)
        assert ours["baseline"]["metrics"] == pytest.approx(theirs["baseline"]["metrics"], abs=1e-4)
    if name == "eval_latent":  # the second rank has one row, and swaps its latents with the first's
        ours, theirs = (json.loads(side["out"])["latents"]["ablations"] for side in (first, alone))
        assert ours == theirs and "swap" in ours


def test_ranks_do_not_draw_the_same_random_numbers(sides):
    rows = sides("eval_samples")[0]["rows"]  # of a model that ignores its prompt
    assert [row["prompt_id"] for row in rows] == [row["index"] for row in rows] == sorted([*range(4)] * 8)
    assert [row["completion"] for row in rows[:8]] != [row["completion"] for row in rows[8:16]]


@pytest.mark.parametrize(
    "name, shares, greedy",
    [
        ("mine", [[0, 1, 4, 5, 8], [2, 3, 6, 7]], [[0, 2, 4, 6, 8], [1, 3, 5, 7]]),
        ("mine_one_row", [[0], []], [[0], []]),
    ],
)
def test_mine_divides_its_rows_and_writes_the_bytes_of_one_process(sides, name, shares, greedy):
    """`greedy` are the shares of the check's greedy answers. Its samples are the run's own."""
    first, second, alone = sides(name)
    assert [first["graded"], second["graded"]] == [shares[rank] + greedy[rank] for rank in (0, 1)]
    assert first["files"] == alone["files"] and json.loads(alone["out"])["written"] > 0
    assert (first["out"], second["out"]) == (alone["out"], "")


def test_mine_stops_on_every_rank_and_continues_where_it_was(sides):
    first, second = sides("mine_resumed")
    assert all(
        side["stopped"]["status"] == 1 and "Row 6 is broken" in side["stopped"]["err"] for side in (first, second)
    )
    assert [first["graded"], second["graded"]] == [[4, 5, 8], [6, 7]]
    assert first["files"] == sides("mine")[2]["files"]


def test_a_script_still_mines_in_its_first_process_alone(sides):
    first, second = sides("mine_in_a_script")
    assert first["prompts"] == 12 and second == {}


def test_ranks_with_different_rows_are_refused(sides):
    assert all("different numbers of rows, [3, 4]" in side["error"] for side in sides("uneven"))


def test_machines_must_share_the_output_folder(sides):
    for side in sides("two_machines"):
        assert side["shared"] and "The machines do not share" in side["refused"]["err"] and not side["left"]


def test_a_pipeline_runs_every_kind_of_stage(sides):
    first, second, alone = sides("pipeline")
    ours, theirs = (json.loads(side["out"])["stages"] for side in (first, alone))
    assert [stage["kind"] for stage in ours] == ["sft", "dpo", "eval", "mine", "prune"] and not second["out"]
    assert ours[2]["metrics"] == theirs[2]["metrics"] and ours[3]["facts"]["prompts"] == 3
    assert not first["replaced"]


def test_the_second_rank_writes_only_its_own_state(results):
    first, second = ({os.path.basename(path) for path in side["written"]} for side in results[:2])
    assert {"trainer_state.json", "mined.jsonl", "adapter_config.json"} <= first
    assert second <= {"rng_state_1.pth", "_position_1_of_2.safetensors"}


def test_each_rank_gets_its_share_of_the_mean_scaled_advantages(sides):
    ranks = sides("mean_scaled")
    groups = ranks[0]["rewards"].view(3, 4)
    gains = groups - groups.amin(1, keepdim=True)
    for rank, share in zip(ranks, (gains / gains.mean(1, keepdim=True) - 1).flatten().chunk(2), strict=True):
        assert_close(rank["advantages"].sort().values, share.sort().values, atol=1e-3, rtol=0)  # TRL shuffles them


def test_dynamic_sampling_keeps_whole_groups_across_ranks_and_resumes_exactly(sides):
    (first, second), (resumed, _) = sides("dynamic"), sides("dynamic_resumed")
    assert first["check"] == second["check"] and "prompts=4, samples=4" in first["check"]
    assert min(logged(first, "sampling/informative")) == 1 and logged(first, "sampling/prompts")[0] > 3
    assert first["kept"] == [digit for digit in first["kept"][::4] for _ in range(4) if digit % 2]
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert_close(first["weights"], resumed["weights"], atol=0, rtol=0)
