import json

import datasets
import pytest

from benchmarks import preparation


def test_the_rows_are_seeded_and_distinct():
    rows = list(preparation.generate_rows(500))
    assert rows[:50] == list(preparation.generate_rows(50))
    assert len({row["prompt"][0]["content"] for row in rows}) == 500


def test_both_sides_are_timed_and_the_speedup_compares_rates(tiny_dir, monkeypatch, capsys):
    monkeypatch.setattr(preparation, "STOCK_ROWS", 10)
    monkeypatch.setattr(preparation, "MAX_WORKERS", 2)
    cache = datasets.config.HF_DATASETS_CACHE
    preparation.main(["--rows", "40", "--model", str(tiny_dir)])
    result = json.loads(capsys.readouterr().out)
    assert (result["rows"], result["stock_rows"]) == (40, 10) and result["stock_num_proc"] in (None, 2)
    assert result["speedup"] == pytest.approx(4 * result["stock_seconds"] / result["seconds"]) and result["speedup"]
    assert cache == datasets.config.HF_DATASETS_CACHE
