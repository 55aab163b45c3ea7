"""The closing lines of a run."""

import re

from morph_trl.features.components.active import active_components
from morph_trl.features.components.costs import cost_lines
from tests.features.components.models import fresh, with_static_mod
from tests.features.components.test_contract import logits
from tests.manuals import save_encoder


def test_each_component_has_its_parameters_and_the_model_is_left_as_it_was():
    model = with_static_mod(["scratchpad"])
    before = logits(model, [5, 6, 7])
    _, scratchpad, mod = cost_lines(model, active_components(model))
    assert re.fullmatch(rf"  scratchpad: {4 * model.config.hidden_size} parameters, [\d.]+ ms \([\d.]+%\)", scratchpad)
    assert mod.startswith("  mod: 0 parameters") and mod.endswith("and skips 2 sublayers")
    assert logits(model, [5, 6, 7]).equal(before)


def test_a_component_with_an_encoder_is_not_called_free(tmp_path):
    model = fresh(["document_module"], document_module={"encoder": save_encoder(tmp_path)})
    assert cost_lines(model, active_components(model))[1].endswith("and an encoder, which is not timed")
