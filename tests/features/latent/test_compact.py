from random import Random

import pytest
import torch

from morph_trl.fastpath import projection
from morph_trl.fastpath.direct import DirectBackbone
from morph_trl.features.latent.compact import Compact
from morph_trl.features.latent.scoring import score_answers
from tests.fastpath.models import varied_model
from tests.features.latent.plain import batch_of, plain_log_prob, with_loop
from tests.features.latent.test_loop import adapted, gradients


@pytest.mark.parametrize("seed", range(30))
def test_each_distinct_prefix_is_computed_once_and_padding_never(seed):
    rng = Random(seed)
    rows = [[rng.choice([5, 6]) for _ in range(rng.randint(1, 6))] for _ in range(rng.randint(1, 8))]
    ids, real, _ = batch_of(rows, [[]] * len(rows), left=rng.randint(0, 2), right=rng.randint(0, 2))
    prefixes = [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    for shared, count in ((True, len(set(prefixes))), (False, len(prefixes))):
        compact = Compact.of(ids, real, shared, torch.float32)
        assert len(compact.places) == count == len(set(zip(compact.sources[real].tolist(), prefixes, strict=True)))
        assert torch.equal(compact.spread(compact.gather(ids))[real], ids[real])


@pytest.mark.parametrize("arch", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize("variant", ["", "checkpointing", "bottleneck", "bf16"])
def test_lora_trains_on_the_direct_layers_with_the_plain_gradients(arch, variant, monkeypatch):
    prompts, answers = [[5, 6, 7, 8, 9], [5, 6, 10], [5, 6, 10], [5]], [[20, 21], [22, 23, 24], [22], [25]]
    with_loop(model := adapted(lm := varied_model(arch)), bottleneck=variant == "bottleneck")
    expected = -sum(plain_log_prob(model, *row) for row in zip(prompts, answers, strict=True)) / 7
    wanted = torch.cat([x.flatten() for x in gradients(model, expected)])
    if variant == "checkpointing":
        lm.activation_checkpointing_enable()
    widths, joined, run, join = [], [], DirectBackbone.from_embeddings, projection._joined
    monkeypatch.setattr(
        DirectBackbone, "from_embeddings", lambda s, x, *a, **k: widths.append(x.shape[:2]) or run(s, x, *a, **k)
    )
    monkeypatch.setattr(projection, "_joined", lambda x, dtype: joined.append(x[0].requires_grad) or join(x, dtype))
    with torch.autocast("cpu", enabled=variant == "bf16"):
        loss = score_answers(lm.train(), *batch_of(prompts, answers)).loss
    found = torch.cat([x.flatten() for x in gradients(model, loss)])
    assert joined.count(False) == 4 * lm.config.num_hidden_layers  # once for all five passes, and both directions
    assert [widths[0], widths[-1]] == ([(1, 64)] * 2 if variant == "bf16" else [(1, 6), (1, 7)])
    tolerance = 0.3 if variant == "bf16" else 1e-4  # as in `morph-trl doctor`
    torch.testing.assert_close(loss, expected, rtol=tolerance / 10, atol=0)
    assert (found - wanted).norm() < tolerance * wanted.norm()
