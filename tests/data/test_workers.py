"""Workers give the results and the errors of one process, and do not outlive their use."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing

import datasets
import numpy as np
import pytest
from datasets import Dataset

from morph_trl.data import prepare as preparing
from morph_trl.data import workers
from morph_trl.data.batches import iter_rows
from morph_trl.data.prepare import Settings, prepare
from morph_trl.data.workers import default_workers, forked_map
from tests.data.spans import assistant, user
from tests.tiny import tiny_tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")


def test_results_come_in_order_from_other_processes():
    before = multiprocessing.active_children()
    items, pids = zip(*forked_map(lambda item: (item, os.getpid()), range(10), 3), strict=True)
    assert items == tuple(range(10)) and len(set(pids) - {os.getpid()}) == 3
    assert set(multiprocessing.active_children()) <= set(before)


def test_an_error_is_raised_at_its_item_and_the_workers_end():
    before, results = multiprocessing.active_children(), []
    with pytest.raises(ZeroDivisionError):
        for result in forked_map(lambda item: bytes(1_000_000 // item), [1, 2, 0, *[1] * 9], 2):
            results.append(len(result))
    assert results == [1_000_000, 500_000] and set(multiprocessing.active_children()) <= set(before)


def test_the_caller_takes_over_from_a_worker_that_dies_or_cannot_start(monkeypatch):
    parent = os.getpid()

    def square(item):
        if item == 3 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return item * item

    def no_memory():
        raise OSError("Cannot allocate memory")

    assert list(forked_map(square, range(9), 2)) == [item * item for item in range(9)]
    monkeypatch.setattr(os, "fork", no_memory)
    assert list(forked_map(square, range(9), 2)) == [item * item for item in range(9)]


def test_a_worker_waits_while_its_results_are_unread():
    done = multiprocessing.Value("i", 0, lock=False)

    def large(item):
        done.value = max(done.value, item)
        return bytes(20_000_000)

    with closing(forked_map(large, range(1000), 2)) as results:
        next(results), next(results)
    assert done.value <= 3


def test_an_unguarded_script_runs_once_and_its_workers_end_when_it_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, os, runpy\n"
        "multiprocessing.set_start_method('spawn')\n"
        "print('started', flush=True)\n"
        f"results = runpy.run_path({workers.__file__!r})['forked_map'](lambda _: bytes(10**6), range(99), 3)\n"
        "print(len(next(results)), flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    # The workers inherit standard output, so this returns only when they have all ended.
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("started\n1000000\n", "")


def test_the_default_follows_rows_cores_rank_and_platform(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert [default_workers(rows) for rows in (1, 3999, 4000, 10**6)] == [1, 1, 2, 8]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    assert default_workers(10**6) == 3
    for change in (
        lambda patch: patch.setenv("LOCAL_RANK", "1"),
        lambda patch: patch.setattr(sys, "platform", "darwin"),
        lambda patch: patch.setattr(multiprocessing.current_process(), "daemon", True),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert default_workers(10**6) == 1


def mixed_rows():
    answers = ["yes", "", "no <|im_end|>", "long " * 60, "maybe"]
    rows = [
        {
            "prompt": None if n == 17 else [user(f"Q{n % 35}")],
            **{name: [assistant(answers[n % 5])] for name in ("completion", "chosen")},
            "rejected": [assistant("maybe")],
            "number": n,
        }
        for n in range(50)
    ]
    return Dataset.from_list(rows).select(np.random.default_rng(0).permutation(50)[:45])


@pytest.mark.parametrize(("method", "carried"), [("sft", ()), ("sft", ("number",)), ("dpo", ()), ("grpo", ())])
def test_rows_and_summary_are_the_same_in_any_number_of_processes(method, carried, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ)  # `map` leaves a copy in its place, which rich does not see
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(workers, "ROWS_PER_WORKER", 10)
    counts = []
    monkeypatch.setattr(preparing, "forked_map", lambda *args: counts.append(args[2]) or forked_map(*args))

    def result(name, batch, num_proc):
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / name)
        monkeypatch.setattr(preparing, "BATCH", batch)
        settings = Settings(max_length=64, num_proc=num_proc, skip_broken=True, carried=carried)
        rows, summary = prepare(mixed_rows(), tiny_tokenizer(), method, settings)
        arrays = {name: getattr(summary, name).tolist() for name in ("lengths", "sizes", "indices")}
        return list(rows), rows.features, vars(summary) | arrays

    plain = result("plain", 1, 1)
    assert plain == result("default", 4, None) == result("two", 7, 2) and counts == [1, 3, 2]
    if carried:
        monkeypatch.setattr(preparing, "can_fork", lambda: False)
        assert plain == result("pool", 4, 2) and counts == [1, 3, 2]


def test_cached_rows_start_no_worker(monkeypatch):
    monkeypatch.setattr(preparing, "BATCH", 4)
    first, _ = prepare(mixed_rows(), tiny_tokenizer(), "sft", Settings(num_proc=2, skip_broken=True))
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    second, _ = prepare(mixed_rows(), tiny_tokenizer(), "sft", Settings(num_proc=3, skip_broken=True))
    assert list(first) == list(second)


def test_rows_read_in_batches_are_the_rows():
    dataset = mixed_rows().repeat(3)
    for rows in (dataset, dataset.flatten_indices(), dataset.with_transform(lambda b: {"size": [len(b["number"])]})):
        assert list(iter_rows(rows)) == list(rows)
