"""Seconds of a training step on a CPU: a dense model, and a mixture with Transformers' experts and with ours.

    python -m benchmarks.experts

The models have random weights and the sizes of `recipes/translation`. A batch is about 4,000 tokens of short rows.
"""

from time import perf_counter

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.probes.table import table
from morph_trl import MorphSFTConfig
from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.fastpath.scoring import score_batch
from morph_trl.models.hardware import cpu_has_bf16, use_all_cores
from morph_trl.models.layouts import accept_layouts
from morph_trl.pipeline.muon import Muon
from morph_trl.stage.recipes import find_recipe, read_recipe

ROWS, PROMPT_TOKENS, STEPS = 175, 12, 4


def seconds(architecture: str, sizes: dict, lean: bool, bf16: bool) -> list[float]:
    """The least of several steps, for the forward and backward pass and for the optimizer."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **sizes, num_key_value_heads=sizes["num_attention_heads"])
    lm, times = AutoModelForCausalLM.from_config(config).train(), []
    accept_layouts(lm)
    if lean:
        use_lean_layers(lm)
    optimizer = Muon(lm, MorphSFTConfig(use_cpu=True, bf16=bf16))
    for _ in range(STEPS):
        positions = torch.cat([torch.arange(length) for length in torch.randint(16, 30, (ROWS,))])[None]
        tokens = torch.randint(config.vocab_size, positions.shape)
        labels, start = tokens.masked_fill(positions < PROMPT_TOKENS, IGNORE), perf_counter()
        with torch.autocast("cpu", enabled=bf16):
            scores = score_batch(lm, Head(), 8192, tokens, labels, position_ids=positions)
        scores["log_probs"].mean().neg().backward()
        middle = perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        times.append((middle - start, perf_counter() - middle))
    return [min(part) for part in zip(*times, strict=True)]


def main() -> None:
    use_all_cores()
    recipe = read_recipe(find_recipe("translation"))
    dense, mixture = [stage["sft"] for stage in recipe["stages"] if "sft" in stage][:2]
    models = {"dense": (dense, True), "Transformers' experts": (mixture, False), "our experts": (mixture, True)}
    rows = [["model", "precision", "forward and backward", "Muon"]]
    for name, (stage, lean) in models.items():
        sizes = recipe["architecture_config"] | stage["architecture_config"]
        for bf16 in (False, True)[: 1 + cpu_has_bf16()]:
            found = seconds(stage["architecture"], sizes, lean, bf16)
            rows.append([name, "bf16" if bf16 else "fp32", *(f"{x:.2f}" for x in found)])
    print(table(rows))


if __name__ == "__main__":
    main()
