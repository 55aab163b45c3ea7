"""`prune`'s criteria, healing and cost, against stock Transformers on the model that it writes."""

import json
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from morph_trl.cli.main import main
from morph_trl.export.merge import Saved
from morph_trl.features.pruning import one_shot
from morph_trl.features.pruning.layers import StreamedLayers
from tests.features.pruning.moe import FAMILIES, KEPT, by_hand, fused, logits, moe, rebuilt, save_moe
from tests.features.pruning.test_commands import encoded, run, save_adapter, write
from tests.tiny import tiny_tokenizer

SENTENCE = "once upon a time she said hello three little cats and then the end of it all was near"


def texts(count, seed=0):
    rng = Random(seed)
    return [" ".join(rng.choices(SENTENCE.split(), k=rng.randint(3, 12))) for _ in range(count)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, own in (("rows.jsonl", texts(40)), ("other.jsonl", texts(12, 1))):
        write(name, [{"text": text} for text in own])


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def kept_in(folder):
    return json.loads(Path(folder, "morph_run.json").read_text())["kept_experts"]


@torch.no_grad()
def plain_cost(original, pruned, documents):
    before, after = (
        torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in documents]).log_softmax(1)
        for model in (original, pruned)
    )
    targets = torch.tensor([token for ids in documents for token in ids[1:]])[:, None]
    return {
        "held_out_tokens": len(targets),
        "kl": (before.exp() * (before - after)).sum(1).mean().item(),
        "perplexity_before": (-before.gather(1, targets)).mean().exp().item(),
        "perplexity_after": (-after.gather(1, targets)).mean().exp().item(),
    }


