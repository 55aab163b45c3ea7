import json
from pathlib import Path

import pytest
import torch

from morph_trl import get_task, load_model
from morph_trl.data.templates import encode_prompt, stop_token_ids
from morph_trl.evaluation.completions import Decoding
from morph_trl.fastpath.beams import beam_search
from morph_trl.fastpath.sampling import Sampling
from tests.fastpath.models import varied_model
from tests.tiny import save_tiny

PROMPTS = ["once upon a time she said", "three", "little cats said hello", "and then"]


@torch.no_grad()
def plain_beams(model, prompt, width, length):
    """With no stop token, so that every beam has the same length."""
    beams = [(0.0, [])]
    for _ in range(length):
        tops = [model(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(0).topk(width) for _, ids in beams]
        longer = [
            (score + value, [*ids, token])
            for (score, ids), top in zip(beams, tops, strict=True)
            for value, token in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        beams = sorted(longer, reverse=True)[:width]
    return beams[0][1]


@pytest.mark.parametrize("arch", ["llama", "mixtral", "gpt2"])
def test_batches_of_any_lengths_find_what_a_plain_search_finds(arch):
    model, prompts = varied_model(arch).eval(), [[5, 6], [7, 8, 9, 10, 11], [12], [13, 14, 15], [16, 17]]
    model.generation_config.eos_token_id = None
    found = beam_search(model, prompts, Sampling(5, []), 3, 6, None)
    assert found == [plain_beams(model, prompt, 3, 5) for prompt in prompts]
    assert found != [plain_beams(model, prompt, 1, 5) for prompt in prompts]


def test_eval_and_predict_search_and_refuse_what_they_would_ignore(tmp_path, monkeypatch, run_json, error_of):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = load_model(save_tiny("model", initializer_range=0.3))
    turns = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    rows = [{"messages": [*turn, {"role": "assistant", "content": "cats"}]} for turn in turns]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts, sampling = [encode_prompt(tokenizer, turn) for turn in turns], Sampling(5, stop_token_ids(tokenizer))
    searched, greedy = (beam_search(model, prompts, sampling, beams, 1, None) for beams in (4, 1))
    assert searched != greedy
    for command, column in (("predict", "prediction"), ("eval", "completion")):
        given = [command, "model", "--data", "rows.jsonl", "--max_new_tokens", "5", "--output", f"{command}.jsonl"]
        assert "does not sample" in error_of(*given, "--num_beams", "4", "--temperature", "1")
        assert "from 1 to 64" in error_of(*given, "--num_beams", "0")
        run_json(*given, "--num_beams", "4")
        texts = [json.loads(line)[column].strip() for line in Path(f"{command}.jsonl").read_bytes().splitlines()]
        assert texts == [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in searched]
    with pytest.raises(ValueError, match="has no beam search"):
        Decoding.of(get_task("classification"), 1, None, None, 8, 0, num_beams=2)
