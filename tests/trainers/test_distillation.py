"""Distillation's teacher, its cached logits, its command and its stage. `test_equality.py` compares it with TRL's."""

import json
import math
import shutil
import weakref
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from morph_trl import MorphDistillationConfig, load_model
from morph_trl.cli.main import main
from morph_trl.data.job import job_of
from morph_trl.models.loading import load_tokenizer
from morph_trl.pipeline import stage
from morph_trl.trainers.distillation import cache, divergence, trainer
from morph_trl.trainers.distillation.teacher import Teacher
from tests.fastpath.models import scoring_only_model
from tests.jobs import labelled, write
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.trainers.sides import CLOSE, assert_same, assert_same_gradients, build, rows, train, with_lora

PROMPTS = [{"prompt": f"Say {i}"} for i in range(16)]
ANSWERED = [row | {"completion": "three little cats" if i % 2 else "a story"} for i, row in enumerate(PROMPTS)]
CACHED = ["--teacher_top_logits", 8]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("teacher"), hidden_size=64, initializer_range=0.2))


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each teacher that is loaded."""
    found, load = [], Teacher.load

    def counted(self):
        found.append(weakref.ref(model := load(self)))
        return model

    monkeypatch.setattr(Teacher, "load", counted)
    return found


def distill(model, teacher, data, *flags, output="out"):
    command = ["distill", "--model_name_or_path", model, "--teacher_model_name_or_path", teacher]
    command += ["--dataset_name", data, "--output_dir", output, "--per_device_train_batch_size", 4]
    return [*map(str, [*command, "--logging_steps", 1, *flags])]


def losses(folder="out"):
    log = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in log if "loss" in entry]


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.0, "gradient_accumulation_steps": 2},
        {"beta": 1.0, "lora": True},
        {"beta": 0.3, "temperature": 2.0, "arch": "granite"},
    ],
    ids=str,
)
def test_with_every_logit_cached_it_equals_trl_on_the_same_answers(options, fast_path, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHUNK", 7)
    monkeypatch.setattr(divergence, "CHUNK", 7)
    monkeypatch.setattr(cache, "_ROWS", 3)
    data, tokenizer = rows("sft"), tiny_tokenizer()
    ours = train("distill", True, tmp_path, data=data, teacher_top_logits=1024, fast_path=fast_path, **options)
    stock = build("distill", False, tmp_path, data=data, **options)
    answers = {tuple(tokenizer.encode(row["prompt"])): tokenizer.encode(row["completion"]) for row in data}
    stock.trainer._generate_single_turn = lambda ids, *_: [[*answers[tuple(x)], tokenizer.eos_token_id] for x in ids]
    stock.trainer.train()
    assert_same_gradients(ours, stock)
    # The entropy is a mean over micro-batches, which TRL fills by the length of the answer and we by that of the row.
    for name in ("loss", "num_tokens", *["entropy"] * ("gradient_accumulation_steps" not in options)):
        torch.testing.assert_close(ours.logs[1][name], stock.logs[1][name], **CLOSE)


def test_the_tokens_outside_the_top_count_as_one_outcome():
    teacher, student = torch.tensor([[0.5, 0.1, 0.3, 0.1]]).log(), torch.tensor([[0.25, 0.4, 0.25, 0.1]]).log()
    top = torch.tensor([[0, 2]])
    found = divergence.divergence(divergence.with_rest(student, top), divergence.with_rest(teacher, top), 0.0)
    assert found.item() == pytest.approx(0.5 * math.log(2) + 0.3 * math.log(1.2) + 0.2 * math.log(0.4))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 12), st.sampled_from([0.0, 0.4, 1.0]))
def test_fewer_logits_never_raise_the_divergence(seed, top, beta):
    student, teacher = (8 * torch.randn(2, 5, 12, generator=torch.Generator().manual_seed(seed))).log_softmax(2)
    ids = teacher.topk(top).indices
    found = divergence.divergence(divergence.with_rest(student, ids), divergence.with_rest(teacher, ids), beta)
    assert -1e-5 <= found <= divergence.divergence(student, teacher, beta) * (1 + 1e-5)


def test_only_the_answers_of_a_conversation_are_distilled(tmp_path):
    turns = [{"role": role, "content": text} for text in ("hello", "cats") for role in ("user", "assistant")]
    data, teacher = Dataset.from_list([{"messages": turns}] * 4), tiny_model(seed=1, initializer_range=0.2)
    run = build("distill", True, tmp_path, data=data, teacher_top_logits=1024, extra={"teacher_model": teacher})
    row = run.trainer.train_dataset[0]
    scored = torch.tensor(row["labels"][1:]) != -100
    assert tiny_tokenizer().decode(torch.tensor(row["input_ids"][1:])[scored]) == "hello<|im_end|>cats<|im_end|>"
    ids = torch.tensor([row["input_ids"]], device=run.trainer.model.device)
    p, q = (m.to(ids.device)(ids).logits[0, :-1].cpu()[scored].log_softmax(1) for m in (teacher, run.trainer.model))
    run.trainer.train()
    assert run.logs[0]["loss"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), abs=1e-4)


def test_several_teachers_and_an_adapter_as_a_teacher_equal_trl(tmp_path):
    data = rows("distill").add_column("teacher_id", ["a", "b", "b", "a"] * 2)

    def run(ours):
        teachers = {"a": with_lora(tiny_model(seed=1)), "b": tiny_model("gpt2", seed=2, initializer_range=0.2)}
        return train("distill", ours, tmp_path, data=data, extra={"teacher_model": teachers})

    assert_same(run(True), run(False))


@pytest.mark.parametrize("flags", [CACHED, ["--max_completion_length", 6]], ids=["cached", "sampled"])
def test_the_command_nears_the_teacher_and_resumes_exactly(flags, tiny_dir, teacher, caplog):
    data = write("rows.csv", ANSWERED if flags is CACHED else PROMPTS)
    flags = [*flags, "--use_peft", "--learning_rate", 0.01, "--save_steps", 4, "--eval_fraction", 0.25]
    flags += ["--gradient_accumulation_steps", 2, "--per_device_train_batch_size", 2, "--num_train_epochs", 4]
    assert main(distill(tiny_dir, teacher, data, *flags, "--beta", 0)) == 0
    assert "12 of 12 rows kept" in caplog.text and "unused" not in caplog.text and "plain path" not in caplog.text
    assert len(found := losses()) == 12 and sum(found[-3:]) < sum(found[:3])
    assert "distillation" in Path("out/README.md").read_text()
    shutil.copytree("out/checkpoint-4", "saved")
    flags += ["--beta", 0, "--resume_from_checkpoint", "saved"]
    assert main(distill(tiny_dir, teacher, data, *flags, output="again")) == 0
    first, second = (load_file(f"{name}/adapter_model.safetensors") for name in ("out", "again"))
    assert all(first[name].equal(second[name]) for name in first)


def test_the_teacher_is_gone_before_the_student_loads_and_is_not_needed_again(tiny_dir, teacher, loads, monkeypatch):
    alive, load_policy = [], stage.load_policy
    monkeypatch.setattr(stage, "load_policy", lambda *args: alive.extend(r() for r in loads) or load_policy(*args))
    data, flags = write("rows.jsonl", ANSWERED), [*CACHED, "--max_steps", 1]
    assert main(distill(tiny_dir, teacher, data, *flags)) == 0
    assert len(loads) == 1 and alive == [None]
    assert main(distill(tiny_dir, teacher, data, *flags, "--learning_rate", 0.1, output="faster")) == 0
    assert len(loads) == 1 and losses() == losses("faster")
    assert main(distill(tiny_dir, teacher, data, *flags, "--temperature", 2, output="softer")) == 0
    assert len(loads) == 2


def test_a_changed_teacher_is_scored_again_and_is_another_run(tiny_dir, teacher, loads, error_of):
    shutil.copytree(teacher, "teacher")
    data, flags = write("rows.jsonl", ANSWERED), [*CACHED, "--max_steps", 1]
    assert main(distill(tiny_dir, "teacher", data, *flags)) == 0
    save_tiny(Path("teacher"), hidden_size=64, initializer_range=0.3)
    assert "the teacher changed" in error_of(*distill(tiny_dir, "teacher", data, *flags))
    assert main(distill(tiny_dir, "teacher", data, *flags, output="new")) == 0
    assert len(loads) == 2 and losses() != losses("new")


def test_an_interrupted_teacher_pass_continues(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_ROWS", 2)
    scored, score = [], cache.TopLogits._score

    def stopping(self, model, fast_path, part):
        scored.append(part["input_ids"])
        if len(scored) == 3:
            raise KeyboardInterrupt
        return score(self, model, fast_path, part)

    monkeypatch.setattr(cache.TopLogits, "_score", stopping)
    with pytest.raises(KeyboardInterrupt):
        build("distill", True, tmp_path, data=rows("sft"), teacher_top_logits=4)
    build("distill", True, tmp_path, data=rows("sft"), teacher_top_logits=4)
    assert len(scored) == 5 and scored[2] == scored[3]


def test_a_teacher_with_a_padded_head_needs_the_cache(tiny_dir, error_of):
    padded = save_tiny(Path("padded"), vocab_size=len(tiny_tokenizer()) + 200)
    data = write("rows.jsonl", ANSWERED)
    assert "Only `teacher_top_logits`" in error_of(*distill(tiny_dir, padded, data))
    assert main(distill(tiny_dir, padded, data, "--teacher_top_logits", 64, "--max_steps", 1)) == 0


def test_other_tokens_are_refused_though_there_are_as_many(tiny_dir, teacher, error_of):
    shutil.copytree(teacher, "other")
    saved = json.loads(Path("other/tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path("other/tokenizer.json").write_text(json.dumps(saved))
    error = error_of(*distill(tiny_dir, "other", write("rows.jsonl", PROMPTS)))
    assert "is 'a' to the student, and 'b' to the teacher" in error


def test_another_template_is_a_warning(tiny_dir, teacher, caplog):
    flags = [*CACHED, "--max_steps", 1, "--system_prompt", "Be kind."]
    assert main(distill(tiny_dir, teacher, write("rows.jsonl", ANSWERED), *flags)) == 0
    assert "The teacher is asked in the student's chat template" in caplog.text


def test_a_student_on_unlabelled_texts_takes_on_the_teachers_job(tiny_dir, classifier, error_of):
    job = job_of(load_tokenizer(classifier))
    data = write("texts.csv", [{"text": f"three cats {i}"} for i in range(8)])
    assert main(distill(tiny_dir, classifier, data, "--use_peft", "--max_completion_length", 4, "--max_steps", 2)) == 0
    own = job_of(tokenizer := load_model("out")[1])
    assert tokenizer.chat_template == load_tokenizer(classifier).chat_template  # with its system message
    assert (own.task, own.options, own.columns, own.calibration) == (job.task, job.options, job.columns, None)
    assert main(["predict", "out", "--data", str(data), "--output", "labelled.jsonl"]) == 0
    assert json.loads(Path("labelled.jsonl").read_text().splitlines()[0])["prediction"] in job.options["labels"]
    assert "needs answers" in error_of(*distill(tiny_dir, classifier, data, *CACHED, output="cached"))


def test_a_pipeline_names_an_earlier_stage_or_its_start_as_the_teacher(teacher, run_json):
    recipe = {"model_name_or_path": teacher, "dataset_name": str(write("rows.jsonl", ANSWERED)), "max_steps": 2}
    recipe |= {"per_device_train_batch_size": 4, "learning_rate": 0.01, "output_dir": "run", "logging_steps": 1}
    back = {"teacher_model_name_or_path": "start", "teacher_top_logits": 8}
    own = {"teacher_model_name_or_path": "sft", "start_from": "sft", "teacher_top_logits": 8}
    Path("p.yaml").write_text(yaml.safe_dump(recipe | {"stages": ["sft", {"distill": back}, {"distill": own}]}))
    assert [s["kind"] for s in run_json("run", "p.yaml")["stages"]] == ["sft", "distill", "distill"]
    assert losses("run/2-distill")[0] > 0.01 and losses("run/3-distill")[0] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("flags", [CACHED, ["--max_completion_length", 4]], ids=["cached", "sampled"])
def test_a_dry_run_counts_the_steps_of_the_real_one(flags, tiny_dir, teacher, run_json):
    command = distill(tiny_dir, teacher, write("rows.jsonl", ANSWERED[:14]), *flags)
    steps = run_json(*command, "--dry_run")["steps"]
    assert not Path("out").exists() and main(command) == 0 and len(losses()) == steps == 9


def test_a_capped_head_gives_the_plain_paths_loss(tmp_path, monkeypatch):
    def loss(fast_path):
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / str(fast_path))
        student, teacher = scoring_only_model("gemma4"), with_lora(scoring_only_model("gemma4"))
        options = {"model": student, "extra": {"teacher_model": teacher}, "fast_path": fast_path}
        run = train("distill", True, tmp_path, data=rows("sft"), teacher_top_logits=8, **options)
        assert bool(run.trainer.fast_path) == fast_path
        return run.logs[0]["loss"]

    assert loss(True) == pytest.approx(loss(False), rel=1e-3)


def test_a_classifier_must_be_asked_in_its_pattern_and_for_its_labels(tiny_dir, classifier, error_of):
    texts, short = write("texts.csv", [{"body": f"cats {i}"} for i in range(8)]), ["--max_completion_length", 2]
    other = error_of(*distill(tiny_dir, classifier, texts, "--prompt_pattern", "Translate: {body}"))
    assert "like 'Topic of: {text}', and these are like 'Translate: cats 0'" in other
    assert main(distill(tiny_dir, classifier, texts, "--columns", "{prompt: body}", *short)) == 0
    rendered = write("rendered.jsonl", [{"prompt": f"Topic of: cats {i}"} for i in range(8)])
    assert main(distill(tiny_dir, classifier, rendered, *short, output="rendered")) == 0
    assert losses("rendered") == losses()
    known, task = labelled(60), [*CACHED, "--task", "classification", "--max_steps", 1]
    renamed = write("new.csv", [row | {"category": f"x{row['category']}"} for row in known])
    assert "does not know 3 of these labels" in error_of(*distill(tiny_dir, classifier, renamed, *task, output="new"))
    assert main(distill(tiny_dir, classifier, write("known.csv", known), *task, output="known")) == 0
    assert job_of(load_tokenizer("known")).pattern == "Topic of: {text}"


def test_a_student_with_no_template_gets_the_teachers_and_its_added_tokens(tiny_base_dir, caplog):
    sft = ["sft", "--model_name_or_path", str(tiny_base_dir), "--dataset_name", str(write("rows.jsonl", ANSWERED))]
    assert main([*sft, "--use_peft", "--template", "chatml", "--max_steps", "1", "--output_dir", "teacher"]) == 0
    flags = ["--use_peft", "--max_steps", 1, "--max_completion_length", 3]
    assert main(distill(tiny_base_dir, "teacher", write("prompts.jsonl", PROMPTS), *flags)) == 0
    assert load_tokenizer("out").chat_template == load_tokenizer("teacher").chat_template
    assert main(distill(tiny_base_dir, "teacher", "rows.jsonl", *CACHED, "--template", "none", output="raw")) == 0
    assert caplog.text.count("gets these prompts with no chat template") == 2  # at the start and at the end


def test_a_pipeline_distils_the_classifier_that_it_trains(tiny_dir, run_json, error_of):
    first = {"task": "classification", "dataset_name": str(write("train.csv", labelled(60)))}
    texts = str(write("texts.csv", [{"text": f"cats {i}"} for i in range(8)]))
    second = {"teacher_model_name_or_path": "sft", "start_from": "start", "dataset_name": texts}
    recipe = {"model_name_or_path": str(tiny_dir), "max_steps": 1, "max_length": 256, "max_completion_length": 2}
    Path("p.yaml").write_text(yaml.safe_dump(recipe | {"stages": [{"sft": first}, {"distill": second}]}))
    assert job_of(load_tokenizer(run_json("run", "p.yaml")["model"])).task == "classification"
    assert "`beta` means something else to distill" in error_of("run", "p.yaml", "--beta", "0.1")


def test_the_students_precision_does_not_change_the_cache(tiny_dir, teacher, loads, monkeypatch):
    monkeypatch.setattr("morph_trl.trainers.distillation.teacher.gains_from_bf16", lambda config: True)
    assert main(distill(tiny_dir, teacher, write("rows.jsonl", ANSWERED), *CACHED, "--dtype", "float32")) == 0
    assert len(loads) == 1


def test_mistakes_are_named_before_any_weights_load(tiny_dir, teacher, loads, error_of):
    data = write("rows.jsonl", ANSWERED)
    assert "`teacher_model_name_or_path`" in error_of("distill", "--model_name_or_path", tiny_dir, "--task", "gsm8k")
    assert "Cannot open the model 'nowhere/x/y'" in error_of(*distill(tiny_dir, "nowhere/x/y", data))
    mistakes = {
        "`top_p` has no effect with": [*CACHED, "--top_p", 0.5],
        "`max_length` has no effect without": ["--max_length", 64],
        "must be from 1 to": ["--teacher_top_logits", 0],
        "must be above 0": ["--temperature", 0],
        "has no labels": ["--label_smoothing_factor", 0.1],
        "takes `dtype`, and not `torch_dtype`": ["--teacher_model_init_kwargs", "{torch_dtype: float32}"],
        "is for GRPO": ["--reward_funcs", "answer_reward"],
        "does not train components": ["--components", "memory"],
        "Remove `dataset_streaming`": [*CACHED, "--dataset_streaming", "--max_steps", 1],
        "the data has 16": [*CACHED, "--per_device_train_batch_size", 32],
    }
    for message, flags in mistakes.items():
        assert message in error_of(*distill(tiny_dir, teacher, data, *flags))
    assert not loads


def test_the_default_divergence_suits_the_rows():
    assert (MorphDistillationConfig().beta, MorphDistillationConfig(teacher_top_logits=8).beta) == (1, 0)