@pytest.mark.parametrize(
    ("arch", "settings"),
    [(arch, {}) for arch in FAMILIES]
    + [
        ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [0]}),
        ("mixtral", {"sliding_window": 3, "tie_word_embeddings": True}),
        ("granitemoe", {"residual_multiplier": 0.3, "embedding_multiplier": 4.0, "logits_scaling": 2.0}),
    ],
)
def test_healing_lowers_the_kl_and_the_cost_is_that_of_the_written_model(arch, settings, capsys):
    save_moe("moe", arch, **settings)
    facts = run(
        capsys,
        "prune moe --data rows.jsonl --held_out_data other.jsonl --keep 0.5 --heal --heal_epochs 20 --output small",
    )
    original, held_out = stock("moe"), encoded(texts(12, 1))
    expected = plain_cost(original, stock("small"), held_out)
    assert {name: facts[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    kept = [[]] * ("mlp_only_layers" in settings) + kept_in("small")
    unhealed = plain_cost(original, rebuilt(original, kept), held_out)
    assert facts["kl_unhealed"] == pytest.approx(unhealed["kl"], rel=1e-3) and facts["kl"] < 0.9 * unhealed["kl"]
    assert facts["kl_low"] < facts["kl"] < facts["kl_high"]
    assert (facts["experts_before"], facts["experts_after"], facts["rows"]) == (8, 4, 40)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("moe", "small"))
    outside = [name for name in before if "_moe." not in name and ".mlp." not in name]
    assert after.keys() <= before.keys() and all(torch.equal(before[name], after[name]) for name in outside)


def test_contribution_is_the_summed_gate_times_norm(capsys):
    flags = "--held_out_data other.jsonl --criterion contribution --output small"
    run(
        capsys,
        f"prune {save_moe('moe')} --data rows.jsonl --keep 0.5 {flags}",
    )
    assert kept_in("small") == by_hand(stock("moe"), encoded(texts(40)))[..., 2].topk(4).indices.sort().values.tolist()


@pytest.mark.parametrize("arch", ["mixtral", "granitemoe"])
@torch.no_grad()
def test_reconstruction_removes_the_expert_whose_loss_changes_the_layer_least(arch, capsys):
    flags = "--held_out_data other.jsonl --keep 0.625 --criterion reconstruction --output small"
    run(capsys, f"prune {save_moe('moe', arch, num_hidden_layers=1)} --data rows.jsonl {flags}")
    original, documents = stock("moe"), encoded(texts(40))

    def states(model, norm):
        seen = []
        with model.get_submodule(norm).register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
            for ids in documents:
                model(torch.tensor([ids]))
        return torch.cat(seen)

    before, after = (states(original, x) for x in ("model.layers.0.post_attention_layernorm", "model.norm"))
    size, kept = torch.maximum(before.norm(dim=1), after.norm(dim=1))[:, None], list(range(8))
    while len(kept) > 5:
        choices = [[other for other in kept if other != expert] for expert in kept]
        kept = min(
            choices, key=lambda x: ((states(rebuilt(original, [x]), "model.norm") - after) / size).square().sum()
        )
    assert kept_in("small") == [kept]


def test_auto_keeps_the_criterion_with_the_lowest_kl_and_says_so(capsys):
    assert main(f"prune {save_moe('moe')} --data rows.jsonl --keep 0.5 --criterion auto --output small".split()) == 0
    facts, shown = json.loads(Path("small/morph_run.json").read_text())["results"], capsys.readouterr().out
    tried = {name: facts[f"trial_kl_{name}"] for name in ("saliency", "frequency", "contribution", "reconstruction")}
    assert len(set(tried.values())) > 1 and tried[facts["criterion"]] == min(tried.values())
    assert f"Chose by {facts['criterion']}" in shown and "KL from the original" in shown and "a second" in shown


@pytest.mark.parametrize(
    ("flags", "rows", "measured"),
    [("--limit 20", 20, 20), ("", 40, 4), ("--limit 38", 38, 4), ("--heal", 36, 4), ("--heal --limit 30", 30, 10)],
)
def test_the_cost_is_measured_on_rows_that_its_choice_has_not_seen(flags, rows, measured, capsys, monkeypatch):
    found, read = [], one_shot._read_text
    monkeypatch.setattr(one_shot, "_read_text", lambda *a, **k: found.append(read(*a, **k)) or found[0])
    facts = run(capsys, f"prune {save_moe('moe')} --data rows.jsonl --keep 0.5 --output small {flags}")
    seen, held_out = found[0].rehearsal or found[0].calibration, found[0].held_out
    assert (facts["rows"], len(held_out)) == (rows, measured)
    assert sorted(seen + held_out) == sorted(encoded(texts(40)))
    if not facts["healed"]:
        sums = by_hand(original := stock("moe"), seen)
        kept = (sums[..., 2] / sums[..., 0]).nan_to_num().topk(4).indices.sort().values.tolist()
        assert facts["kl"] == pytest.approx(plain_cost(original, rebuilt(original, kept), held_out)["kl"], rel=1e-3)


def test_shards_are_read_a_layer_at_a_time_and_heal_as_a_model_in_memory_does(capsys, monkeypatch):
    moe(tokenizer=(tokenizer := tiny_tokenizer())).save_pretrained("moe", max_shard_size="20KB")
    tokenizer.save_pretrained("moe")
    layers = StreamedLayers(Saved.at("moe"), Path())
    for index in (0, 1):
        with layers.loaded(index):
            assert [not module.down_proj.is_meta for module in fused(layers.lm)] == [index == 0, index == 1]
    run(capsys, "prune moe --data rows.jsonl --keep 0.5 --heal --output streamed")
    monkeypatch.setattr(one_shot, "can_stream", lambda saved: False)
    run(capsys, "prune moe --data rows.jsonl --keep 0.5 --heal --output whole")
    assert_close(*(load_file(f"{folder}/model.safetensors") for folder in ("streamed", "whole")))
    assert {path.name for path in Path().iterdir()} == {"moe", "streamed", "whole", "rows.jsonl", "other.jsonl"}


def test_an_adapter_with_masks_is_healed_against_itself(capsys):
    save_adapter("adapter", save_moe("moe"), KEPT)
    run(capsys, "export adapter --output merged")
    facts = run(
        capsys, "prune adapter --data rows.jsonl --held_out_data other.jsonl --keep 0.375 --heal --output small"
    )
    expected = plain_cost(stock("merged"), stock("small"), encoded(texts(12, 1)))
    assert facts["kl"] == pytest.approx(expected["kl"], rel=1e-3)
    assert all(set(now) < set(before) for now, before in zip(kept_in("small"), KEPT, strict=True))


def test_held_out_rows_are_read_as_the_others(capsys):
    for name, own in (("a.jsonl", texts(40)), ("b.jsonl", texts(12, 1))):
        write(name, [{"body": text} for text in own])
    columns = '{"text":"body"}'
    facts = run(
        capsys, f"prune {save_moe('moe')} --data a.jsonl --columns {columns} --held_out_data b.jsonl --output b"
    )
    assert facts["held_out_tokens"] == sum(len(ids) - 1 for ids in encoded(texts(12, 1)))


def test_a_router_that_picks_one_expert_is_not_moved_by_rounding_error(capsys):
    run(capsys, f"prune {save_moe('moe', num_experts_per_tok=1)} --data rows.jsonl --keep 0.5 --heal --output small")
    before, after = (stock(folder).model.layers[1].mlp.gate.weight for folder in ("moe", "small"))
    assert after.equal(before[kept_in("small")[1]])


def test_keeping_every_expert_changes_nothing(capsys):
    facts = run(capsys, f"prune {save_moe('moe')} --data rows.jsonl --keep 1 --heal --output same")
    assert facts["kl"] < 1e-6 and not facts["healed"] and torch.equal(logits(stock("same")), logits(stock("moe")))


def test_too_little_text_is_said_to_be(capsys, caplog):
    write("one.jsonl", [{"text": "a"}])
    facts = run(capsys, f"prune {save_moe('moe')} --data one.jsonl --output small")
    assert facts["unreached_experts"] == (by_hand(stock("moe"), encoded(["a"]))[..., 0] == 0).sum() > 0
    assert "got no token" in caplog.text and "cannot be measured" in caplog.text and "kl" not in facts
    assert main(["prune", "moe", "--data", "one.jsonl", "--heal", "--output", "healed"]) == 1
    assert "`auto` needs more rows" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--heal_epochs 3", "--heal --heal_epochs 0", "--held_out_data missing.jsonl"])
def test_a_bad_option_is_named_before_weights_are_read(flags, capsys):
    Path(save_moe("moe"), "model.safetensors").unlink()
    assert main(f"prune moe --data rows.jsonl --output out {flags}".split()) == 1
    assert ("missing.jsonl" if "held" in flags else "`heal_epochs`") in capsys.readouterr().err
