import gc
import json
import os
import shutil
import signal
import tempfile

# Set before the libraries read them. Tiny models run faster on one thread.
CACHE = tempfile.mkdtemp(prefix="morph-trl-tests-")
os.environ.update(HF_DATASETS_CACHE=CACHE, HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
if shutil.which("nvidia-smi"):
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # the tests' batch sizes are for one device
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.tiny import DEVICE, save_tiny  # noqa: E402

if DEVICE.type != "cpu":
    from tests.devices import pytest_runtest_protocol  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_report_header():
    return f"device: {DEVICE}"


def pytest_collection_finish():
    gc.freeze()  # or every stage's collection walks all that the libraries have imported


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_dir(tmp_path_factory):
    """A folder with a tiny Llama and a tokenizer that has a chat template."""
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_base_dir(tmp_path_factory):
    """A folder with a tiny Llama and a tokenizer that has no chat template."""
    return save_tiny(tmp_path_factory.mktemp("tiny_base"), chat=False)


@pytest.fixture(scope="session")
def classifier(tiny_dir, tmp_path_factory):
    """A tiny model that has learned `jobs.labelled`, under a prompt pattern. Line 8 of its data is mislabelled."""
    from tests import jobs

    folder, rows = tmp_path_factory.mktemp("classifier"), jobs.labelled(150)
    rows[6]["category"] = "Refund"
    flags = ["--task", "classification", "--prompt_pattern", "Topic of: {text}", "--system_prompt", "Sort."]
    return jobs.train(tiny_dir, folder / "model", jobs.write(folder / "train.csv", rows), *flags)


@pytest.fixture(scope="session")
def extractor(tiny_dir, tmp_path_factory):
    """A tiny model that has learned `jobs.with_fields`."""
    from tests import jobs

    folder = tmp_path_factory.mktemp("extractor")
    data = jobs.write(folder / "train.jsonl", jobs.with_fields(150))
    return jobs.train(tiny_dir, folder / "model", data, "--task", "extraction", epochs=16)


@pytest.fixture
def run_json(capsys):
    """Runs a command with `--json`, and returns what it prints."""
    from morph_trl.cli.main import main

    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def error_of(capsys):
    """Runs a command that must fail, and returns its standard error."""
    from morph_trl.cli.main import main

    def run(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 1
        return capsys.readouterr().err

    return run
