"""`morph-trl copy`, and what the wheel holds for it."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

from morph_trl.cli.main import main
from morph_trl.pipeline.spec import read_pipeline

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_edit_to_a_copied_pipeline_counts_and_is_never_overwritten(capsys):
    assert main(["copy", "arithmetic"]) == main(["copy", "arithmetic"]) == 0
    recipe = capsys.readouterr().out.rpartition("morph-trl run ")[2].strip()
    stage = Path("recipes/arithmetic/sft.yaml")
    stage.write_text(edited := stage.read_text() + "seed: 7\n")
    assert read_pipeline(recipe, {}).steps[1].settings["seed"] == 7
    assert main(["copy", "cpu", "arithmetic"]) == 1 and "differs" in capsys.readouterr().err
    assert stage.read_text() == edited and not Path("accelerate_configs").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [("copy aritmetic", "Did you mean 'arithmetic'"), ("copy cpu --output file", "Cannot write")],
)
def test_mistakes(command, message, capsys):
    Path("file").touch()
    assert main(command.split()) == 1 and message in capsys.readouterr().err


def test_the_wheel_holds_the_package_and_copies_out_its_recipes_and_launch_configs():
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(Path.cwd()), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall("site")
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [file for top in ("morph_trl", "recipes", "accelerate_configs") for file in (ROOT / top).rglob("*.*")]
    sources = {file.relative_to(ROOT).as_posix() for file in files if "__pycache__" not in file.parts}
    assert names == {f"morph_trl/{name.removeprefix('morph_trl/')}" for name in sources} > {"morph_trl/py.typed"}
    assert "morph-trl = morph_trl.cli.main:main" in next(Path("site").glob("*/entry_points.txt")).read_text()

    Path("site/morph_trl/recipes/sft.py").write_text("the wheel's")
    command = [sys.executable, "-m", "morph_trl", "copy", "sft.py", "cpu", "arithmetic", "--output", "../mine"]
    subprocess.run(command, cwd="site", check=True, capture_output=True)
    assert Path("mine/recipes/sft.py").read_text() == "the wheel's"
    assert Path("mine/accelerate_configs/cpu.yaml").is_file() and Path("mine/recipes/arithmetic/dpo.yaml").is_file()
