"""What earlier releases wrote still opens, still resumes, and gives the values that it gave then."""

import json
import shutil
from pathlib import Path

import pytest

from tests.formats.make import measure, run

HERE = Path(__file__).parent
SETS = {file.parent.name: json.loads(file.read_text()) for file in sorted(HERE.glob("*/values.json"))}


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in SETS for name in SETS[group]])
def test_an_output_gives_its_values(group, name, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(HERE / group, tmp_path / group))
    known = SETS[group][name]
    if "command" in known:
        run(known["command"])
        assert f"Continuing from {name}/checkpoint-2" in caplog.text and "Redoing" not in caplog.text
    assert measure(name, **known["attached"]) == pytest.approx(known["logits"], abs=1e-4)


def test_the_values_would_show_a_part_that_is_lost():
    for values in SETS.values():
        logits = [known["logits"] for name, known in values.items() if name not in ("merged", "stopped")]
        assert all(a != pytest.approx(b, abs=1e-3) for n, a in enumerate(logits) for b in logits[:n])
