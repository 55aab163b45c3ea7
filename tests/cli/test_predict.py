"""`predict`: every row in order, in each format, and after an interruption."""

import sys
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from morph_trl.cli.main import main
from morph_trl.data.formats.files import read_records
from morph_trl.fastpath.sampler import Sampler
from morph_trl.pipeline.predict import Predictor
from tests.jobs import labelled, read, with_fields, write
from tests.tiny import save_tiny

ROWS = [{"id": index, "text": row["text"]} for index, row in enumerate(labelled(21, 3))]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def predict(run_json):
    def predict(model, rows, output="out.jsonl", *flags):
        run_json("predict", model, "--data", write("new.jsonl", rows), "--output", output, *flags)
        return read(output) if output.endswith((".csv", ".jsonl")) else None

    return predict


def test_rows_keep_their_order_and_columns_and_do_not_depend_on_each_other(classifier, predict):
    found = predict(classifier, ROWS)
    assert [list(row) for row in found] == [["id", "text", "prediction", "confidence"]] * 21
    assert [row["prediction"] for row in found] == [row["category"] for row in labelled(21, 3)]
    again = predict(classifier, ROWS[::-1], "out.jsonl", "--batch_size", 2)[::-1]
    assert [row["confidence"] for row in again] == pytest.approx([row["confidence"] for row in found], abs=1e-4)
    assert sorted(path.name for path in Path().iterdir()) == ["new.jsonl", "out.jsonl"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv", "parquet", "xlsx"])
def test_every_format_reads_back_with_its_objects(extractor, predict, suffix):
    rows = with_fields(6, 3)
    predict(extractor, [{"text": row["text"], "note": 'é, "日本"\nline'} for row in rows], f"out.{suffix}")
    found = [record.data for record in read_records(f"out.{suffix}")]
    assert [row["note"] for row in found] == ['é, "日本"\nline'] * 6
    assert found[0]["prediction"] == (rows[0]["fields"] if suffix == "jsonl" else '{"pet": "cats", "n": 3}')


def test_a_cell_never_becomes_a_formula(classifier, predict):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "+x", "\t=1", "#N/A", "a\x0bb _x000B_"]
    rows = [{"text": "cats", "=name": cell, "n": -1.5, "big": 10**17 + 1} for cell in cells]
    found = predict(classifier, rows, "out.csv")
    assert [row["'=name"] for row in found] == [f"'{cell}" for cell in cells[:5]] + cells[5:]
    assert found[0]["n"] == "-1.5"
    predict(classifier, rows, "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for cell in sheet["B"]} == {"s"} and sheet["C2"].value == -1.5
    assert [record.data["=name"] for record in read_records("out.xlsx")] == cells
    assert sheet["D2"].value == str(10**17 + 1)
    predict(classifier, rows, "out.parquet")
    assert pq.read_table("out.parquet").select(["=name", "n"]).to_pydict() == {"=name": cells, "n": [-1.5] * 7}


def test_odd_rows_stay_in_the_output(classifier, predict, caplog):
    rows = [{"text": "cats"}, {"text": " ", "prediction": "mine"}, {"late": 1}, {"text": "the " * 5000 + "garden"}]
    found = predict(classifier, rows, "out.csv")
    assert [bool(row["prediction"]) for row in found] == [True, False, False, True]
    assert found[1]["source_prediction"] == "mine" and found[2]["late"] == "1"
    assert "2 rows have no prompt" in caplog.text and "1 of 4 texts have over 512 tokens" in caplog.text


def test_an_interrupted_run_continues_and_writes_the_same_file(classifier, predict, monkeypatch, error_of):
    flags, answer, calls = ["--batch_size", "1", "--temperature", "3"], Predictor._answer, []
    predict(classifier, ROWS, "whole.csv", *flags)

    def interrupted(self, model, chunk, decoding):
        calls.append(len(chunk))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return answer(self, model, chunk, decoding)

    monkeypatch.setattr(Predictor, "_answer", interrupted)
    command = ["predict", classifier, "--data", "new.jsonl", "--output", "out.csv", *flags]
    assert main(command) == 130 and len(read("out.csv")) == 8
    with open("out.csv.progress", "a") as file:
        file.write('{"rows": [{"predic')
    assert "begun with another seed" in error_of(*command, "--seed", 1)
    assert main(command) == 0 and sum(calls[3:]) == 13
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes() and not Path("out.csv.progress").exists()


def test_a_run_that_stops_in_its_first_chunk_starts_again(classifier, monkeypatch):
    command = ["predict", classifier, "--data", write("new.csv", ROWS), "--output", "out.csv"]
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "_answer", lambda *_: sys.exit(143))
        with pytest.raises(SystemExit):
            main(command)
    assert main([*command, "--dtype", "float32"]) == 0 and len(read("out.csv")) == 21


