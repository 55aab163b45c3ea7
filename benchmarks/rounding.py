"""What packed weights cost in accuracy, and what drafts gain: `python -m benchmarks.rounding`. For a CPU."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.inputs import add_input_flags, prepared_inputs
from morph_trl.fastpath.attention import TreeLayout
from morph_trl.fastpath.plan import TokenRow, plan_passes
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.common import head_logits

PASSAGES, QUESTIONS = "instruct/xquad_en_reading.jsonl", "gsm8k/test.jsonl"


def column(file: Path, name: str, count: int) -> list[str]:
    return list(dict.fromkeys(json.loads(line)[name] for line in file.read_text("utf-8").splitlines()))[:count]


def rounding(model: Any, texts: list[list[int]], name: str, weights: str, in_bf16: bool = False) -> str:
    """A table row: the sampler's logits on `texts` against those of the model's own fp32 forward pass."""
    sampler, moved, losses, same = Sampler(model, None if in_bf16 else weights), [], [], []
    for ids in texts:
        tokens, (plan,) = torch.tensor([ids]), plan_passes([TokenRow(np.array(ids))], len(ids))
        with torch.no_grad():
            exact = model(input_ids=tokens).logits[0]
        with torch.autocast("cpu", enabled=in_bf16), sampler.prepared(64, 64) as backbone:
            hidden = backbone(tokens, torch.arange(len(ids))[None], TreeLayout(plan, model.device), None)
            found = head_logits(sampler.lm, hidden)
        moved.append(torch.stack([(found - exact).abs().mean(1), (found - exact).abs().amax(1)]))
        same.append(found.argmax(1) == exact.argmax(1))
        losses.append(
            torch.stack([-x[:-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0] for x in (exact, found)])
        )
    (means, maxima), (before, after) = torch.cat(moved, 1), torch.cat(losses, 1).mean(1).exp()
    agreement = torch.cat(same).float().mean()
    return f"| {name} | {means.mean():.1e} | {maxima.max():.1e} | {agreement:.2%} | {before:.3f} → {after:.3f} |"


def drafting(model: Any, prompts: list[list[int]], stop: int, name: str) -> str:
    """A table row: tokens a second of single greedy rows, without drafts and with them, in alternation."""
    sampler, seconds, texts = Sampler(model), {False: 0.0, True: 0.0}, {False: [], True: []}
    sampler.generate(prompts[:1], Sampling(16, []))
    for prompt in prompts:
        for sampler.drafts in (False, True):
            start = time.perf_counter()
            texts[sampler.drafts] += sampler.generate([prompt], Sampling(128, [stop]))
            seconds[sampler.drafts] += time.perf_counter() - start
    off, on = (sum(map(len, texts[drafts])) / seconds[drafts] for drafts in (False, True))
    same = sum(a == b for a, b in zip(texts[False], texts[True], strict=True))
    return f"| {name} | {off:.0f} | {on:.0f} | {same} of {len(prompts)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_flags(parser)
    args = parser.parse_args()
    with prepared_inputs(args.model, args.data, [PASSAGES, QUESTIONS]) as inputs:
        model, tokenizer = workloads.load(inputs.model, torch.device("cpu"), torch.float32)
        passages, questions = (
            column(inputs.data / PASSAGES, "context", 24),
            column(inputs.data / QUESTIONS, "question", 6),
        )
        print(f"Model: {inputs.model_label}. Data: {inputs.data_label}.\n")
    model, texts = workloads.with_trained_adapter(model).eval(), [tokenizer.encode(text) for text in passages]
    copying = [f"{passage}\n\nCopy the passage above, word for word." for passage in passages[:6]]
    print("| Prompts | No drafts | Drafts | Equal texts |\n|---|---|---|---|")
    for name, contents in (("Copy a passage", copying), ("GSM8K", questions)):
        chats = [[{"role": "user", "content": content}] for content in contents]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        print(drafting(model, prompts, tokenizer.eos_token_id, name), flush=True)
    print(f"\nOver {sum(map(len, texts)):,} tokens:\n")
    print("| Weights | Mean logit error | Largest | Same top token | Perplexity |\n|---|---|---|---|---|")
    for name, weights, in_bf16 in (("16-bit", "16bit", False), ("8-bit", "8bit", False), ("under bf16", "", True)):
        print(rounding(model, texts, name, weights, in_bf16), flush=True)
    print(rounding(model.merge_and_unload(), texts, "16-bit, of weights stored in fp32", "16bit"))


if __name__ == "__main__":
    main()
