import json
import shutil

import pytest

from morph_trl.cli.inspect import _text
from morph_trl.cli.main import main

END = "<|im_end|>"
ROW = {"question": "What is 12 + 30?", "answer": "42"}


@pytest.fixture
def inspect(tiny_dir, tmp_path, capsys):
    """Runs the command on rows, with a model folder that holds no weights."""
    shutil.copytree(tiny_dir, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))

    def run(rows, *flags, name="a.jsonl", as_json=True):
        lines = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
        (tmp_path / name).write_text(lines, "cp1252" if "cp1252" in flags else "utf-8")
        status = main(
            ["inspect", str(tmp_path / "model"), "--data", str(tmp_path / name), *flags, *["--json"][:as_json]]
        )
        output = capsys.readouterr()
        return status, json.loads(output.out) if as_json and output.out else output.out + output.err

    return run


def test_examples_show_the_trained_spans(inspect):
    status, report = inspect([ROW, ROW | {"answer": "Forty-two"}, ROW | {"answer": "XLII"}], "--show", "2")
    assert (status, report["rows"], report["kept"], report["problems"]) == (0, 3, 3, [])
    assert [example["trained"] for example in report["examples"]] == [[f"42{END}"], [f"Forty-two{END}"]]
    assert report["examples"][0]["text"].endswith(f"What is 12 + 30?{END}\n<|im_start|>assistant\n42{END}\n")
    assert report["method"] == "sft" and sum(entry["rows"] for entry in report["histogram"]) == 3


def test_problems_have_file_and_line_and_an_error_sets_the_status(inspect, tmp_path):
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": "Seen?", "answer": "No"}))
    long = "#" * 200
    rows = [ROW, "", '{"question": ', ROW, {"question": long, "answer": "1"}, {"question": "a", "answer": long}]
    rows.append({"question": "Seen?", "answer": "Yes"})
    flags = ("--max_length", "64", "--eval_data", str(tmp_path / "test.jsonl"))
    status, report = inspect(rows, *flags)
    assert (status, report["rows"], report["kept"]) == (1, 6, 4)
    assert [(p["line"], p["kind"]) for p in report["problems"]] == [
        (3, "broken"),
        (4, "duplicate"),
        (5, "cut_off"),
        (6, "cut"),
        (7, "in_eval"),
    ]
    assert all(problem["file"].endswith("a.jsonl") for problem in report["problems"])
    status, report = inspect(rows, *flags, "--skip_broken")
    assert (status, report["left_out"]) == (0, {"broken": 1, "cut_off": 1})


def test_pairs_are_taken_for_dpo(inspect):
    rows = [{"prompt": f"Q{n}", "chosen": "a long answer", "rejected": "no"} for n in range(10)]
    status, report = inspect([*rows, {"prompt": "Q", "chosen": "a", "rejected": "a"}], "--template", "qa")
    assert (status, report["method"], report["kept"]) == (0, "dpo", 10)
    assert report["examples"][0]["trained"] == [f" a long answer{END}", f" no{END}"]
    assert {problem["kind"] for problem in report["problems"]} == {"equal", "length_bias"}


def test_prompts_are_taken_for_grpo(inspect):
    _, report = inspect([{"prompt": "Write."}])
    (example,) = report["examples"]
    assert report["method"] == "grpo" and example["trained"] == []
    assert example["text"].endswith(f"user\nWrite.{END}\n<|im_start|>assistant\n")


def test_mapping_and_encoding(inspect):
    flags = ("--columns", "{prompt: en, completion: no}", "--encoding", "cp1252")
    _, report = inspect(["en;no", "blueberry;blåbær"], *flags, name="a.csv")
    assert report["examples"][0]["trained"] == [f"blåbær{END}"]
    assert list(report["encodings"].values()) == ["cp1252"]


@pytest.mark.parametrize("as_json", [True, False])
@pytest.mark.parametrize(("rows", "flags"), [([ROW], ["--max_length", "4"]), (["{"], []), ([], [])])
def test_nothing_to_train_on_is_an_error(inspect, rows, flags, as_json):
    status, report = inspect(rows, *flags, as_json=as_json)
    assert status == 1
    assert (report["kept"] == 0 and report["problems"][0]["error"]) if as_json else "would refuse" in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "dpo"], "DPO needs"),
        (["--method", "grpo", "--max_length", "9"], "--max_length has no effect"),
        (["--template", "chatlm"], "Did you mean 'chatml'"),
        (["--columns", "en"], "`columns` must be a mapping"),
        (["--show", "-1"], "--show"),
        (["--eval_split", "dev"], "without --eval_data"),
    ],
)
def test_mistakes(inspect, flags, message):
    status, output = inspect([ROW], *flags)
    assert status == 1 and message in output


def test_the_screen_colours_spans_and_shows_data_as_text(inspect, monkeypatch):
    rows = [{"question": "[red]a[/red] :smile: \x1b[2J", "answer": "42"}]
    _, plain = inspect(rows, as_json=False)
    assert "[red]a[/red] :smile: \\x1b[2J" in plain and f"⟦42{END}⟧" in plain and "\x1b" not in plain
    assert "█" in plain and "1 of 1 kept" in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert f"\x1b[32m⟦42{END}⟧\x1b[0m" in inspect(rows, as_json=False)[1]


def test_characters_that_reorder_the_screen_are_spelled_out():
    assert _text("a\u202eb\x1b").plain == "a\\u202eb\\x1b"
