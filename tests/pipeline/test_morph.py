"""`recipes/morph.py`, and the option `components` of the other recipes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from morph_trl import load_model, read_dataset
from morph_trl.cli.main import main
from morph_trl.features.components import component_names
from morph_trl.features.components import recipe as morph
from morph_trl.features.components.recipe import morph_stage
from morph_trl.features.components.registry import COMPONENTS, FOR_TEXT, RECOMMENDED
from morph_trl.features.components.stage import parse_components
from morph_trl.models.loading import load_tokenizer
from morph_trl.models.saved import saved_components, saved_record
from morph_trl.pipeline import stage
from morph_trl.pipeline.inputs import gather_inputs
from morph_trl.utils.errors import MorphError
from tests.tiny import SHARED, needs_shared, save_tiny

ROOT = Path(__file__).parents[2]
HELPFUL = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
FILES = {
    "alpaca": [{"instruction": f"Say {n}", "output": str(n)} for n in range(4)],
    "chats": [{"messages": [{"role": r, "content": f"{r} 1"} for r in ("system", "user", "assistant")]}],
    "labelled": [{"prompt": f"{n} + 1?", "completion": str(n + n % 2), "label": n % 2 == 1} for n in range(4)],
    "skills": [{"input": "Hello", "output": answer, "skill_token": answer} for answer in ("<a>", "<b>")],
}


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("datasets").mkdir()
    for name, rows in FILES.items():
        write(f"datasets/{name}.jsonl", rows)
    write("pairs.jsonl", [{"prompt": f"{n}?", "chosen": str(n + 1), "rejected": str(n)} for n in range(8)])


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(stage, "build_trainer", lambda *_: pytest.fail("loaded weights"))


def test_the_defaults_on_a_gpu_and_without_one(monkeypatch, caplog):
    monkeypatch.setattr(morph, "pick_device", lambda _: torch.device("cpu"))
    plain = morph_stage([])
    assert not plain.model.load_in_4bit and plain.args.optim == "adamw_torch"
    assert "4-bit loading and the 8-bit optimizer are off" in caplog.text
    monkeypatch.setattr(morph, "pick_device", lambda _: torch.device("cuda"))
    assert not morph_stage(["--use_peft", "false", "--no-components"]).model.load_in_4bit
    made = morph_stage([])
    found = vars(made.args) | vars(made.model) | vars(made.data)
    expected = {
        "output_dir": "./output/morph-model",
        "model_name_or_path": "Qwen/Qwen2.5-1.5B-Instruct",
        "dataset_name": "./datasets",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 8,
        "learning_rate": 2e-4,
        "max_length": 8192,
        "prune_every": 500,
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "use_bnb_nested_quant": True,
        "activation_checkpointing": True,
        "optim": "paged_adamw_8bit",
        "warmup_steps": 50,
        "logging_steps": 10,
        "save_strategy": "steps",
        "save_steps": 500,
        "save_total_limit": 2,
    }
    assert {name: found[name] for name in expected} == expected
    assert list(made.components) == list(COMPONENTS) and made.components["mod"].weight == morph.MOD_SPARSITY == 0.01
    off = morph_stage(["--no-4bit", "--no-8bit-optim", "--no-components", "--prune-every", "5"])
    assert not (off.model.load_in_4bit or off.components or off.model.prune_every) and off.args.optim == "adamw_torch"


def test_flags_override_the_yaml_in_either_spelling():
    Path("c.yaml").write_text(
        "epochs: 5\ngrad-accum: 2\nlearning_rate: 1e-3\nmod_sparsity: 0.5\nmax_steps: 7\nbatch: 9"
    )
    made = morph_stage(
        [
            "--config",
            "c.yaml",
            "--lr",
            "3e-4",
            "--per_device_train_batch_size",
            "1",
            "--max-len",
            "99",
            "--max_rows",
            "6",
        ]
    )
    args = made.args
    assert (args.num_train_epochs, args.gradient_accumulation_steps, args.max_steps) == (5, 2, 7)
    assert (args.learning_rate, args.per_device_train_batch_size, args.max_length) == (3e-4, 1, 99)
    assert made.components["mod"].weight == 0.5 and made.data.max_rows == 6
    assert morph_stage(["--task", "arithmetic"]).data.dataset_name is None


def test_a_mixed_folder_trains_every_component_prunes_and_resumes(tiny_dir, caplog):
    command = f"morph --base {tiny_dir} --output a --batch 4 --grad-accum 1 --max_steps 3 --prune-every 1".split()
    assert main([*command, "--save_steps", "2", "--warmup_steps", "0"]) == 0
    assert caplog.text.index("need `morph_trl` to run") < caplog.text.index("Trainable parameters: lora")
    model, tokenizer = load_model("a")
    assert component_names(model) == list(FOR_TEXT)
    assert saved_components("a")["moe_block"].experts == 6
    assert saved_components("a")["skill_module"].skills == ("<a>", "<b>")
    assert saved_record("a")["trainable_parameters"].keys() == {"lora", *FOR_TEXT}
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False).startswith(HELPFUL)

    assert main(command) == 1  # the folder is taken
    shutil.copytree("a/checkpoint-2", "b/checkpoint-2")
    assert main([*command, "--warmup_steps", "0", "--output", "b", "--resume_from_checkpoint", "true"]) == 0
    torch.testing.assert_close(*(load_file(f"{name}/adapter_model.safetensors") for name in "ab"))


def test_each_row_gets_one_system_message_and_keeps_its_own_label(tiny_base_dir):
    from morph_trl.data.prepare import prepare
    from morph_trl.data.settings import Settings

    tokenizer = load_tokenizer(tiny_base_dir)
    inputs = gather_inputs(morph_stage(["--base", tiny_base_dir]), tokenizer, {})
    assert inputs.train["label"][:] == [None] * 5 + [False, True] * 2 + [None] * 2
    for streaming in (False, True):
        assert [row["label"] for row in read_dataset("datasets", streaming=streaming)] == inputs.train["label"][:]
    assert inputs.template == "chatml" and "added to the vocabulary: <|im_start|>" in inputs.report
    texts = tokenizer.batch_decode(prepare(inputs.train, tokenizer, "sft", Settings())[0]["input_ids"][:])
    assert [text.startswith(HELPFUL) for text in texts] == [True] * 4 + [False] + [True] * 2 + [False] * 2
    assert all(text.count("<|im_start|>system") == 1 for text in texts)


@needs_shared
def test_a_folder_of_links_to_real_data_reads(tiny_dir):
    Path("real").mkdir()
    names = ("sharegpt_glaive_toolcall_en.json", "messages_kto_en_demo.json", "openai_toolcalls_stock.jsonl")
    for name in (*names, "xquad_en_reading.jsonl"):
        Path("real", name).symlink_to(SHARED / "instruct" / name)
    made = morph_stage(["--base", tiny_dir, "--data", "real", "--max_rows", "60"])
    inputs = gather_inputs(made, load_tokenizer(tiny_dir), {})
    assert "a sample of 60 of 1,876 rows" in inputs.report and "skill_module is left out" in inputs.report
    assert inputs.components.keys() == FOR_TEXT.keys() - {"skill_module"}
    assert set(inputs.train["label"]) == {None, True, False}


def test_the_script_runs_under_accelerate_with_lora_alone(tiny_dir):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / "accelerate_configs/cpu.yaml"]
    flags = ["--base", tiny_dir, "--no-components", "--max_steps", "1", "--grad-accum", "1"]
    done = subprocess.run([*launch, ROOT / "recipes/morph.py", *flags], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    assert "Trainable parameters: lora" in done.stderr and "need `morph_trl`" not in done.stderr
    assert json.loads(Path("output/morph-model/adapter_config.json").read_text())["peft_type"] == "LORA"


def test_a_base_with_fused_experts_trains_with_no_dropout(capsys):
    command = ["morph", "--base", save_tiny("moe", "mixtral"), "--max_steps", "1", "--grad-accum", "1"]
    assert main([*command, "--lora_dropout", "0.1"]) == 1 and "has no dropout" in capsys.readouterr().err
    assert main(command) == 0


def test_grpo_refuses_an_empty_batch_before_its_config_divides_by_it(capsys):
    assert main(["grpo", "--task", "arithmetic", "--per_device_train_batch_size", "0"]) == 1
    assert "must be at least 1" in capsys.readouterr().err


@pytest.mark.parametrize("arch", ["gemma3_text", "olmo2"])
def test_all_leaves_out_what_the_base_cannot_take_and_a_name_is_refused(arch, capsys, caplog):
    command = ["morph", "--base", save_tiny("base", arch), "--max_steps", "1", "--grad-accum", "1"]
    assert main([*command, "--components", "all", "mod"]) == 1 and "mod cannot gate" in capsys.readouterr().err
    assert main(command) == 0 and "mod is left out. In this model, mod cannot gate" in caplog.text
    assert saved_components("output/morph-model").keys() == FOR_TEXT.keys() - {"mod"}


def test_a_skill_of_held_out_rows_alone_is_known_and_said_to_be_untrained(tiny_dir, caplog):
    write("rare.jsonl", [{"prompt": f"{n}?", "completion": "yes", "skill_token": f"s{n}"} for n in range(4)])
    flags = "--data rare.jsonl --eval_fraction 0.25 --max_steps 1 --grad-accum 1 --components skill_module"
    assert main(["morph", "--base", tiny_dir, *flags.split()]) == 0
    skills = saved_components("output/morph-model")["skill_module"].skills
    assert sorted(skills) == ["s0", "s1", "s2", "s3"] and f"{skills[-1]!r} is in held-out rows only" in caplog.text
    modulations = next(v for k, v in load_file("output/morph-model/adapter_model.safetensors").items() if "skill" in k)
    assert not modulations[:, -1].any()


def test_the_option_takes_names_and_settings():
    mixed = parse_components(["{mod: {weight: 2e-2}}", "all", {"memory": None}])
    assert list(mixed) == list(COMPONENTS) and mixed["mod"].weight == 0.02
    assert list(parse_components("mod")) == ["mod"] and parse_components(["none"]) == {}


@pytest.mark.parametrize(
    ("method", "flags"),
    [("dpo", []), ("grpo", ["--reward_funcs", "chrf_reward", "--max_completion_length", "3"])],
)
def test_dpo_and_grpo_start_an_adapter_with_components_and_prune_it(tiny_dir, method, flags, caplog):
    write("grpo.jsonl", [{"prompt": f"{n}?", "reference": "the cats"} for n in range(8)])
    data = "pairs.jsonl" if method == "dpo" else "grpo.jsonl"
    command = f"{method} --model_name_or_path {tiny_dir} --dataset_name {data} --max_steps 2 --prune_every 1".split()
    assert main([*command, *flags, "--components", "verifier", "{moe_block: {experts: 4}}", "--lora_r", "3"]) == 0
    saved = json.loads(Path(f"output/{method}/adapter_config.json").read_text())
    assert list(saved["components"]) == ["moe_block"] and saved["components"]["moe_block"]["experts"] == 3
    assert saved["r"] == 3 and "the component verifier is left out" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--components memroy", "Did you mean 'memory'"),
        ("--components {mod:{wieght:1}}", "Did you mean 'weight'"),
        ("--components depth_module", "Add reasoner"),
        ("--config layers.yaml", "names layer 7; the model has 0 to 1"),
        ("--prune_keep 0.1", "fewer than the top-k"),
        ("--use_peft false", "go in an adapter"),
        ("--no-components --components mod", "contradict"),
        ("--mod-sparsity -1", "a number from 0"),
        ("--epochs many", "takes a number"),
        ("--batch 0", "`per_device_train_batch_size` must be at least 1, not 0"),
        ("--grad-accum 0", "`gradient_accumulation_steps` must be at least 1"),
        ("--max-len -5", "`max_length` must be at least 1"),
        ("--lora_r 0", "`lora_r` must be at least 1"),
        ("--epochs 0", "`num_train_epochs` must be above 0"),
        ("--seed -1", "`seed` must be from 0"),
        ("--lr nan", "`learning_rate` must be a number from 0"),
        ("--lora_dropout 2", "`lora_dropout` must be from 0 to below 1"),
        ("--data absent/", "no file or folder"),
        ("--label_smoothing_factor 0.1", "Components do not work with"),
        ("--base opt", "Components do not work on"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(tiny_dir, no_weights, capsys, flags, message):
    Path("layers.yaml").write_text("components: {mod: {layers: [7]}}")
    if flags == "--base opt":
        save_tiny("opt", "opt", ffn_dim=8, word_embed_proj_dim=32)
    assert main(["morph", "--base", tiny_dir, *flags.split()]) == 1
    assert message in capsys.readouterr().err and not Path("output").exists()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"sft": {"components": "moe_block"}}, {"dpo": {"prune_every": 1, "prune_keep": 0.1}}], "2-dpo: `keep` 0.1"),
        ([{"sft": {"components": "moe_block"}}, {"prune": {"keep": 0.1}}], "2-prune: `keep` 0.1"),
        ([{"sft": {"components": "mod"}}, "experts"], "2-experts: This llama model has no experts"),
        ([{"sft": {"use_peft": True}}, {"dpo": {"components": "mod"}}], "2-dpo: The starting model is an adapter with"),
        ([{"sft": {"components": "all"}}, {"grpo": {"reward_funcs": "verifier"}}], "starts from has no verifier"),
        ([{"sft": {"components": "all"}}, {"eval": {"verifier": "output/p/1-sft"}}], "of 1-sft has no verifier"),
        ([{"mine": {"format": "labelled"}}, "sft"], "2-sft: The `mine` before it labels answers"),
    ],
)
def test_a_pipeline_knows_its_later_components_at_the_start(tiny_dir, capsys, stages, message):
    task = {"task": "arithmetic", "task_options": {"train_size": 8, "test_size": 2}}
    Path("p.yaml").write_text(yaml.safe_dump({"model_name_or_path": tiny_dir, **task, "stages": stages}))
    assert main(["run", "p.yaml"]) == 1
    assert message in capsys.readouterr().err and not Path("output").exists()


def test_recommended_components_have_their_measured_options_and_take_more():
    found = parse_components(["recommended", "{memory: {top_k: 4}}", "mod"])
    assert found.keys() == {*RECOMMENDED, "mod"} and found["verifier"].refit_epochs
    assert (found["memory"].layer, found["memory"].top_k) == (0, 4)
    for group in ("all", "recommended"):
        with pytest.raises(MorphError, match=f"`{group}` takes no options"):
            parse_components([{group: {"width": 8}}])
