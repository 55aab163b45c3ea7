"""The Go template for Ollama."""

import ast
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from morph_trl.data.chat import set_default_system
from morph_trl.data.templates import apply_template
from morph_trl.shipping.modelfile import Frame, modelfile
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def test_a_modelfile_that_ollama_has_run():
    assert modelfile("model.gguf", tiny_tokenizer(), raw=False).splitlines() == [
        'FROM "./model.gguf"',
        r'TEMPLATE """{{ if .System }}{{ "<|im_start|>system\n" }}{{ .System }}{{ "<|im_end|>\n<|im_start|>user\n" }}',
        r'{{- else }}{{ "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n" }}{{ end }}',
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        r'{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}'
        r'{{ else }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ end }}',
        r'{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ "<|im_end|>\n<|im_start|>user\n" }}'
        "{{ end }}",
        '{{- end }}{{ end }}"""',
        'PARAMETER stop "<|im_end|>"',
        "PARAMETER repeat_penalty 1",
    ]


@pytest.mark.parametrize(
    ("template", "frame"),
    [
        ("user_assistant", ("User: ", "System: ", "\nUser: ", "\nAssistant: ", "\n<|im_end|>User: ", "\nAssistant:")),
        ("qa", ("Q: ", "", "\n\nQ: ", "\nA: ", "<|im_end|>\nQ: ", "\nA:")),
    ],
)
def test_the_frame_of_a_built_in_template_leaves_bos_to_ollama(template, frame):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    apply_template(tokenizer, template, conversational=True)
    assert tokenizer.chat_template.startswith("{{ bos_token }}") and Frame.of(tokenizer) == Frame(*frame)


def test_a_template_that_numbers_its_turns_is_reported(caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}. {{ m['content'] }}<|im_end|>{% endfor %}"
    assert "TEMPLATE" not in modelfile("model.gguf", tokenizer, raw=False) and "no TEMPLATE" in caplog.text
    assert "im_end" not in modelfile("model.gguf", tokenizer, raw=True).splitlines()[1]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(['"""', '"', "\n", "\\", "{{ .Prompt }}", "\t", "\xa0", "猫", "%s"]), min_size=1))
def test_a_system_prompt_stays_text(pieces):
    set_default_system(TOKENIZER, system := "".join(pieces))
    lines = modelfile("model.gguf", TOKENIZER, raw=False).splitlines()
    (literal,) = re.fullmatch(r'\{\{- else \}\}\{\{ ("[^"]*") \}\}\{\{ end \}\}', lines[2]).groups()
    assert len(lines) == 9 and literal.isprintable()  # Ollama's parser drops what is not
    assert ast.literal_eval(literal) == f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
