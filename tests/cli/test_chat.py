"""`morph-trl chat`, and rows' skills in the other commands that generate."""

import io
import json
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from morph_trl.cli.main import main
from morph_trl.data.templates import apply_template
from morph_trl.evaluation.conversation import TextStream
from morph_trl.fastpath import packing
from morph_trl.fastpath.sampler import Sampler
from morph_trl.features.components.marks import bare
from morph_trl.models import loading
from morph_trl.models.record import write_record
from morph_trl.utils.logging import printable
from tests.evaluation.toy import save_speaker, speaker
from tests.tiny import DEVICE, save_tiny, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.fixture
def chat(monkeypatch, capsys):
    """Pipes text to the command, and gives its answers. `chat.prompts` has what the model was shown."""
    stream = Sampler.stream

    def run(model, text, *flags):
        tokenizer, run.prompts = loading.load_tokenizer(model), []

        def watched(sampler, prompt, *args):
            run.prompts.append(tokenizer.decode(bare(torch.tensor(prompt))))
            return stream(sampler, prompt, *args)

        monkeypatch.setattr(Sampler, "stream", watched)
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        capsys.readouterr()
        assert main(["chat", str(model), *flags]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def skilled(tmp_path_factory):
    """A folder with rows that differ in their skill alone, and `model`, which has learnt them."""
    folder = tmp_path_factory.mktemp("skilled")
    prompts = [[{"role": "system", "content": "S"}, {"role": "user", "content": f"{n}?"}] for n in range(4)]
    rows = [
        {"prompt": prompt, "completion": answer, "answer": answer, "skill_token": skill}
        for prompt in prompts
        for skill, answer in (("one", "1"), ("two", "2"))
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = save_tiny(folder / "base", initializer_range=0.2)
    flags = f"--dataset_name {folder}/rows.jsonl --output_dir {folder}/model --components skill_module scratchpad"
    options = "--max_steps 40 --learning_rate 1e-2 --eval_fraction 0.25 --eval_steps 40 --gradient_checkpointing false"
    assert main(["sft", "--model_name_or_path", base, *flags.split(), *options.split()]) == 0
    return folder


def test_piped_lines_are_one_conversation_until_cleared(chat, tmp_path, caplog):
    model = save_speaker(tmp_path, {"a": 0})
    assert chat(model, "Hi\n\nMore\r\n/clear\nNew\n/exit\nUnread\n", "--max_new_tokens", "2") == "aa\naa\naa\n"
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "aa"}]
    shown = [turns[:1], [*turns, {"role": "user", "content": "More"}], [{"role": "user", "content": "New"}]]
    assert chat.prompts == TOKENIZER.apply_chat_template(shown, tokenize=False, add_generation_prompt=True)
    assert "The answer was cut off" in caplog.text


def test_the_skill_alone_changes_the_answer(chat, skilled):
    for skill, answer in (("one", "1\n"), ("two", "2\n")):
        assert chat(skilled / "model", "0?\n", "--skill", skill, "--system", "S") == answer


