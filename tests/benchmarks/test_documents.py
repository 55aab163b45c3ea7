"""The benchmark of `document_module`, and with it the bundled recipe, on tiny models."""

import json

from benchmarks import documents
from tests.manuals import THINGS, fact, save_encoder, write_rows


def test_it_splits_by_passage_and_ranking_beats_truncation(tiny_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "TIGHT_BUDGET", 32)
    rows = [
        {"context": fact(thing, first), "question": f"{THINGS[thing]}?", "answer": str(first + thing)}
        for first in (20, 40)
        for thing in range(12)
    ]
    options = {"document_module": {"encoder": save_encoder(tmp_path / "encoder"), "budget": 48, "part_tokens": 8}}
    flags = ["--model", tiny_dir, "--folder", str(tmp_path), "--document_tokens", "90", "--answers", "3"]
    source = write_rows(tmp_path / "source.jsonl", rows)
    documents.main([source, *flags, "--max_steps", "1", "--components", json.dumps(options)])

    results = json.loads((tmp_path / "results.json").read_text())
    assert min(results["document_tokens"].values()) >= 90
    assert fact(3, 20) in (tmp_path / "train_1.md").read_text() and " is 2" not in (tmp_path / "test_1.md").read_text()
    kept = {arm: own["metrics"]["in_its_own_passage"]["value"] for arm, own in results["budget_48"]["arms"].items()}
    assert kept["trained"] == kept["untrained"] == 1 and 0 < kept["truncated"] < 0.5
    assert results["answers"]["questions"] == 3 and len(results["answers"]["arms"]) == 3
