"""`experts`, `prune` and `export`."""

import json
from base64 import b64encode
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import pruning
from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.features.pruning.masks import MASKS, set_masks
from morph_trl.models.record import write_record
from morph_trl.pipeline.report import StageRecord, write_report
from tests.features.pruning.moe import FAMILIES, KEPT, TOKENS, by_hand, logits, rebuilt, save_moe
from tests.tiny import save_tiny, tiny_tokenizer

TEXTS = {"once upon a time she said hello": "en", "three little cats": "en", "猫が三匹いる": "日本語\x1b[2J"}


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("rows.jsonl", [{"text": text, "language": language} for text, language in TEXTS.items()])


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def encoded(texts=TEXTS):
    tokenizer = tiny_tokenizer()
    return [tokenizer.encode(text + tokenizer.eos_token) for text in texts]


def run(capsys, command):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def save_adapter(folder, base, masks=None, **options):
    model, tokenizer = load_model(base)
    model = get_peft_model(
        model, LoraConfig(r=2, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    )
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter) * parameter.requires_grad
    if masks:
        set_masks(model, masks)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_experts_by_a_column_and_in_the_report(capsys):
    assert main(["experts", save_moe("moe"), "--data", "rows.jsonl", "--by", "language"]) == 0
    shown = capsys.readouterr().out
    assert "日本語" in shown and "\x1b" not in shown and "output/experts/experts.png" in shown
    report, model = json.loads(Path("output/experts/experts.json").read_bytes()), load_model("moe")[0]
    english, everything = by_hand(model, encoded()[:2]), by_hand(model, encoded())
    assert report["labels"] == {"en": sum(map(len, encoded()[:2])), "日本語\x1b[2J": len(encoded()[2])}
    for layer, own, sums in zip(report["layers"], english, everything, strict=True):
        assert layer["token_share_by_label"]["en"] == pytest.approx((own[:, 0] / own[:, 0].sum()).tolist())
        assert layer["saliency"] == pytest.approx((sums[:, 2] / sums[:, 0]).nan_to_num().tolist(), rel=1e-4)
    write_report("report.html", "run", [StageRecord("look", "experts", picture="output/experts/experts.png")], {}, {})
    assert b64encode(Path("output/experts/experts.png").read_bytes()).decode() in Path("report.html").read_text()


def test_experts_with_a_task_uses_its_token_labels(capsys):
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": ["<vi>", "<ja>", "<en>"]})
    save_moe("moe", chat=False, vocab_size=len(tokenizer))
    tokenizer.save_pretrained("moe")
    write("train.jsonl", [{"en": f"{n} cats", "vi": f"{n} con mèo", "ja": f"猫が{n}匹"} for n in range(30)])
    report = run(capsys, "experts moe --task translation --data train.jsonl --limit 12")
    assert set(report["labels"]) == {"vi", "ja", "en", "special"} and report["labels"]["special"] == 4 * 12
    assert report["tokens"] == sum(report["labels"].values()) == sum(report["layers"][0]["tokens"]) / 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hello", "chosen": "cats", "rejected": "no"},
        {"prompt": "hello", "completion": "cats", "label": False},
        {"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "cats"}]},
        {"prompt": "hello there"},
    ],
)
def test_any_type_of_data_calibrates_and_leaves_the_tokenizer_alone(row, capsys):
    write("typed.jsonl", [row])
    facts = run(capsys, f"prune {save_moe('moe', chat=False)} --data typed.jsonl --max_length 2 --output small")
    assert (facts["rows"], facts["cut_rows"], facts["tokens"]) == (1, 1, 4 if "chosen" in row else 2)
    tokenizer = AutoTokenizer.from_pretrained("small")
    assert not tokenizer.chat_template and len(tokenizer) == len(tiny_tokenizer(chat=False))


@pytest.mark.parametrize("arch", FAMILIES)
def test_prune_writes_a_stock_model_of_the_most_salient_experts(arch, capsys):
    save_moe("moe", arch, torch.bfloat16)
    facts = run(capsys, "prune moe --data rows.jsonl --keep 0.5 --output small")
    model = AutoModelForCausalLM.from_pretrained("moe", dtype="float32")
    sums = by_hand(model, encoded())
    kept = (sums[..., 2] / sums[..., 0]).nan_to_num().topk(4).indices.sort().values.tolist()
    assert_close(logits(AutoModelForCausalLM.from_pretrained("small", dtype="float32")), logits(rebuilt(model, kept)))
    assert {tensor.dtype for tensor in load_file("small/model.safetensors").values()} == {torch.bfloat16}
    sizes = [Path(folder, "model.safetensors").stat().st_size for folder in ("moe", "small")]
    assert [facts["bytes_before"], facts["bytes_after"]] == sizes and sizes[1] < sizes[0]
    assert json.loads(Path("small/morph_run.json").read_text())["kept_experts"] == kept


