"""`morph-trl run`, and every bundled recipe."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from morph_trl.cli.main import main
from morph_trl.pipeline import run as running
from morph_trl.stage.recipes import bundled_recipes
from tests import manuals, media
from tests.tiny import tiny_tokenizer

# A random model earns a reward here that differs between its samples, so there is something to mine and to learn.
TASK = """
from morph_trl.rewards.completions import text_of
from morph_trl.tasks.arithmetic import Arithmetic

class Lucky(Arithmetic):
    def reward(self, completions, **columns):
        return [float(sum(text_of(completion).encode()) % 2) for completion in completions]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lucky", raising=False)
    Path("lucky.py").write_text(TASK)
    write_questions(24)


def write_questions(count):
    rows = [{"question": f"What is {n} + 1?", "answer": f"\\boxed{{{n + 1}}}\n#### {n + 1}"} for n in range(count)]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write(model, stages, **shared):
    settings = {"model_name_or_path": model, "task": "lucky:Lucky", "task_options": {"data": "questions.jsonl"}}
    Path("p.yaml").write_text(yaml.safe_dump(settings | shared | {"stages": stages}))


def run(capsys, *flags):
    capsys.readouterr()
    assert main(["run", "p.yaml", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def redone(result):
    return [stage["name"] for stage in result["stages"] if not stage["skipped"]]


MINE = {"mine": {"limit": 8, "samples": 4, "keep_unfinished": True}}
SMALL = {"use_peft": True, "max_steps": 2, "max_new_tokens": 4}


def test_stages_chain_and_a_second_call_redoes_only_what_changed(tiny_dir, capsys):
    stages = ["eval", "sft", MINE, {"dpo": {"beta": 0.1}}, {"grpo": {"max_completion_length": 4}}, "eval"]
    write(tiny_dir, stages, **SMALL)
    first = run(capsys)
    assert redone(first) == ["1-eval", "2-sft", "3-mine", "4-dpo", "5-grpo", "6-eval"]
    started = [
        json.loads(Path(f"output/p/{name}/morph_run.json").read_text())["started_from"] for name in ("4-dpo", "5-grpo")
    ]
    assert started == ["output/p/2-sft", "output/p/4-dpo"] and first["model"] == "output/p/5-grpo"
    assert first["stages"][0]["metrics"]["accuracy"].keys() == {"value", "low", "high"} and first["conclusion"]
    assert "5-grpo" in Path(first["report"]).read_text()

    again = run(capsys)
    assert redone(again) == [] and again["stages"][-1]["metrics"] == first["stages"][-1]["metrics"]

    earlier = Path("output/p/4-dpo/adapter_model.safetensors").read_bytes()
    stages[3] = {"dpo": {"beta": 0.5}}
    write(tiny_dir, stages, **SMALL)
    assert redone(run(capsys)) == ["4-dpo", "5-grpo", "6-eval"]
    assert Path("output/p/replaced/4-dpo.1/adapter_model.safetensors").read_bytes() == earlier


def test_changed_data_or_code_or_a_deleted_result_redoes_a_stage(tiny_dir, capsys):
    write(tiny_dir, ["sft"], use_peft=True, max_steps=1)
    run(capsys)
    changes = [
        lambda: write_questions(25),
        lambda: Path("lucky.py").write_text(TASK + "\n# changed"),
        Path("output/p/1-sft/adapter_model.safetensors").unlink,
    ]
    for change in changes:
        assert redone(run(capsys)) == []
        change()
        assert redone(run(capsys)) == ["1-sft"]


def test_an_interrupted_stage_continues_from_its_checkpoint(tiny_dir, capsys, monkeypatch, caplog):
    write(
        tiny_dir,
        ["sft", "dpo"],
        task_options={"train_size": 32},
        use_peft=True,
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
    )
    run(capsys, "--output_dir", "whole")

    def interrupt(self, args, state, control, **_):
        if self.title == "DPO" and state.global_step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("morph_trl.pipeline.progress.Progress.on_step_end", interrupt)
        main(["run", "p.yaml"])
    assert redone(run(capsys)) == ["2-dpo"] and "Continuing from output/p/2-dpo/checkpoint-2" in caplog.text
    weights = [Path(name, "2-dpo/adapter_model.safetensors").read_bytes() for name in ("output/p", "whole")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"grpo": {"num_generation": 4}}, "Did you mean 'num_generations'?"),
        ("grop", "Did you mean 'grpo'?"),
        ({"grpo": {"num_generations": 3}}, "divisible"),
        ({"grpo": {"reward_funcs": ["lucky:missing"]}}, "Unknown reward 'missing'"),
        ({"dpo": {"dataset_name": "missing.jsonl"}}, "missing.jsonl"),
        ({"eval": {"samples": 0}}, "samples must be at least 1"),
        ({"eval": {"limit": "all"}}, "`limit` cannot be 'all'"),
        ({"mine": {"format": "kto"}}, "Unknown format 'kto'"),
        ({"sft": {"output_dir": "x"}}, "the pipeline sets `output_dir`"),
    ],
)
def test_a_mistake_in_the_last_stage_is_found_before_the_first_begins(last, message, tiny_dir, capsys):
    write(tiny_dir, ["sft", last])
    assert main(["run", "p.yaml"]) == 1
    assert message in capsys.readouterr().err and not Path("output").exists()


def test_a_base_model_is_measured_in_the_template_that_it_will_be_trained_in(tiny_base_dir, capsys, monkeypatch):
    from morph_trl.fastpath import sampler

    prompts = []
    monkeypatch.setattr(sampler, "generate", lambda model, rows, *_, **__: prompts.extend(rows) or [[5]] * len(rows))
    write(tiny_base_dir, ["eval"], template="qa")
    run(capsys)
    assert {tiny_tokenizer(chat=False).decode(prompt)[:10] for prompt in prompts} == {"Q: What is"}