def test_rows_skills_reach_the_callback_eval_and_mine(skilled, tmp_path, capsys):
    history = json.loads((skilled / "model/trainer_state.json").read_text())["log_history"]
    logged = {key: value for entry in history for key, value in entry.items()}
    assert logged["eval_exact_match"] == 1
    model, data = f"{skilled}/model", ["--data", f"{skilled}/rows.jsonl", "--json"]
    assert main(["eval", model, *data, "--held_out"]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    assert metrics["exact_match"]["value"] == 1
    assert metrics["loss"]["value"] == pytest.approx(logged["eval_loss"], rel=1e-3)
    assert main(["eval", model, *data, "--task", "gsm8k"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["accuracy"]["value"] == 1
    flags = f"--task gsm8k --format sft --samples 1 --output {tmp_path}/o.jsonl"
    assert main(["mine", model, *data, *flags.split()]) == 0
    rows = [json.loads(line) for line in (tmp_path / "o.jsonl").read_text().splitlines()]
    assert [(row["skill_token"], row["completion"][0]["content"]) for row in rows] == [("one", "1"), ("two", "2")] * 3


def test_an_unknown_skill_is_refused_before_any_weights_load(skilled, tiny_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: pytest.fail("loaded weights"))
    model, data = f"{skilled}/model", tmp_path / "rows.jsonl"
    data.write_text((skilled / "rows.jsonl").read_text().replace("two", "six"))
    for command in (
        f"chat {model} --skill six",
        f"eval {model} --data {data}",
        f"eval {model} --data {data} --task gsm8k",
        f"mine {model} --data {data} --task gsm8k --output {tmp_path}/o.jsonl",
    ):
        assert main(command.split()) == 1
        assert "Unknown skill 'six'. Known: one, two." in capsys.readouterr().err
    assert main(["chat", tiny_dir, "--skill", "one"]) == 1
    assert "the model has no skills" in capsys.readouterr().err


def test_the_system_message_is_the_one_of_training(chat, tiny_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d.jsonl").write_text('{"input": "a", "output": "b", "skill_token": "x"}\n{"input": "c", "output": "d"}\n')
    assert main(f"morph --base {tiny_dir} --data d.jsonl --output m --max_steps 1 --no-components".split()) == 0
    chat("m", "Hi\n", "--max_new_tokens", "1")
    assert chat.prompts[0].startswith("<|im_start|>system\nYou are a helpful assistant.<|im_end|>")
    chat("m", "Hi\n", "--max_new_tokens", "1", "--skill", "x")
    assert chat.prompts[0].startswith("<|im_start|>system\nYou are a specialized module. Use the skill marker x.<|")


def test_models_that_know_no_conversation_get_each_line_alone(chat, tmp_path, caplog):
    model, tokenizer = speaker({"a": 0}, chat=False)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    chat(tmp_path, "Hi\n", "--max_new_tokens", "1")
    assert chat.prompts == ["User: Hi\nAssistant:"]
    apply_template(tokenizer, "translation", True, [{"prompt": "<vi>a<en>"}])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    chat(tmp_path, "<vi>Xin<en>\nchào\n", "--max_new_tokens", "1")
    assert chat.prompts == ["<vi>Xin<en>", "chào"] and caplog.text.count("Tags: <en> <vi>") == 1
    write_record(Path(save_speaker(tmp_path / "raw", {"a": 0})), {"template": "none"})
    chat(tmp_path / "raw", "Once\nupon\n", "--max_new_tokens", "1")
    assert chat.prompts == ["Once", "upon"]


def test_a_full_context_forgets_the_oldest_exchanges(chat, tmp_path, caplog, monkeypatch, capsys):
    model = save_tiny(tmp_path, "gpt2", n_positions=64)
    assert chat(model, "".join(f"{n}\n" for n in range(6)), "--max_new_tokens", "3").count("\n") >= 6
    assert "user\n0" not in chat.prompts[-1] and "user\n4" in chat.prompts[-1] and "forgotten" in caplog.text
    monkeypatch.setattr(sys, "stdin", io.StringIO("x " * 64))
    assert main(["chat", model]) == 1 and "Shorten it" in capsys.readouterr().err


def test_a_models_escapes_are_spelled_out(chat, tmp_path):
    escape = TOKENIZER.tokenize("\x1b")[0]
    assert chat(save_speaker(tmp_path, {escape: 0}), "Hi\n", "--max_new_tokens", "2") == "\\x1b\\x1b\n"


@given(st.text(st.characters(max_codepoint=0x17F) | st.sampled_from("猫🙂 \n")))
def test_pieces_come_at_once_and_join_to_the_printable_answer(text):
    pieces = []
    stream = TextStream(TOKENIZER, [TOKENIZER.eos_token_id], lambda piece: pieces.append(printable(piece)))
    stream.put(torch.tensor([[5, 6]]))
    for token in [*TOKENIZER.encode(text), TOKENIZER.eos_token_id]:
        stream.put(torch.tensor([token]))
    assert "".join(pieces) == printable(text.strip()) and stream.finished
    assert all(unicodedata.category(c) != "Cc" or c in "\n\t" for c in "".join(pieces))


@pytest.mark.skipif(DEVICE.type != "cpu" or not packing.has_fbgemm(), reason="there are no packed weights")
def test_8_bit_weights_are_packed_once_for_a_whole_chat(chat, tiny_dir, monkeypatch):
    formats, pack = [], packing._pack
    monkeypatch.setattr(packing, "_pack", lambda weight, kind, rows: formats.append(kind) or pack(weight, kind, rows))
    chat(tiny_dir, "Hello\nAgain\n", "--decode_weights", "8bit", "--max_new_tokens", "3")
    assert formats == ["8bit"] * (2 * 4 + 1) and len(chat.prompts) == 2
