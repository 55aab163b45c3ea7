"""Generation that overflows, runs short of memory, or goes through Transformers' `generate`."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache, Qwen3Config

from morph_trl.fastpath import batching
from morph_trl.fastpath.backbone import unsupported_reason
from morph_trl.fastpath.kv_cache import KeyValueCache
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling, seeded
from morph_trl.utils.errors import MorphError
from tests.families import family_model
from tests.fastpath.models import varied_model
from tests.fastpath.test_sampler import PROMPTS, STOPS
from tests.tiny import tiny_model

BOTH_PATHS = pytest.mark.parametrize("arch", ["llama", "gemma2"])  # the sampler, and `generate`


def one_by_one(model, steps, stops=STOPS):
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
    return [model.generate(input_ids=torch.tensor([p]), **options)[0, len(p) :].tolist() for p in PROMPTS]


def watch_batches(model, fail_above=None):
    """The number of rows that each step's logits are computed for. More than `fail_above` run out of memory."""
    sizes, failed = [], []

    def hook(_, args):
        assert all(tensor() is None for tensor in failed), "a failed batch's tensors are still held"
        if fail_above is not None and len(args[0]) > fail_above:
            failed.append(weakref.ref(args[0]))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        sizes.append(len(args[0]))

    model.lm_head.register_forward_pre_hook(hook)
    return sizes


@BOTH_PATHS
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_an_overflow_in_fp16_names_the_dtype_that_works(arch, temperature):
    model = varied_model(arch)
    with torch.no_grad():
        for projection in ("up_proj", "down_proj"):
            getattr(model.model.layers[0].mlp, projection).weight.mul_(3e3)
    assert all(generate(model, PROMPTS, Sampling(3, STOPS, temperature)))
    with pytest.raises(MorphError, match="overflow in float16.*--dtype float32"):
        generate(model.half(), PROMPTS, Sampling(3, STOPS, temperature))


@BOTH_PATHS
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_diverged_weights_are_named_and_stop_generation_at_once(arch, temperature):
    model = varied_model(arch)
    model.model.norm.weight.data[3] = torch.nan
    steps = watch_batches(model)
    with pytest.raises(MorphError, match="model.norm.weight holds NaN.*diverged"):
        generate(model, PROMPTS, Sampling(50, STOPS, temperature))
    assert len(steps) == 1


@BOTH_PATHS
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_logit_of_one_row_at_a_later_step_is_noticed(arch, value):
    model = tiny_model(arch, **{"final_logit_softcapping": None} if arch == "gemma2" else {})
    steps = watch_batches(model)

    def spoil(module, args, logits):
        logits[..., 7] = -torch.inf  # a banned token is no fault
        if len(steps) == 3:
            logits[1, ..., 9] = value

    model.lm_head.register_forward_hook(spoil)
    assert all(generate(model, PROMPTS, Sampling(2, [])))
    steps.clear()
    with pytest.raises(MorphError, match="logits are not finite"):
        generate(model, PROMPTS, Sampling(5, []))


@BOTH_PATHS
def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same_text(arch, caplog):
    model = varied_model(arch).eval()
    expected, sizes = one_by_one(model, 6), watch_batches(model, fail_above=3)
    assert generate(model, PROMPTS, Sampling(6, STOPS), drafts=False) == expected
    assert max(sizes) == 2 and caplog.text.count("Out of memory") == 2
    assert "8 rows at once. Retrying with 4" in caplog.text


def test_one_row_that_does_not_fit_is_an_error_and_other_errors_are_not_retried(caplog):
    watch_batches(model := tiny_model(), fail_above=0)
    with pytest.raises(MorphError, match="one row does not fit"):
        generate(model, PROMPTS, Sampling(2, []))
    caplog.clear()
    (model := tiny_model()).lm_head.weight.data = torch.zeros(5, 5)
    with pytest.raises(RuntimeError, match="shapes"):
        generate(model, PROMPTS, Sampling(2, []))
    assert "Retrying" not in caplog.text