def test_prune_merges_an_adapter_and_brings_no_masked_expert_back(capsys):
    save_adapter("adapter", save_moe("moe"), KEPT)
    run(capsys, "prune adapter --data rows.jsonl --keep 0.375 --criterion random --output small")
    kept = json.loads(Path("small/morph_run.json").read_text())["kept_experts"]
    assert all(len(now) == 3 and set(now) < set(before) for now, before in zip(kept, KEPT, strict=True))
    model = load_model("adapter")[0]
    set_masks(model, kept)
    assert_close(logits(AutoModelForCausalLM.from_pretrained("small")), logits(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ["mixtral", "granitemoe", "tied", "tied copy", "tied tokens"])
def test_export_gives_the_adapters_logits(arch, capsys):
    tied = {
        "tied": {"target_modules": ["q_proj", "lm_head"]},
        "tied copy": {"modules_to_save": ["lm_head"]},
        "tied tokens": {"trainable_token_indices": TOKENS[0].tolist()},
    }
    if arch in tied:
        save_adapter("adapter", save_tiny("base", tie_word_embeddings=True), **tied[arch])
    else:
        save_adapter("adapter", save_moe("base", arch), KEPT)
    facts = run(capsys, "export adapter --format merged --output merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert_close(logits(merged), logits(load_model("adapter")[0]), atol=1e-4, rtol=1e-4)
    assert facts["max_logit_difference"] < 1e-3 and not Path("merged", MASKS).exists()
    assert arch in tied or merged.config.num_local_experts == facts["experts_after"] == 4


def test_export_of_a_4_bit_run_prints_the_difference(capsys):
    save_adapter("adapter", save_tiny("base", hidden_size=64, intermediate_size=64, initializer_range=0.2))
    rounded = logits(load_model("adapter")[0])
    write_record(Path("adapter"), {"four_bit": {"quant_type": "nf4", "double": False}})
    assert main(["export", "adapter", "--output", "merged"]) == 0
    assert "on its 4-bit base" in capsys.readouterr().out
    merged, trained = logits(AutoModelForCausalLM.from_pretrained("merged")), logits(load_model("adapter")[0])
    assert (merged - trained).abs().max() < 0.1 * (rounded - trained).abs().max()
    assert "quantization_config" not in Path("merged/config.json").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("experts dense --data rows.jsonl", "has no experts"),
        ("prune dense --data rows.jsonl --output out", "has no experts"),
        ("prune moe --data rows.jsonl --keep 0.2 --output out", "fewer than the top-k"),
        ("prune moe --data rows.jsonl --keep 75 --output out", "at most 1"),
        ("prune moe --data rows.jsonl --output moe", "already holds files"),
        ("export moe --output rows.jsonl", "not a writable folder"),
        ("experts moe --data rows.jsonl --by langauge", "Did you mean 'language'"),
        ("experts moe --data rows.jsonl --limit 0", "`limit`"),
        ("experts moe --task arithmetic --skip_broken", "does not apply"),
        ("experts moe", "--data or --task"),
    ],
)
def test_mistakes_show_before_weights_are_read(command, message, capsys):
    for folder in (save_moe("moe"), save_tiny("dense")):
        Path(folder, "model.safetensors").unlink()
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_the_benchmark_checks_its_pruned_model():
    write("many.jsonl", [{"text": f"{n} little cats said hello"} for n in range(20)])
    flags = "--calibration many.jsonl --held_out many.jsonl --calibration_tokens 60 --output result.json"
    result = pruning.main(["--model", save_moe("moe", "granitemoe"), *flags.split()])
    assert result["calibration"]["documents"] + result["held_out"]["documents"] == 20
    check, found = result["stock_check"], result["held_out"]
    assert check["stock_perplexity"] == pytest.approx(check["our_perplexity"], rel=1e-4)
    expected = found["unhealed"]["perplexity"]["value"] / found["original"]["perplexity"]["value"]
    assert found["unhealed"]["ratio"]["value"] == pytest.approx(expected) and expected != 1
