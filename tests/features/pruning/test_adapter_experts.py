"""The experts of the `moe_block` component."""

import json
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from torch.nn.functional import silu
from torch.testing import assert_close

from morph_trl import MorphConfig, load_model
from morph_trl.cli.main import main
from morph_trl.features.pruning.masks import MASKS, expert_layers, set_masks
from tests.features.pruning.moe import logits
from tests.features.pruning.test_callback import Recording, build, kept, logged

WEIGHTS = "adapter_model.safetensors"


def config(*others):
    return MorphConfig(
        r=2, target_modules=["q_proj"], components={"moe_block": {"layers": [0, 1]}} | dict.fromkeys(others)
    )


@pytest.fixture
def adapter(tiny_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = load_model(tiny_dir)
    model = get_peft_model(model, config("scratchpad"))
    for layer in expert_layers(model):
        layer.experts.up.data.normal_(std=0.05)
    model.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    Path("rows.jsonl").write_text(
        '{"text": "three little cats said hello", "kind": "a"}\n{"text": "42", "kind": "b"}\n'
    )
    return "adapter"


def test_experts_and_prune_work_on_the_adapter_and_export_refuses_it(adapter, capsys):
    assert main(["experts", adapter, "--data", "rows.jsonl", "--by", "kind", "--json"]) == 0
    report, (model, tokenizer) = json.loads(capsys.readouterr().out), load_model(adapter)
    experts, sums = expert_layers(model)[1].experts, torch.zeros(8, 2)

    def count(_, args):
        for hidden, chosen, gates in zip(*args, strict=True):
            for expert, gate in zip(chosen, gates, strict=True):
                sums[expert] += torch.tensor(
                    [1, gate * (silu(experts.down[expert] @ hidden) @ experts.up[expert]).norm()]
                )

    with experts.register_forward_pre_hook(count), torch.no_grad():
        for text in ("three little cats said hello", "42"):
            model(input_ids=torch.tensor([tokenizer.encode(text + tokenizer.eos_token)]))
    saliency = (sums[:, 1] / sums[:, 0]).nan_to_num()
    assert report["layers"][1]["saliency"] == pytest.approx(saliency.tolist(), rel=1e-4)

    assert main(["prune", adapter, "--data", "rows.jsonl", "--keep", "0.5", "--output", "small"]) == 0
    chosen = json.loads(Path("small/morph_run.json").read_text())["kept_experts"]
    assert chosen[1] == sorted(saliency.topk(4).indices.tolist())
    Path("other.jsonl").write_text('{"text": "once upon a time"}')
    flags = ["--data", "rows.jsonl", "--held_out_data", "other.jsonl", "--keep", "0.5", "--criterion", "auto"]
    assert main(["prune", adapter, *flags, "--output", "auto"]) == 0
    ids = torch.tensor([tokenizer.encode("once upon a time" + tokenizer.eos_token)])
    before, after = (x(input_ids=ids).logits[0, :-1].log_softmax(1) for x in (model, load_model("auto")[0]))
    kl = json.loads(Path("auto/morph_run.json").read_text())["results"]["kl"]
    assert kl == pytest.approx((before.exp() * (before - after)).sum(1).mean().item(), rel=1e-2) and kl > 0
    set_masks(model, chosen)
    assert_close(logits(load_model("small")[0]), logits(model))
    assert Path("small", WEIGHTS).stat().st_size < 0.7 * Path(adapter, WEIGHTS).stat().st_size

    assert main(["prune", adapter, "--data", "rows.jsonl", "--heal", "--output", "no"]) == 1
    assert "not a `moe_block`" in capsys.readouterr().err
    assert main(["prune", adapter, "--data", "rows.jsonl", "--keep", "0.1", "--output", "no"]) == 1
    assert main(["export", adapter, "--output", "no"]) == 1
    errors = capsys.readouterr().err
    assert "fewer than the top-k" in errors and "moe_block, scratchpad" in errors and not Path("no").exists()


def test_checkpoints_keep_every_expert_and_the_result_does_not(tiny_dir, tmp_path):
    def run(**options):
        callback, settings = Recording(2, 0.5), {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}
        peft = config("scratchpad", "mod", "coordinator")
        torch.manual_seed(0)
        trainer = build("SFT", tiny_dir, tmp_path, peft=peft, callbacks=[callback], optim="adamw_torch", **settings)
        trainer.train(**options)
        return trainer, callback.seen

    (first, seen), (trainer, resumed) = run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_close((kept(trainer.model), resumed), (kept(first.model), seen))
    trainer.save_model()
    small = load_model(tmp_path)[0]
    assert expert_layers(small)[0].count == 4 and not (tmp_path / MASKS).exists()
    assert_close(logits(small), logits(trainer.model))
    assert (tmp_path / WEIGHTS).stat().st_size < (tmp_path / "checkpoint-3" / WEIGHTS).stat().st_size


def test_both_paths_count_a_scratchpad_alike(adapter):
    callbacks = {fast: Recording(1, 0.5) for fast in (True, False)}
    for fast, callback in callbacks.items():
        build("SFT", adapter, "out", callbacks=[callback], fast_path=fast, max_steps=1).train()
    assert_close(callbacks[True].seen, callbacks[False].seen, atol=1e-3, rtol=1e-4)


def test_the_reference_adapter_keeps_the_masks_that_it_started_with(adapter):
    model = load_model(adapter)[0]
    set_masks(model, [[0, 1, 2, 3], [4, 5, 6, 7]])
    model.save_pretrained(adapter)
    settings = {"precompute_ref_log_probs": False, "per_device_train_batch_size": 8, "learning_rate": 0.0}
    trainer = build("DPO", adapter, "out", keep=0.25, max_steps=2, **settings)
    trainer.train()
    policy, rewards = logged(trainer, "logps/chosen"), logged(trainer, "rewards/chosen")
    assert rewards[0] == pytest.approx(0, abs=1e-5) and abs(policy[1] - policy[0]) > 1e-3
    assert policy[1] - rewards[1] / trainer.beta == pytest.approx(policy[0], abs=1e-4)
    trainer.save_model()
    assert_close(logits(load_model("out")[0]), logits(trainer.model))