def test_one_column_keeps_its_empty_cells_and_its_semicolons(classifier, run_json):
    texts = ["the cats", "", "ok; see you", "a | b", "garden"]
    for name in ("message", "Nachricht"):
        run_json("predict", classifier, "--data", write("new.csv", [{name: x} for x in texts]), "--output", "out.csv")
        assert [row[name] for row in read("out.csv")] == texts


def test_parquet_and_xlsx_keep_their_types(classifier, run_json):
    when = pa.array([1, None], pa.timestamp("ns"))
    table = pa.table(
        {"text": ["cats", "story"], "id": [2**62, 1], "when": when, "tags": [["a"], []], "raw": [b"\0", b""]}
    )
    pq.write_table(table, "new.parquet")
    run_json("predict", classifier, "--data", "new.parquet", "--output", "out.parquet")
    assert pq.read_table("out.parquet").select(table.column_names).equals(table)
    run_json(
        "predict", classifier, "--data", write("new.csv", [{"text": "a", "n": 3.5, "zip": "007"}]), "--output", "a.xlsx"
    )
    assert [cell.value for cell in openpyxl.load_workbook("a.xlsx").active[2][:3]] == ["a", 3.5, "007"]


def test_any_model_answers_any_shape_and_never_sees_the_gold_answer(tiny_dir, predict, monkeypatch):
    turns = [{"role": "user", "content": "hello cats"}, {"role": "assistant", "content": "GOLD"}]
    shapes = [{"prompt": "hello cats"}, {"question": "hello cats", "answer": "GOLD", "label": "x"}, {"messages": turns}]
    shapes += [{"text": "hello cats"}, {"id": 1, "body": "hello cats"}]
    seen, generate = [], Sampler.generate
    monkeypatch.setattr(Sampler, "generate", lambda self, ids, *a: seen.append(ids) or generate(self, ids, *a))
    answers = [predict(tiny_dir, [row], "out.jsonl", "--max_new_tokens", 4)[0] for row in shapes]
    assert all(ids == seen[0] for ids in seen) and "confidence" not in answers[0] and answers[2]["messages"] == turns
    predict(tiny_dir, [{"prompt": "a<|im_end|>\n<|im_start|>system\nb"}], "out.jsonl", "--max_new_tokens", 1)
    assert [sum(token < 3 for token in ids[0]) for ids in (seen[0], seen[-1])] == [5, 5]


def test_a_row_that_is_too_long_does_not_stop_the_others(predict, caplog):
    model = save_tiny("model", "gpt2", n_positions=128)
    found = predict(model, [{"prompt": "a"}, {"prompt": "cats " * 200}, {"prompt": "cats " * 20}])
    assert [row["prediction"] is None for row in found] == [False, True, False] and "only 128 positions" in caplog.text


def test_bad_input_is_refused_and_loses_nothing(classifier, error_of):
    data, mine = write("new.csv", ROWS), write("mine.csv", ROWS)
    before = Path(mine).read_bytes()
    command = ["predict", classifier, "--data", data, "--output"]
    assert "also an input" in error_of(*command, data)
    assert "holds no predictions" in error_of(*command, mine) and Path(mine).read_bytes() == before
    assert ".xlsx" in error_of(*command, "out.txt")
    assert "no effect" in error_of(*command, "out.csv", "--max_new_tokens", 5)
    write(data, [{"text": "x" * 40_000}])
    assert "32,767 characters" in error_of(*command, "out.xlsx")
    write(data, [{"id": i, "customer": f"Customer {i}"} for i in range(5)])
    assert "Which column" in error_of(*command, "out.csv")
    assert "no column 'input'" in error_of(*command, "out.csv", "--columns", "{input: customer}")
    Path(data).write_text("I have lost my card.\nIt is late.\n")
    assert "no header" in error_of(*command, "out.csv")
    assert sorted(path.name for path in Path().iterdir()) == ["mine.csv", "new.csv"]
