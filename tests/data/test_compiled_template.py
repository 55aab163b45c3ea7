"""The direct call of a compiled template gives the text and the errors of `apply_chat_template`."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from morph_trl.data.chat import render
from morph_trl.data.compiled_template import render_plain
from morph_trl.utils.errors import MorphError
from tests.data.spans import assistant, published, user
from tests.tiny import tiny_tokenizer

NAMES = "smollm2 qwen2_5 qwen3 qwen3_training llama3 gemma3 gemma4 mistral phi3 deepseekv3 glm4moe olmo3_think lfm2"
TEXT = st.lists(st.sampled_from(["a", " ", "\n", "<think>", "</think>", "{{ x }}", '"', "猫"]), max_size=5).map("".join)
TURN = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "system", "tool"]), "content": TEXT},
    optional={"weight": st.sampled_from([0, 1, None]), "name": TEXT, "thinking": TEXT, "items": TEXT},
)
CHATS = st.lists(TURN, max_size=3) | st.tuples(TEXT.map(user), TEXT.map(assistant)).map(list)
tokenizer_of = cache(published)


def assert_as_stock(tokenizer, messages, prompt=False):
    try:
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    except Exception as error:
        with pytest.raises(MorphError) as raised:
            render(tokenizer, messages, prompt)
        assert str(raised.value).endswith(str(error))
    else:
        assert render(tokenizer, messages, prompt) == expected


@pytest.mark.parametrize("name", NAMES.split())
@given(CHATS, st.booleans())
@settings(max_examples=25)
def test_a_published_template_renders_and_refuses_the_same(name, messages, prompt):
    assert render_plain(tokenizer_of(name), [user("Hi")], True)
    assert_as_stock(tokenizer_of(name), messages, prompt)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }} {{ tools }} {{ documents }} {{ eos_token }} {{ bos_token is defined }}",
        "{% for key, value in messages[0].items() %}{{ key }}{{ loop.index0 }}{{ loop.last }}{% endfor %}",
        "{% set tools = 1 %}{% set range = 2 %}{% set ns = namespace(a=dict(b=1)) %}{{ ns.a.b }}{{ tools }}",
        "{{ messages[0].missing is defined }}{{ '{}!'.format(messages[0].content) }}",
        "{{ messages[0].pop('role') }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].content.__class__.__name__ }}",
        "{% for m in messages %}{{ loop._iterable[0] }}{% endfor %}",
        "{{ raise_exception('No.') }}",
        "{% if %}",
        {"default": "{{ messages[0].content }}"},
    ],
)
def test_variables_and_the_sandbox_are_those_of_transformers(template):
    tokenizer, messages = tiny_tokenizer(), [user("Hi") | {"items": "a key"}]
    tokenizer.chat_template = template
    for eos in ("<|im_end|>", "<|endoftext|>"):  # the second render has the sandbox's verdicts cached
        tokenizer.eos_token = eos
        assert_as_stock(tokenizer, messages)
    assert messages == [user("Hi") | {"items": "a key"}]


def test_a_tokenizer_that_renders_by_itself_is_asked():
    subclassed, patched = tiny_tokenizer(), tiny_tokenizer()
    subclassed.__class__ = type("Own", (type(subclassed),), {"apply_chat_template": lambda *_, **__: "own"})
    patched.apply_chat_template = lambda *_, **__: "own"
    assert render(subclassed, [user("Hi")]) == render(patched, [user("Hi")]) == "own"
