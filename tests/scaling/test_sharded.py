"""FSDP2 and DeepSpeed on two CPU ranks, against one process. They take minutes, so they run on request.

pip install deepspeed; MORPH_TRL_TEST_SHARDED=1 pytest tests/scaling/test_sharded.py
"""

import json
import os
from contextlib import chdir

import pytest
from torch.testing import assert_close

from tests.scaling.launching import launch, prepare, result
from tests.scaling.sharded import RUNS, SCENARIOS

pytestmark = pytest.mark.skipif(not os.environ.get("MORPH_TRL_TEST_SHARDED"), reason="set MORPH_TRL_TEST_SHARDED=1")
# name: (how it is launched, what the model is then wrapped in, the runs that it refuses)
LAUNCHES = {
    "fsdp2": (("ddp.yaml", "fsdp"), "FSDP", {"8bit_optim"}),
    "zero2": (("zero2.yaml", "deepspeed"), "DeepSpeedEngine", set()),
    "zero3": (("zero3.yaml", "deepspeed"), "DeepSpeedEngine", {"pruning", "4bit", "scratch"}),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("alone"))
    with chdir(folder / "one"):
        return {name: scenario() for name, scenario in SCENARIOS.items() if name != "grpo"}


@pytest.fixture(scope="module", params=LAUNCHES)
def sharded(request, tmp_path_factory):
    arguments, wrapper, refused = LAUNCHES[request.param]
    prepare(folder := tmp_path_factory.mktemp(request.param))
    return launch(folder, *arguments), wrapper, refused


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_update_of_one_process_or_is_refused(sharded, alone, name):
    ranks, wrapper, refused = sharded
    done = result(ranks[0], name)
    if name in refused:
        assert done["status"] == 1 and "does not work under" in done["err"] and not done["wrappers"]
        return
    assert done["status"] == 0, done["err"]
    assert [found.startswith(wrapper) for found in done["wrappers"]] == [True]
    if name == "grpo":
        assert any(weight.any() for key, weight in done["weights"].items() if "lora_B" in key)
    elif name == "8bit_optim":  # its blocks lie elsewhere in a shard
        assert done["logs"][1]["loss"] == pytest.approx(alone[name]["logs"][1]["loss"], abs=1e-3)
    else:
        assert_close(done["weights"], alone[name]["weights"], atol=1e-5, rtol=1e-4)
        assert done["masks"] == alone[name]["masks"]


def test_a_pipeline_evaluates_mines_and_prunes_whole_models_between_sharded_stages(sharded, alone):
    done, expected = result(sharded[0][0], "pipeline"), alone["pipeline"]
    assert_close(done["weights"], expected["weights"], atol=1e-5, rtol=1e-4)
    ours, theirs = (json.loads(side["out"])["stages"] for side in (done, expected))
    assert len(ours) == 5 and ours[2]["metrics"] == theirs[2]["metrics"]