@BOTH_PATHS
def test_batches_are_sized_from_free_memory(arch, monkeypatch):
    model = varied_model(arch).eval()
    expected, sizes = one_by_one(model, 6), watch_batches(model)
    needed = batching.row_bytes(model, max(map(len, PROMPTS)), 6, padded_prefill=bool(unsupported_reason(model)))
    monkeypatch.setattr(batching, "free_memory", lambda device: 6 * needed)
    assert generate(model, PROMPTS, Sampling(6, STOPS), drafts=False) == expected and max(sizes) == 4


def test_the_estimate_covers_the_cache_that_transformers_fills():
    model = tiny_model("qwen3", head_dim=16)
    model(torch.ones(1, 50, dtype=torch.long), cache=(cache := DynamicCache()))
    real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert batching.row_bytes(model, 20, 30, False) - batching.row_bytes(model, 0, 0, False) == real
    # Qwen3-0.6B in fp16, where 64 rows of 1,500 tokens take 11 GB.
    config = Qwen3Config(hidden_size=1024, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8)
    qwen = SimpleNamespace(config=config, device=torch.device("cpu"), dtype=torch.float16)
    assert 64 * batching.row_bytes(qwen, 476, 1024, False) == pytest.approx(11.2e9, rel=0.01)


def test_the_cache_grows_with_the_completions_and_not_with_the_limit(monkeypatch):
    model, reserve, columns = varied_model("qwen3").eval(), KeyValueCache.reserve, []

    def watched(cache, tokens):
        reserve(cache, tokens)
        columns.extend(store.shape[3] for store in cache.own.layers.values())

    monkeypatch.setattr(KeyValueCache, "reserve", watched)
    stops = STOPS[::8]
    expected = one_by_one(model, 140, stops)
    assert min(map(len, expected)) < 64 and max(map(len, expected)) > 130
    assert generate(model, PROMPTS, Sampling(140, stops)) == expected and len(set(columns)) == 3
    columns.clear()
    generate(model, PROMPTS, Sampling(4000, [row[1] for row in expected if len(row) > 1] + stops))
    assert max(columns) < 100


@BOTH_PATHS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp32_modules_to_save_generate_on_a_half_precision_base(arch, dtype):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = get_peft_model(tiny_model(arch, tie_word_embeddings=False, initializer_range=0.5).to(dtype), config).eval()
    for weight in model.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    with torch.autocast("cpu", dtype):
        expected = generate(model, PROMPTS, Sampling(3, STOPS))
    assert generate(model, PROMPTS, Sampling(3, STOPS)) == expected


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_vision", "gemma4", "lfm2", "granite4", "ministral3", "gpt_oss"])
def test_a_padded_batch_gives_each_family_the_text_of_single_rows(name):
    model = family_model(name, initializer_range=0.2).eval()
    prompts = [[token + 30 for token in prompt] for prompt in PROMPTS[:3]] + [[40]]  # past the special tokens
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    expected = [model.generate(input_ids=torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]
    assert generate(model, prompts, Sampling(5, STOPS)) == expected
    assert all(generate(model, prompts, Sampling(2, STOPS, temperature=1.0)))


def test_seeding_restores_the_generator_of_the_device_in_use_and_touches_no_other(monkeypatch):
    states = {"mps": "training", "cuda": "training"}
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: states["mps"])
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: states.update(mps=state))
    monkeypatch.setattr(torch.mps, "manual_seed", lambda seed: states.update(mps=seed))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: states.update(cuda=seed))
    before = torch.get_rng_state()
    for device, inside in (("mps", 7), ("cpu", "training")):
        with seeded(7, torch.device(device)):
            assert states["mps"] == inside
            assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))
        assert states == {"mps": "training", "cuda": "training"} and torch.equal(torch.get_rng_state(), before)


def test_the_fallback_does_not_copy_a_frozen_bf16_head_for_each_row():
    model = tiny_model("gemma2", vocab_size=8192).bfloat16().requires_grad_(False)
    with torch.profiler.profile(profile_memory=True) as profiler:
        generate(model, [[5, 6, 7]] * 8, Sampling(1, []))
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < 4 * model.lm_head.weight.nbytes
