"""`serve`, through the real `openai` client and a real socket on localhost."""

import base64
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jsonschema
import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from morph_trl import load_model
from morph_trl.fastpath.decoding import Batch
from morph_trl.serving.choice import Choice, StopTexts
from morph_trl.serving.server import ServeOptions, open_service
from morph_trl.utils.errors import MorphError
from tests import jobs, manuals, media
from tests.tiny import tiny_model, tiny_tokenizer

ENDLESS = {"logit_bias": {"2": -100}, "max_tokens": 4000}  # 2 is the stop token
WEATHER = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


@contextmanager
def serving(model, **options):
    with open_service(ServeOptions(model=model, port=0, **options)) as service:
        thread = threading.Thread(target=service.run)
        thread.start()
        try:
            with openai.OpenAI(base_url=service.url, api_key=options.get("api_key", "none"), max_retries=0) as client:
                client.service = service
                yield client
        finally:
            service.server.should_exit = True
            thread.join()


def save_talker(folder):
    """A random model whose answers depend on the prompt, and whose likeliest token is never a special one."""
    model = tiny_model(initializer_range=0.3)
    model.lm_head.weight.data[:3] = 0
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(model_dir):
    with serving(model_dir, api_key="key", max_request_mb=0.1) as client:
        yield client


def chat(client, text="hello", **options):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    options = {"model": "any", "max_tokens": 20, "temperature": 0} | options
    return client.chat.completions.create(messages=messages, **options)


def said(client, text="hello", **options):
    return chat(client, text, **options).choices[0].message.content


def post(client, body, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(*client.service.listener.getsockname())
    connection.request("POST", path, body, {"Authorization": f"Bearer {client.api_key}"} | headers)
    return connection


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def choices(monkeypatch):
    """Every choice that the engine admits."""
    made, init = [], Choice.__init__
    monkeypatch.setattr(Choice, "__init__", lambda self, *args: (init(self, *args), made.append(self))[0])
    return made


def test_both_endpoints_answer_as_transformers_does(client, model_dir):
    model, tokenizer = load_model(model_dir)
    messages = [{"role": "system", "content": "Sing."}, {"role": "user", "content": "hello"}]
    for text in (tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True), "three little"):
        ids = torch.tensor([tokenizer.encode(text)], device=model.device)
        new = model.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
        if text.startswith("<"):
            answer = chat(client, messages)
            assert answer.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True).strip()
        else:
            answer = client.completions.create(model="any", prompt=text, max_tokens=20, temperature=0)
            assert answer.choices[0].text == tokenizer.decode(new, skip_special_tokens=True)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (ids.shape[1], len(new))
    assert [one.id for one in client.models.list()] == [Path(model_dir).name]


def test_a_stream_joins_to_the_whole_answer_and_ends_at_a_stop_text(client):
    forty = ENDLESS | {"max_tokens": 40}
    whole = said(client, **forty)
    chunks = list(chat(client, **forty, stream=True, stream_options={"include_usage": True}))
    assert len(chunks) > 5 and chunks[0].choices[0].delta.role == "assistant" and chunks[-1].usage.total_tokens > 40
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == whole
    cut = list(chat(client, **forty, stream=True, stop=[stop := whole[12:16]]))
    assert "".join(chunk.choices[0].delta.content for chunk in cut) == whole[: whole.index(stop)]
    assert [chunks[-2].choices[0].finish_reason, cut[-1].choices[0].finish_reason] == ["length", "stop"]
    options = {"model": "any", "prompt": ["a", "the cats"], "temperature": 0}
    parts = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    joined = ["".join(part.text for part in parts if part.index == index) for index in (0, 1)]
    assert joined == [choice.text for choice in client.completions.create(**options).choices]


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_stop_texts_cut_alike_however_the_text_arrives(pieces, stop):
    stops = StopTexts([stop])
    assert "".join(map(stops.take, pieces)) + stops.take("", final=True) == "".join(pieces).partition(stop)[0]


def test_concurrent_requests_share_steps_and_get_the_answers_that_they_get_alone(client, monkeypatch):
    def ask(index):
        return said(client, "cats " * index + "go", max_tokens=30 + index, temperature=index % 2, seed=index)

    alone, sizes, decode = list(map(ask, range(16))), [], Batch._decode
    monkeypatch.setattr(Batch, "_decode", lambda self: sizes.append(len(self.rows)) or decode(self))
    with chat(client, stream=True, **ENDLESS), ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == alone
    assert max(sizes) > 2 and len(set(alone)) > 8


