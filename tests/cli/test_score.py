import json
import subprocess
import sys

import pytest

from morph_trl.cli.main import main
from tests.tiny import SHARED, needs_shared


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_samples_of_a_prompt_are_grouped_and_every_row_is_saved(tmp_path, capsys):
    answers = {"#### 4": ["4", 4.0, "5"], "#### 7": ["7", "8", "8"], "": ["1", "1", "1"]}
    rows = [
        {"question": f"q{gold}", "answer": gold, "completion": t[i], "id": i}
        for i in range(3)
        for gold, t in answers.items()
    ]
    output = tmp_path / "scored.jsonl"
    assert (
        main(["score", write(tmp_path / "in.jsonl", rows), "--task", "gsm8k", "--output", str(output), "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["n"], result["prompts"], result["unjudged"]) == (9, 3, 3)
    assert [result["metrics"][name]["value"] for name in ("accuracy", "pass@3", "majority_vote")] == [0.5, 1, 0.5]
    saved = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["score"] for row in saved] == [1, 1, None, 1, 0, None, 0, 0, None]
    assert [row["id"] for row in saved] == [row["id"] for row in rows]


def test_a_table_with_another_column_and_task_options(tmp_path, capsys):
    (tmp_path / "in.csv").write_text('words,My Story,finished\n"frog, moon",frog frog frog frog,true\n')
    flags = ["--task", "stories", "--column", "My Story", "--task_options", '{"reward": "v1"}']
    assert main(["score", str(tmp_path / "in.csv"), *flags]) == 0
    values = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines())
    assert values.items() >= {"hit_rate": "0.500", "mentions": "2.000", "finished": "1.000", "reward": "0.700"}.items()


@pytest.mark.parametrize(
    "rows, message",
    [
        ([{"answer": "1", "completion": "1"}, {"answer": "1"}], "line 2: There is no column 'completion'"),
        ([{"completion": "1"}], "line 1: The gsm8k task needs the column 'answer'"),
        ([{"answer": "", "completion": "1"}], "could judge no row"),
        ([], "in.jsonl"),
    ],
)
def test_a_bad_file_leaves_the_output_alone(rows, message, tmp_path, capsys):
    (output := tmp_path / "old.jsonl").write_text("old")
    assert main(["score", write(tmp_path / "in.jsonl", rows), "--task", "gsm8k", "--output", str(output)]) == 1
    assert message in capsys.readouterr().err and output.read_text() == "old"


def test_torch_is_not_imported(tmp_path):
    file = write(tmp_path / "in.jsonl", [{"answer": "1", "completion": "1"}])
    code = "import sys; from morph_trl.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "score", file, "--task", "gsm8k"], check=True)


@needs_shared
def test_gsm8k_scores_are_the_publishers_labels(capsys):
    file = SHARED / "gsm8k" / "scored.jsonl"
    labels = [json.loads(line)["correct"] for line in file.read_bytes().splitlines()]
    assert main(["score", str(file), "--task", "gsm8k", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["n"], result["prompts"]) == (4000, 1000)
    assert result["metrics"]["accuracy"]["value"] == sum(labels) / 4000
    assert result["metrics"]["pass@4"]["value"] == sum(any(labels[i : i + 4]) for i in range(0, 4000, 4)) / 1000


@pytest.mark.parametrize(
    "own, kept",
    [
        ({"completion": "old", "score": 5}, {"gold": "old", "source_score": 5}),
        ({"completion": "old", "gold": "4"}, {"source_completion": "old", "gold": "4"}),
        ({"score": 5, "source_score": 6}, {"source_source_score": 5, "source_score": 6}),
    ],
)
def test_the_output_keeps_the_files_own_columns(own, kept, tmp_path):
    file, output = write(tmp_path / "in.jsonl", [{"answer": "4", "reply": "4"} | own]), tmp_path / "out.jsonl"
    assert main(["score", file, "--task", "gsm8k", "--column", "reply", "--output", str(output)]) == 0
    saved, expected = json.loads(output.read_text()), kept | {"completion": "4", "reply": "4", "score": 1}
    assert {name: saved[name] for name in expected} == expected
