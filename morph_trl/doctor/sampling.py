"""Checks of the sampler against Transformers' `generate`."""

import torch
from peft import PeftModel
from torch import Tensor

from morph_trl.doctor.sandbox import QUESTIONS, CheckFailed, CheckSkipped, Precision, Sandbox
from morph_trl.fastpath.agreement import TOLERANCES
from morph_trl.fastpath.graphs import StepGraph
from morph_trl.fastpath.packing import Weights
from morph_trl.fastpath.sampler import Sampler, generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.loading import load_model

NO_SAMPLER = "Switch off the sampler: MORPH_TRL_FAST_PATH=0, or in GRPO `--fast_path false`."
_STEPS, _TOP_K = 16, 3
_GRAPH_STEPS = 300  # enough for the KV cache to grow once
_PACKED_SLACK: dict[Weights, float] = {"16bit": 0.01, "8bit": 0.1}  # in logits


def against_generate(sandbox: Sandbox, precision: Precision) -> str:
    """Greedy tokens are `generate`'s, except after a tie within rounding; sampled ones are among the top k."""
    model, tokenizer = load_model(sandbox.adapter, dtype=precision.dtype, load_in_4bit=precision.four_bit)
    prompts = [tokenizer.encode(question) for question in (*QUESTIONS, QUESTIONS[0])]
    # A random model never stops. With a token of the first row as the stop, rows leave the batch at different steps.
    stops = [_greedy(model, prompts[0], [tokenizer.eos_token_id], _STEPS // 2)[-1]]
    expected = [_greedy(model, prompt, stops, _STEPS) for prompt in prompts]
    slack = 3 * TOLERANCES[precision.dtype][0]  # the tolerance is for a mean, and this is for the worst token
    try:
        torch.manual_seed(0)
        greedy = generate(model, prompts, Sampling(_STEPS, stops))
        sampled = generate(model, prompts, Sampling(_STEPS, stops, temperature=1.0, top_k=_TOP_K))
        for rows, rank in ((greedy, 1), (sampled, _TOP_K)):
            for prompt, row in zip(prompts, rows, strict=True):
                if len(row) != next((i + 1 for i, token in enumerate(row) if token in stops), _STEPS):
                    raise CheckFailed("the sampler does not end a row at its stop token or its length limit")
                if not (gap := _below_rank(model, prompt, row, rank).max().item()) <= slack:
                    raise CheckFailed(f"the sampler chose a token {gap:.2g} logits below the model's top {rank}")
        if sampled == greedy:
            raise CheckFailed("the sampler ignores the temperature")
    except Exception as error:
        raise CheckFailed.of(error, NO_SAMPLER) from error
    same = sum(ours == theirs for ours, theirs in zip(greedy, expected, strict=True))
    ties = "" if same == len(prompts) else ", and the rest diverge at a tie within rounding"
    return f"{same} of {len(prompts)} greedy completions equal `generate`'s{ties}"


def packed_weights(sandbox: Sandbox) -> str:
    """Greedy tokens from 16- and 8-bit weights are the model's own best, within their rounding."""
    model, tokenizer = load_model(sandbox.adapter, dtype=torch.float32)
    if reason := Sampler(model).cannot_round():
        raise CheckSkipped(f"16- and 8-bit decoding is off: {reason}")
    prompt, gaps = tokenizer.encode(QUESTIONS[0]), []
    for weights, slack in _PACKED_SLACK.items():
        (row,) = generate(model, [prompt], Sampling(_STEPS, []), weights=weights, drafts=False)
        gaps.append(_below_rank(model, prompt, row, 1).max().item())
        if not gaps[-1] <= slack:
            raise CheckFailed(f"{weights} weights chose a token {gaps[-1]:.2g} logits below the model's best")
    return f"greedy tokens from 16- and 8-bit weights are at most {max(gaps):.1g} logits below the model's best"


def cuda_graphs(sandbox: Sandbox, precision: Precision) -> str:
    """Steps replayed from a CUDA graph choose the model's own best tokens, as rows finish and the cache grows."""
    model, tokenizer = load_model(sandbox.adapter, dtype=precision.dtype)
    sampler, prompts = Sampler(model), [tokenizer.encode(question) for question in QUESTIONS]
    sampler.graph = graph = StepGraph()
    stops = [_greedy(model, prompts[0], [tokenizer.eos_token_id], _STEPS // 2)[-1]]
    for sampling in (Sampling(_STEPS, stops), Sampling(_GRAPH_STEPS, [])):
        rows = sampler.generate(prompts, sampling, batch_size=2)
        if graph.failure:
            raise CheckFailed(graph.failure)
        gap = max(_below_rank(model, prompt, row, 1).max().item() for prompt, row in zip(prompts, rows, strict=True))
        if not gap <= 3 * TOLERANCES[precision.dtype][0]:
            raise CheckFailed(f"a replayed step chose a token {gap:.2g} logits below the model's best")
    if not graph.replays:
        raise CheckSkipped("the sampler is off")
    return f"{graph.replays} replayed steps choose the model's best tokens"


def _greedy(model: PeftModel, prompt: list[int], stops: list[int], steps: int) -> list[int]:
    input_ids = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": stops}
    rows = model.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), **options)
    return rows[0, len(prompt) :].tolist()


@torch.no_grad()
def _below_rank(model: PeftModel, prompt: list[int], completion: list[int], rank: int) -> Tensor:
    """For each token of `completion`, how far its logit is below the `rank`-th best, by the model's own forward."""
    input_ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(input_ids=input_ids).logits[0, len(prompt) - 1 : -1].float()  # [completion, vocabulary]
    return logits.topk(rank).values[:, -1] - logits.gather(1, input_ids[0, len(prompt) :, None])[:, 0]


def in_grpo(sandbox: Sandbox, precision: Precision) -> str:
    """A GRPO step, in which the sampler runs under autocast on an adapter that is being trained."""
    return f"a step in {precision} moves the adapter by {sandbox.train('grpo', precision).update:.1e}"