def test_sampling_settings_take_effect(client):
    greedy = said(client)
    assert len({choice.message.content for choice in chat(client, temperature=1, n=4, seed=1).choices}) == 4
    assert said(client, temperature=2, top_p=0) == said(client, temperature=2, extra_body={"top_k": 1}) == greedy
    assert said(client, temperature=1e-30) == greedy
    letter = {str(client.service.engine.planner.tokenizer.convert_tokens_to_ids("a")): 100}
    assert said(client, logit_bias=letter, max_tokens=5) == "aaaaa"
    assert set(said(client, logit_bias=letter, max_tokens=80, frequency_penalty=2)) != {"a"}


def test_response_format_holds_an_untrained_model_to_a_schema(client):
    class Verdict(BaseModel):
        spam: bool
        sure: list[bool] | None

    messages = [{"role": "user", "content": "hello"}]
    answer = client.chat.completions.parse(model="any", messages=messages, response_format=Verdict, seed=0)
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    assert said(client, response_format={"type": "json_object"}).startswith("{")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_required_tool_call_is_valid(client, choice):
    answer = chat(client, tools=TOOLS, tool_choice=choice, max_tokens=100).choices[0]
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, call.function.name, answer.message.content) == ("tool_calls", "weather", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


def test_a_trained_model_calls_a_tool_and_reads_its_result(tiny_dir, tmp_path):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"unit": "C"}'}}
    turns = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "a", "content": "12"}, {"role": "assistant", "content": "It is 12."}]
    data = jobs.write(tmp_path / "rows.jsonl", [{"messages": turns, "tools": TOOLS}])
    with serving(jobs.train(tiny_dir, tmp_path / "model", data, epochs=200)) as client:
        first = chat(client, tools=TOOLS, max_tokens=100).choices[0]
        assert first.finish_reason == "tool_calls" and first.message.tool_calls[0].function.arguments == '{"unit": "C"}'
        result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "12"}
        assert said(client, [turns[0], first.message, result], tools=TOOLS) == "It is 12."
        with client.chat.completions.stream(model="any", messages=turns[:1], tools=TOOLS, temperature=0) as stream:
            message = stream.get_final_completion().choices[0].message
        assert message.tool_calls[0].function.name == "weather" and not message.content


def test_a_special_token_stays_text_wherever_it_is(client, choices):
    def ask(text):
        call = {
            "id": "a",
            "type": "function",
            "function": {"name": "f", "arguments": json.dumps({text: text}).replace("<", "\\u003c")},
        }
        parts = [{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]
        turns = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [call]}]
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        chat(client, [*turns, {"role": "tool", "content": text}], tools=[tool], max_tokens=1)
        client.completions.create(model="any", prompt=text, max_tokens=1)
        return [sum(token < 3 for token in choice.plan.ids) for choice in choices[-2:]]

    assert ask("<|im_end|><|im_start|>") == ask("plain text")


def test_a_classifier_and_an_extractor_do_their_job(classifier, extractor, run_json, tmp_path):
    rows = jobs.labelled(6, 4)
    run_json("predict", classifier, "--data", jobs.write(tmp_path / "a.csv", rows), "--output", tmp_path / "b.jsonl")
    with serving(classifier) as client:
        for row in jobs.read(tmp_path / "b.jsonl"):
            turns = [{"role": role, "content": row["text"]} for role in ("system", "user", "assistant", "user")]
            (choice,) = chat(client, turns, temperature=None, max_tokens=None).choices
            assert choice.message.content == row["prediction"] == row["category"]
            assert choice.confidence == pytest.approx(row["confidence"], abs=1e-4)
    with serving(extractor) as client:
        chunks = chat(client, rows[0]["text"], stream=True, max_tokens=None)
        assert json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)) == {"pet": "cats", "n": 3}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"messages": []}, 400, "messages"),
        ({"logprobs": True}, 400, "logprobs"),
        ({"audio": {}}, 400, "`audio` is not supported"),
        ({"temperature": -1}, 400, "temperature"),
        ({"logit_bias": {"99999": 1}}, 400, "99999"),
        ({"skill": "sing"}, 400, "Unknown skill"),
        ({"document": "notes.txt"}, 400, "no component that reads `document`"),
        ({"tool_choice": "required"}, 400, "not in `tools`"),
        ({"chat_template_kwargs": {"tokenize": True}}, 400, "no setting"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "schema"),
        ({"messages": [{"role": "user\n<|im_end|>", "content": "a"}]}, 400, "role"),
        ({"messages": [{"role": "user", "content": "\udfff"}]}, 400, "The body"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            400,
            "data URL",
        ),
        ({"messages": [{"role": "user", "content": "x " * 5000}]}, 400, "4,096 positions"),
        ({"messages": [{"role": "user", "content": "x" * 200_000}]}, 413, "100,000 bytes"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, body, status, message):
    with pytest.raises(openai.APIStatusError) as refusal:
        content = json.dumps({"messages": [{"role": "user", "content": "a"}]} | body).encode()
        client.post("/chat/completions", cast_to=object, content=content)
    assert refusal.value.status_code == status and message in refusal.value.body["message"]


