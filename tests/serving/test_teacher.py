"""`mine` with no task: a local teacher, and the same one behind `morph-trl serve`."""

import signal
from pathlib import Path

import pytest

from morph_trl import read_dataset
from morph_trl.cli.main import main
from morph_trl.evaluation import endpoint
from morph_trl.evaluation.teacher import EndpointMiner
from morph_trl.serving.planning import Planner
from morph_trl.serving.protocol import RequestError
from tests.evaluation.toy import save_speaker
from tests.jobs import labelled, read, train, write
from tests.serving.test_serve import serving

ROWS = labelled(9, 7)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("TEACHER_API_KEY", "key")
    monkeypatch.setattr(endpoint, "RETRY", endpoint.RETRY.new(backoff_factor=0))
    write("prompts.csv", [{"question": row["text"], "answer": "GOLD"} for row in [*ROWS, ROWS[0]]])


@pytest.fixture(scope="module")
def teacher(tiny_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    rows = [{"question": row["text"], "answer": row["category"]} for row in labelled(150)]
    return train(tiny_dir, folder / "model", write(folder / "rows.jsonl", rows), epochs=8)


def test_an_endpoint_writes_the_local_teachers_rows_through_a_retry_and_an_interruption(teacher, run_json, monkeypatch):
    assert run_json("mine", teacher, "--data", "prompts.csv", "--output", "local.jsonl")["written"] == 9
    rows = read_dataset("local.jsonl")
    assert [row["completion"][0]["content"] for row in rows] == [row["category"] for row in ROWS]
    plans, sample, asked = Planner.plans, EndpointMiner._sample, []

    def busy_once(self, model, request):
        asked.append(request.messages[0].content)
        if len(asked) == 1:
            raise RequestError("The queue is full.", 429)
        return plans(self, model, request)

    monkeypatch.setattr(Planner, "plans", busy_once)
    with serving(teacher, api_key="key") as client:
        command = ["mine", "any", "--url", client.service.url, "--data", "prompts.csv", "--output", "remote.jsonl"]
        with monkeypatch.context() as patch:
            patch.setattr(
                EndpointMiner, "_sample", lambda *args: sample(*args) if args[-1] < 1 else signal.raise_signal(2)
            )
            assert main([*command, "--batch_size", "4"]) == 130 and len(read("remote.jsonl")) == 4
        run_json(*command, "--batch_size", 4)
    assert Path("remote.jsonl").read_bytes() == Path("local.jsonl").read_bytes() and len(asked) == 10


def test_cut_off_answers_are_counted_and_samples_differ(run_json):
    with serving(save_speaker("model", {"a": 0, "b": 0, "": 0})) as client:
        flags = ["--url", client.service.url, "--samples", 4, "--max_new_tokens", 3]
        counts = run_json("mine", "any", "--data", "prompts.csv", "--output", "rows.jsonl", *flags)
    assert counts["samples"] == 36 == sum(counts[name] for name in ("written", "empty", "unfinished", "duplicates"))
    assert counts["unfinished"] and len({row["completion"][0]["content"] for row in read("rows.jsonl")}) > 2


def test_mistakes_write_nothing(teacher, classifier, error_of):
    command = ["--data", "prompts.csv", "--output", "rows.jsonl"]
    assert "needs a grader" in error_of("mine", teacher, *command, "--format", "dpo")
    assert "morph-trl predict" in error_of("mine", classifier, *command)
    assert "no effect" in error_of("mine", teacher, *command, "--task", "gsm8k", "--url", "http://127.0.0.1/v1")
    assert "Say what to answer" in error_of("mine", teacher, *command[2:])
    assert not Path("rows.jsonl").exists()
    with serving(teacher, api_key="other") as client:
        assert "401" in error_of("mine", "any", *command, "--url", client.service.url)


def test_a_rejected_prompt_is_left_out_but_a_wholly_rejected_job_stops(
    teacher, run_json, error_of, monkeypatch, caplog
):
    plans, refused = Planner.plans, {ROWS[3]["text"]}

    def choosy(self, model, request):
        if request.messages[0].content in refused:
            raise RequestError("Too long.", 400)
        return plans(self, model, request)

    monkeypatch.setattr(Planner, "plans", choosy)
    with serving(teacher) as client:
        command = ["mine", "any", "--url", client.service.url, "--data", "prompts.csv", "--output"]
        assert run_json(*command, "some.jsonl")["written"] == 8 and ROWS[3]["text"][:40] in caplog.text
        refused |= {row["text"] for row in ROWS}
        assert "Too long" in error_of(*command, "none.jsonl")
