"""The speed benchmark with no network and no data folder. Nothing here is timed."""

import pytest
import torch
from huggingface_hub import constants

from benchmarks import decoding, inputs, limits, workloads
from benchmarks.measure import Bench
from benchmarks.workloads import WORK, Work

FILES = [work.file for work in WORK.values()]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.disable_caching", lambda: None)  # which would outlast the test


@pytest.mark.parametrize(("model", "millions"), [(None, 135), ("random:qwen3-0.6b", 596), ("random:llama3.2-1b", 1236)])
def test_it_falls_back_on_generated_rows_and_random_weights_of_a_real_size(model, millions):
    with inputs.prepared_inputs(model, None, FILES) as found:
        assert found.data_label == "generated rows" and found.model_label.startswith("random weights")
        loaded, _ = workloads.load(found.model, torch.device("meta"), torch.float32)
        assert round(sum(p.numel() for p in loaded.parameters() if not p.requires_grad) / 1e6) == millions
        assert [len(workloads.read_rows(work, found.data)) for work in WORK.values()] == [
            160,
            80,
            80,
            160,
            40,
            40,
            160,
            16,
        ]


@pytest.mark.parametrize(("model", "data", "message"), [("random:7b", None, "Known"), (None, "mine", "Missing data")])
def test_what_was_asked_for_is_never_replaced(model, data, message):
    with pytest.raises(SystemExit, match=message), inputs.prepared_inputs(model, data, FILES):
        pass


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo", "generate"])
def test_both_sides_do_the_same_work_on_random_weights(name, monkeypatch):
    monkeypatch.setitem(inputs.SIZES, "tiny", ("qwen3", 16, 16, 1, 2, 1, 8, 2048))
    work = Work(name, name, WORK[name].file, batch=8 if name == "grpo" else 2, steps=1, new_tokens=2)
    run = workloads.generate if name == "generate" else workloads.train
    with inputs.prepared_inputs("random:tiny", "generated", [work.file]) as found:
        rows, cpu = workloads.read_rows(work, found.data), torch.device("cpu")
        ours, stock = (
            run(work, rows, *workloads.load(found.model, cpu, torch.float32), side, {"batch": work.batch})
            for side in (True, False)
        )
    assert ours["tokens"] == pytest.approx(stock["tokens"], rel=0.01) and ours.get("texts") == stock.get("texts")


def test_training_ends_after_the_step_that_passes_the_time_and_counts_only_its_tokens(monkeypatch):
    monkeypatch.setitem(inputs.SIZES, "tiny", ("qwen3", 16, 16, 1, 2, 1, 8, 2048))
    with inputs.prepared_inputs("random:tiny", "generated", [WORK["dpo"].file]) as found:
        works = [
            Work("", "dpo", WORK["dpo"].file, 2, steps, seconds=limit) for steps, limit in ((3, 0), (1, 99), (3, 99))
        ]
        cut, one, whole = (
            workloads.train(
                work,
                workloads.read_rows(work, found.data),
                *workloads.load(found.model, torch.device("cpu"), torch.float32),
                True,
                {"batch": 2},
            )
            for work in works
        )
    assert (cut["steps"], whole["steps"]) == (1, 3) and cut["tokens"] == one["tokens"] < whole["tokens"]


def test_the_decoding_table_compares_with_the_fastest_stock_side(monkeypatch):
    monkeypatch.setitem(inputs.SIZES, "tiny", ("qwen3", 16, 16, 1, 2, 1, 8, 2048))
    monkeypatch.setattr(limits, "bandwidth", lambda device: 1e-3)
    monkeypatch.setattr(limits, "matmul_gflops", lambda *_: {"gflops": 1.0})
    monkeypatch.setattr(decoding, "NEW_TOKENS", 3)
    with inputs.prepared_inputs("random:tiny", "generated", [WORK["sft"].file]) as found:
        measured = decoding.alternate(Bench(found.model, "cpu", found.data, 6), ["float32", "bfloat16"], None, True)
    assert [(result["rows"], result["limit"]) for result in measured["results"]] == [(1, 15), (16, 233)]
    measured["results"][0]["tokens_per_second"] |= {"ours": 30, "stock, float32": 10, "stock, bfloat16": 12}
    assert "**2.50×**" in decoding.table(measured)


def test_a_quick_run_gives_stock_its_best_batch_size():
    batches = {name: work.best_stock_setting()["batch"] for name, work in WORK.items()}
    assert batches.pop("distill") == 1
    assert batches == {"sft": 2, "dpo": 1, "dpo-long": 1, "kto": 2, "grpo": 4, "grpo-long": 1, "generate": 16}