def test_other_mistakes(tiny_dir, capsys):
    write(tiny_dir, [MINE, "sft"])
    assert main(["run", "p.yaml"]) == 1 and "writes rows for a dpo stage" in capsys.readouterr().err
    write(tiny_dir, ["sft"])
    assert main(["run", "p.yaml", "--samples", "2"]) == 1 and "Unknown option 'samples'" in capsys.readouterr().err
    assert main(["run", "p.yaml", "--output_dir", "."]) == 1 and "holds something else" in capsys.readouterr().err
    assert main(["run", "arithmetics"]) == 1 and "Did you mean 'arithmetic'?" in capsys.readouterr().err


def small_inputs(name):
    """Flags for the recipes that make their own rows, or need an encoder or rows of a shape of their own."""
    task = name.partition("/")[0]
    if task == "documents":
        rows = [{"document": manuals.fact(n), "question": "What?", "answer": str(n)} for n in range(4)]
        options = {"document_module": {"encoder": manuals.save_encoder(Path("encoder"))}}
    elif name == "tools/calls":
        call = {"from": "function_call", "value": '{"name": "clock", "arguments": {}}'}
        asked = [{"from": "human", "value": f"The time in zone {n}?"} for n in range(12)]
        rows = [{"conversations": [turn, call], "tools": [{"name": "clock"}]} for turn in asked]
        Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return ["--dataset_name", "questions.jsonl", "--task_options", "{test_size: 2}"]
    elif task in ("digits", "motion", "tools"):
        sizes = ["--task_options", "{train_size: 12, test_size: 4}", "--per_device_train_batch_size", "2"]
        part = {"digits": "multimodal_fusion", "motion": "video_module"}.get(task)
        options = part and {part: {"encoder": media.save_encoder(Path("encoder")), "size": 16}}
        return sizes + (["--components", json.dumps(options)] if part else [])
    elif name.startswith("arithmetic/latent"):
        return ["--task_options", "{steps: 3, train_size: 80, test_size: 4}"]
    elif task in ("arithmetic", "constraints"):
        return ["--task_options", "{train_size: 80, test_size: 4}"]
    else:
        return None
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--dataset_name", "questions.jsonl", "--components", json.dumps(options)]


@pytest.mark.parametrize("name", bundled_recipes())
def test_every_bundled_recipe_runs_two_steps(name, tiny_dir, monkeypatch):
    path, task = bundled_recipes()[name], name.partition("/")[0]
    flags = ["--output_dir", "out", "--max_steps", "2"]
    if "architecture" in path.read_text():
        layers = "" if "layer_types" in path.read_text() else ", num_hidden_layers: 1"
        flags += [
            "--architecture_config",
            f"{{hidden_size: 32, intermediate_size: 48, num_attention_heads: 2{layers}}}",
        ]
        flags += ["--task_options", "{train_size: 64, test_size: 2}"]
    else:
        flags += ["--model_name_or_path", tiny_dir]
    if task == "translation":
        flags += ["--per_device_train_batch_size", "16"]
        pairs = [{"en": f"Room {n}.", "vi": f"Phòng {n}.", "ja": f"{n}号室。"} for n in range(40)]
        Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))
    if task == "stories":
        nouns = ["garden", "river", "castle", "rabbit", "window", "basket", "forest", "kitten", "bridge", "candle"]
        stories = [{"text": f"The {a} met the {b} by the {c}."} for a in nouns for b in nouns for c in nouns[:5]]
        Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in stories))
    stages, own = yaml.safe_load(path.read_text()).get("stages"), small_inputs(name)
    if stages is None:
        Path("pairs.tsv").write_text("".join(f"{n} + 1?\t{n + 1}\t{n}\n" for n in range(8)))
        data = ["--dataset_name", "pairs.tsv" if path.stem == "dpo" else "questions.jsonl"] if own is None else own
        command = "sft" if name == "tools/calls" else path.stem.partition("_")[0]
        short = ["--max_completion_length", "4"] if path.stem == "grpo" else []
        flags += ["--teacher_model_name_or_path", tiny_dir] * (command == "distill")
        assert main([command, "--config", str(path), *flags, *data, *short]) == 0
        states = ["out/trainer_state.json"]
    else:
        kinds = [stage if isinstance(stage, str) else next(iter(stage)) for stage in stages]
        if "rounds" in kinds:  # a random model's validation reward does not rise, so there is one round
            kinds += ["mine", "dpo"]
        flags += ["--limit", "4", "--max_new_tokens", "4", *["--max_completion_length", "4"] * ("grpo" in kinds)]
        flags += ["--data", "questions.jsonl"] if own is None else own
        flags += ["--num_generations", "2"] * (name == "tools/when")
        if "mine" in kinds:  # a random model solves nothing, so grade it by luck while it is mined
            miner = running.Miner

            def lucky(task, *args, **kwargs):
                task.reward = lambda completions, **_: [float(n % 2) for n in range(len(completions))]
                return miner(task, *args, **kwargs | {"keep_unfinished": True, "min_gap": 0})

            monkeypatch.setattr(running, "Miner", lucky)
        assert main(["run", name, *flags]) == 0
        states = list(Path("out").glob("*/trainer_state.json"))
        assert len(states) == sum(kind in ("sft", "dpo", "grpo", "distill") for kind in kinds)
    assert {json.loads(Path(state).read_text())["global_step"] for state in states} == {2}
