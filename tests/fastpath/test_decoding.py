"""Continuous batching, shared prefixes, drafts, chat's cache and static steps, against Transformers' `generate`."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.fx.experimental.proxy_tensor import make_fx

from morph_trl.fastpath import decoding, drafts, graphs, requests, step
from morph_trl.fastpath.kv_cache import KeyValueCache
from morph_trl.fastpath.sampler import Sampler, generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.architectures import ARCHITECTURES
from tests.fastpath.models import varied_model
from tests.fastpath.test_sampler import PROMPTS, STOPS
from tests.tiny import tiny_model
from tests.trainers.sides import with_lora

RNG = random.Random(1)
DOCUMENTS = [RNG.choices(range(3, 300), k=length) for length in (20, 31)]
QUESTIONS = [[*DOCUMENTS[i % 2], *RNG.choices(range(3, 300), k=i // 4)] for i in range(11)] + [[7, 8], [299]]


def expected(model, prompts, steps, stops=STOPS):
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": stops or None, "pad_token_id": 0}
    return [model.generate(input_ids=torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]


def watch_passes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes


def traced(function, tokens, lengths):
    """Like a CUDA graph: it repeats the recorded operations on fixed shapes, and cannot read a value on the host."""
    graph, shape = make_fx(lambda *inputs: function(*inputs))(tokens, lengths), tokens.shape

    def replay(tokens, lengths):
        assert tokens.shape == shape
        return graph(tokens, lengths)

    return replay


def as_on_a_gpu(monkeypatch):
    """Several steps between reads, the model's own modules, and no look at a mask's values."""
    monkeypatch.setattr(decoding, "steps_per_read", lambda device: 4)
    monkeypatch.setattr(Sampler, "_choose_weights", lambda *_: None)
    monkeypatch.setattr(step, "_attend_and_weigh", step.attend_by_matmul)


@pytest.fixture
def sharing(monkeypatch):
    monkeypatch.setattr(requests, "_SHARE_FROM_TOKENS", 8)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_shared_prefixes_in_a_refilled_batch_give_the_text_of_generate(arch, sharing, monkeypatch):
    model = with_lora(varied_model(arch)).eval()
    texts = expected(model, QUESTIONS, 12)
    assert generate(model, QUESTIONS, Sampling(12, STOPS), batch_size=4) == texts
    as_on_a_gpu(monkeypatch)
    assert generate(model, QUESTIONS, Sampling(12, STOPS), batch_size=4) == texts


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 31), st.lists(st.integers(3, 5), max_size=3)), min_size=1),
    st.integers(1, 6),
    st.integers(1, 14),
    st.sampled_from([1, 5]),
)
def test_any_prompts_and_batch_size_give_the_text_of_single_rows(parts, batch_size, steps, per_read):
    model = varied_model("qwen2").eval()
    prompts = [[*[*DOCUMENTS, []][which][:length], *tail] or [3] for which, length, tail in parts[:9]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests, "_SHARE_FROM_TOKENS", 4)
        patch.setattr(decoding, "steps_per_read", lambda device: per_read)
        patch.setattr(decoding, "INFERENCE_BUDGET", 24)
        assert generate(model, prompts, Sampling(steps, STOPS), batch_size) == expected(model, prompts, steps)


def test_a_waiting_prompt_takes_a_finished_rows_place():
    model = varied_model("llama").eval()
    shapes = watch_passes(model)
    completions = generate(model, PROMPTS, Sampling(14, STOPS), batch_size=3, drafts=False)
    last_prefill = max(place for place, (_, columns) in enumerate(shapes) if columns > 1)
    steps = [rows for rows, columns in shapes[:last_prefill] if rows > 1]
    assert len({len(completion) for completion in completions}) > 2 and set(steps) == {3}


def test_a_prefix_is_stored_once_and_computed_once_however_late_its_rows_enter(monkeypatch):
    model, document = varied_model("llama").eval(), RNG.choices(range(3, 300), k=400)
    prompts, shapes, stored, add = (
        [[*document, token] for token in range(3, 15)],
        watch_passes(model),
        [],
        KeyValueCache.add,
    )

    def watched(cache, *args):
        add(cache, *args)
        stored.append(sum(store.slots * store.columns for store in (cache.own, cache.shared)))

    monkeypatch.setattr(KeyValueCache, "add", watched)
    completions = generate(model, prompts, Sampling(6, STOPS), batch_size=4, drafts=False)
    assert sum(rows * columns for rows, columns in shapes) == 400 + sum(map(len, completions))
    assert len(stored) > 2 and max(stored) == 400 + 4 * 6
    assert completions == expected(model, prompts, 6)


@pytest.mark.parametrize(
    ("tokens", "limit", "draft"),
    [
        ([1, 2, 3, 4], 7, []),
        ([1, 2, 3, 9, 1], 7, []),  # one token is no evidence
        ([1, 2, 3, 4, 9, 1, 2], 7, [3]),
        ([1, 2, 3, 4, 5, 6, 9, 3, 8, 1, 2, 3], 7, [4, 5]),  # the longest match, not the latest
        ([1, 2, 3, 1, 2, 4, 9, 1, 2], 7, [4]),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4], 2, [5, 6]),
        ([9, 1, 2, 1, 2, 1, 2, 1, 2], 7, [1, 2, 1, 2, 1]),
        ([5], 7, []),
    ],
)
def test_a_draft_continues_the_longest_earlier_match(tokens, limit, draft):
    assert drafts.look_up(np.array(tokens), limit) == draft


def test_drafts_save_passes_on_text_that_repeats():
    model = tiny_model(vocab_size=20, eos_token_id=None, pad_token_id=None).eval()  # so few tokens that it loops
    (text,), shapes = expected(model, [[5, 6, 7]], 100, []), watch_passes(model)
    assert generate(model, [[5, 6, 7]], Sampling(100, [])) == [text] and len(shapes) < 50
    assert max(rows * columns for rows, columns in shapes[1:]) <= drafts.STEP_TOKENS


def test_drafts_leave_the_distribution_of_samples_as_it_is():
    model = tiny_model(vocab_size=3, eos_token_id=None, pad_token_id=None, initializer_range=0.15).eval()
    prompt, count = [0, 0, 1, 0, 2, 1, 1, 2, 2, 0], 600  # every pair of tokens is in it, so there is always a draft
    texts = torch.cartesian_prod(*[torch.arange(3)] * 3)
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor([prompt] * 27), texts], 1)).logits[:, -4:-1].double()
    chances = logits.log_softmax(-1).gather(2, texts[:, :, None]).sum((1, 2)).exp()
    shapes = watch_passes(model)
    torch.manual_seed(0)
    drawn = Counter(map(tuple, generate(model, [prompt] * count, Sampling(3, [], 1.0), batch_size=1)))
    assert shapes.count((1, 2)) == count
    assert chisquare([drawn[tuple(text)] for text in texts.tolist()], chances * count).pvalue > 0.01


class Collected(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize("arch", ["llama", "qwen3", "gpt2"])
def test_a_chat_computes_only_what_is_new_in_each_turn(arch):
    model = varied_model(arch).eval()
    sampler, shapes, prompt = Sampler(model), watch_passes(model), DOCUMENTS[0]
    # Follow-ups, an edited history, and the same prompt again.
    for keep, added, computed in ((None, [], 20), (None, [4, 5, 6], 4), (9, [7, 7], 2), (11, [], 1)):
        prompt = prompt[:keep] + added
        (text,), streamer = expected(model, [prompt], 5, []), Collected()
        shapes.clear()
        sampler.stream(prompt, Sampling(5, []), streamer)
        assert streamer == [prompt, *([token] for token in text), None] and shapes[0] == (1, computed)
        prompt = prompt + text


def test_a_chat_follows_the_settings_that_the_sampler_lacks():
    model, streamer = varied_model("llama").eval(), Collected()
    model.generation_config.suppress_tokens = expected(model, DOCUMENTS[:1], 1, [])[0]
    Sampler(model).stream(DOCUMENTS[0], Sampling(1, []), streamer)
    assert streamer[1] == expected(model, DOCUMENTS[:1], 1, [])[0] != model.generation_config.suppress_tokens


@pytest.fixture
def with_graphs(monkeypatch):
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setenv(graphs.SWITCH, "1")


@pytest.mark.parametrize("arch", ["llama", "qwen3", "gemma3_text", "gpt2"])
def test_static_steps_can_be_recorded_and_replayed(arch, with_graphs, monkeypatch):
    monkeypatch.setattr(graphs, "record", traced)
    monkeypatch.setattr(decoding, "_GRAPH_SPARE_COLUMNS", 32)  # so that the cache grows,
    monkeypatch.setattr(decoding, "_GRAPH_ROWS", 1)  # and the batch shrinks
    model, stops = with_lora(varied_model(arch)).eval(), STOPS[::4]
    sampler = Sampler(model)
    assert sampler.generate(PROMPTS[:5], Sampling(70, stops), batch_size=3) == expected(model, PROMPTS[:5], 70, stops)
    assert sampler.graph.failure is None and sampler.graph.replays > 40


def refuses(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


def runs_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def ignores_its_inputs(function, tokens, lengths):
    output = function(tokens, lengths)
    return lambda *_: output


@pytest.mark.parametrize(
    ("record", "reason"),
    [(refuses, "capture raised"), (runs_out_of_memory, "out of memory"), (ignores_its_inputs, "differs")],
)
def test_a_graph_that_fails_or_is_wrong_gives_way_to_eager_steps(record, reason, with_graphs, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "record", record)
    model = varied_model("llama").eval()
    assert generate(model, PROMPTS, Sampling(14, STOPS), batch_size=3) == expected(model, PROMPTS, 14)
    assert caplog.text.count("without CUDA graphs") == 1 and reason in caplog.text


def test_a_users_hook_sees_every_step(with_graphs, monkeypatch):
    monkeypatch.setattr(graphs, "record", traced)
    model = varied_model("llama").eval()
    shapes = watch_passes(model)
    generate(model, PROMPTS[:1], Sampling(14, []), drafts=False)
    assert len(shapes) == 14


def test_the_hooks_of_checkpointing_leave_graphs_on():
    model = with_lora(varied_model("llama"))
    model.enable_input_require_grads()
    assert model.get_input_embeddings()._forward_hooks and not graphs.has_foreign_hooks(model)


def test_off_the_cpu_the_device_is_read_once_in_eight_steps(monkeypatch):
    per_read, reads, record = decoding.steps_per_read(torch.device("cuda")), [], decoding.Batch._record
    monkeypatch.setattr(decoding, "steps_per_read", lambda device: per_read)
    monkeypatch.setattr(decoding.Batch, "_record", lambda batch, drawn: reads.append(1) or record(batch, drawn))
    generate(varied_model("llama"), PROMPTS, Sampling(33, []))
    assert len(reads) == 1 + 4


def test_identical_rows_go_through_the_model_once_and_still_part(monkeypatch):
    model, prompts, sampling = (
        varied_model("llama"),
        [QUESTIONS[0]] * 12 + [[7, 8]] * 12,
        Sampling(5, STOPS, 1.0, top_k=2),
    )

    def sample():
        torch.manual_seed(0)
        return generate(model, prompts, sampling)

    shapes, once = watch_passes(model), sample()
    rows = [rows for rows, _ in shapes[1:]]
    assert rows[0] <= 4 < len(set(map(tuple, once)))
    monkeypatch.setattr(decoding.Duplicates, "among", lambda _: None)
    shapes.clear()
    assert sample() == once and shapes[1][0] == sum(len(completion) > 1 for completion in once) > 12