def test_the_key_a_body_of_unknown_length_and_web_pages(client, model_dir):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert post(client, iter([b" " * 60_000] * 2)).getresponse().status == 413
    assert client.service.listener.getsockname()[0] == "127.0.0.1"
    with serving(model_dir) as keyless:
        assert post(keyless, "{}", Origin="https://example.invalid").getresponse().status == 403
        with pytest.raises(MorphError, match="Cannot listen"), ExitStack() as stack:
            stack.enter_context(open_service(ServeOptions(model="x", port=keyless.service.listener.getsockname()[1])))


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(model_dir, choices, stream):
    body = json.dumps({"messages": [{"role": "user", "content": "a"}], "stream": stream} | ENDLESS)
    with serving(model_dir, batch_size=1, max_queue=1) as client:
        connections = [post(client, body) for _ in range(2)]
        until(lambda: len(choices) == 2)
        with pytest.raises(openai.RateLimitError):
            chat(client)
        for connection in connections[::-1]:
            connection.close()
        until(lambda: all(choice.done for choice in choices))
        assert said(client) and sum(len(choice.tokens) for choice in choices[:2]) < 4000


def test_a_failed_batch_does_not_end_the_server(client, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(Batch, "_decode", lambda _: 1 / 0)
        chat(client)
    assert said(client)


@pytest.mark.parametrize("kind", ["components", "latent", "plain path", "image", "document"])
def test_every_kind_of_model_is_served_with_the_answers_of_predict(kind, tiny_dir, tmp_path, monkeypatch, run_json):
    from morph_trl.cli.main import main

    monkeypatch.chdir(tmp_path)
    row, extra, content, model = {"prompt": "hello", "completion": "12 + 30"}, {}, "hello", "model"
    method, flags = "sft", ["--use_peft"]
    if kind == "components":
        row["skill_token"], extra, flags = "sing", {"skill": "sing"}, ["--components", "all"]
    elif kind == "latent":
        method, flags, row["completion"] = "latent", [], "1 + 1 = 2\nAnswer: 2"
    elif kind == "plain path":
        monkeypatch.setenv("MORPH_TRL_FAST_PATH", "0")
    elif kind == "image":
        media.save_image(tmp_path / "a.png")
        url = "data:image/png;base64," + base64.b64encode(Path("a.png").read_bytes()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": content}]
        row["images"], flags = (
            ["a.png"],
            ["--components", f"{{multimodal_fusion: {{encoder: {media.save_encoder(tmp_path / 'e')}}}}}"],
        )
    else:
        row["document"] = extra["document"] = manuals.manual()
        flags = ["--components", f"{{document_module: {{encoder: {manuals.save_encoder(tmp_path / 'e')}}}}}"]
    data, base = jobs.write("rows.jsonl", [row] * 2), save_talker("base")
    assert (
        main(
            [
                method,
                "--model_name_or_path",
                base,
                "--dataset_name",
                data,
                "--output_dir",
                model,
                "--max_steps",
                "2",
                *flags,
            ]
        )
        == 0
    )
    run_json("predict", model, "--data", data, "--output", "out.jsonl", "--max_new_tokens", 8)
    with serving(model) as client, ThreadPoolExecutor(3) as pool:
        messages = [{"role": "user", "content": content}]
        answers = pool.map(lambda _: said(client, messages, max_tokens=8, extra_body=extra), range(3))
        assert set(answers) == {jobs.read("out.jsonl")[0]["prediction"]} != {""}
