"""`export`, `prune` and `score`: beside another writer, on a full disk, when interrupted, and with `~` in paths."""

import json
import os
import re
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from transformers import PreTrainedModel

from morph_trl.cli.main import main
from morph_trl.features.pruning import one_shot
from morph_trl.models import loading
from tests.export.test_export import CONVERTER
from tests.tiny import save_tiny

WRITERS = {
    "export": "export model",
    "prune": "prune model --data rows.jsonl --keep 0.5",
    "gguf": "export model --format gguf --llama_cpp convert.py",
}
SCORE = "score answers.jsonl --task gsm8k"
each_writer = pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)


@pytest.fixture(autouse=True)
def files(folder):
    save_tiny("model", "mixtral")
    row = {"text": "three little cats " * 300, "completion": "#### 3", "answer": "3"}
    Path("rows.jsonl").write_text(json.dumps({"text": row["text"]}) + "\n")
    Path("answers.jsonl").write_text(json.dumps(row) + "\n")
    Path("convert.py").write_text(CONVERTER)


def run(command, output="out"):
    return main([*command.split(), f"--output={output}"])


def contents(folder="out"):
    return {file.name: file.is_file() and file.read_bytes() for file in Path(folder).iterdir()}


@contextmanager
def after(owner, name, action):
    """Do `action` once, after the first call of `owner.name`."""
    original, actions = getattr(owner, name), [action]

    def wrapped(*args, **kwargs):
        result = original(*args, **kwargs)
        if actions:
            actions.pop()()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wrapped)
        yield
    assert not actions


@each_writer
def test_of_two_writers_the_second_is_refused(command, capsys):
    inner = []
    with after(PreTrainedModel, "save_pretrained", lambda: inner.append(run(command))):
        assert run(command) == 0
    assert inner == [1] and "Another run is using out" in capsys.readouterr().err

    opening = (one_shot, "open_pruner") if command.startswith("prune") else (loading, "load_model")
    with after(*opening, lambda: inner.append((run(command, "raced"), contents("raced")))):
        assert run(f"{command} --dtype float16", "raced") == 1
    assert inner[1] == (0, contents("raced")) and "already holds files" in capsys.readouterr().err


@each_writer
def test_what_a_killed_writer_left_is_deleted_by_the_next(command):
    # A copy of the folder in mid-write is what SIGKILL leaves: a draft, and a lock file that nobody holds.
    with after(PreTrainedModel, "save_pretrained", lambda: shutil.copytree("out", "killed")):
        assert run(command) == 0
    assert list(Path("killed").rglob("*.safetensors")) and all(name.startswith("_") for name in contents("killed"))
    assert run(command, "killed") == 0 and contents("killed").keys() == contents().keys()
    assert not any(name.startswith("_") for name in contents())


@each_writer
def test_a_signal_leaves_nothing_and_gives_no_traceback(command, capsys):
    with after(PreTrainedModel, "save_pretrained", lambda: signal.raise_signal(signal.SIGINT)):
        assert run(command) == 130
    assert "Interrupted" in capsys.readouterr().err and not contents()
    terminate = after(PreTrainedModel, "save_pretrained", lambda: signal.raise_signal(signal.SIGTERM))
    with terminate, pytest.raises(SystemExit, match="143"):
        run(command)
    assert not contents()


def test_ctrl_c_in_score_keeps_the_earlier_output():
    Path("out").write_text("earlier")
    with after(os, "fsync", lambda: signal.raise_signal(signal.SIGINT)):
        assert run(SCORE) == 130
    assert Path("out").read_text() == "earlier" and not list(Path().glob("_*"))


@pytest.mark.parametrize("command", [*WRITERS.values(), SCORE], ids=[*WRITERS, "score"])
def test_a_full_disk_is_named_and_leaves_nothing(command, capsys):
    assert run(command, "first") == 0  # which fills the data's cache
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        status = run(command, "full/out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    last = capsys.readouterr().err.splitlines()[-1]
    assert status == 1 and last.startswith("error: The disk is full") and "full/out." in last
    assert not [path for path in Path("full").rglob("*") if path.name != "out"]


@pytest.mark.parametrize("command", [*WRITERS.values(), SCORE], ids=[*WRITERS, "score"])
def test_a_tilde_is_the_home_folder(command, monkeypatch):
    monkeypatch.setenv("HOME", home := os.getcwd())
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    command = re.sub(r" (model|\w+\.jsonl|convert\.py)", r" ~/\1", command)
    assert run(command, "~/out") == 0 and Path(home, "out").exists() and not os.listdir()


def test_an_output_named_like_a_file_never_becomes_a_folder(capsys):
    assert run("export model --llama_cpp convert.py", "model.gguf") == 0 and Path("model.gguf").is_file()
    for command, name in [
        ("export model --format merged", "a.gguf"),
        ("export model", "a.safetensors"),
        (WRITERS["prune"], "a.GGUF"),
    ]:
        assert run(command, name) == 1 and "named like a file" in capsys.readouterr().err and not Path(name).exists()


def test_a_link_to_an_absent_drive_is_refused(capsys):
    Path("drive").symlink_to("unmounted")
    assert run("export model", "drive/out") == 1 and "drive is not a writable folder" in capsys.readouterr().err
