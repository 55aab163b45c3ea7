"""An Ollama Modelfile. Ollama's templates are Go's, so one is made from what the Jinja template puts between turns."""

import re
from dataclasses import dataclass
from typing import Any

from morph_trl.data.chat import Message, fit, render
from morph_trl.data.masks import opening_ids
from morph_trl.data.templates import stop_token_ids, template_name
from morph_trl.errors import MorphError
from morph_trl.log import logger
from morph_trl.tools.trained import trained_tools

_SLOT = re.compile("\ue000(\\d)\ue001")
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_CONVERSATION = """\
{{ if .System }}%(before_system)s{{ .System }}%(after_system)s
{{- else }}%(opening)s{{ end }}
{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}%(closing)s{{ else }}%(before_answer)s{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%(after_answer)s{{ end }}
{{- end }}{{ end }}"""
_LAST_MESSAGE = (
    "{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}%s{{ .Content }}%s{{ end }}{{ end }}"
)


@dataclass(frozen=True)
class Frame:
    """The text around the turns of a conversation that waits for an answer."""

    opening: str  # with no system message
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    closing: str

    @classmethod
    def of(cls, tokenizer: Any) -> "Frame | None":
        """None for a template that does more than put such text around turns."""
        try:
            frame = cls(_around(tokenizer, "u")[0], *_around(tokenizer, "suau"))
            same = all(frame.around(roles) == _around(tokenizer, roles) for roles in ("u", "su", "uauau"))
        except (MorphError, TypeError):
            return None
        return frame if same else None

    def around(self, roles: str) -> list[str]:
        head = [self.before_system, self.after_system] if roles[0] == "s" else [self.opening]
        return [*head, *[self.before_answer, self.after_answer] * roles.count("a"), self.closing]

    def as_go(self) -> str:
        return _CONVERSATION % {name: _literal(text) for name, text in vars(self).items()}


def modelfile(gguf: str, tokenizer: Any, raw: bool) -> str:
    """For the file `gguf` beside it. A model that was trained on `raw` strings sees the last message alone."""
    lines = [f'FROM "./{gguf}"']
    if raw or template_name(tokenizer) == "translation":
        before, after = ("", "") if raw else _around(tokenizer, "u")
        lines.append(f'TEMPLATE """{_LAST_MESSAGE % (_literal(before), _literal(after))}"""')
    elif frame := Frame.of(tokenizer):
        lines.append(f'TEMPLATE """{frame.as_go()}"""')
    else:
        logger.warning(
            "The chat template does not fit Ollama's form, so the Modelfile has no TEMPLATE. Add one, or Ollama will "
            "guess. llama.cpp uses the template in the GGUF file."
        )
    if trained_tools(tokenizer):
        logger.warning("The Modelfile shows no tools. llama.cpp's server does, by the template in the GGUF file.")
    stops = tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])  # Ollama's default would change greedy answers


def _around(tokenizer: Any, roles: str) -> list[str]:
    """The text before, between and after turns of `roles`, as training shows them, less a BOS that Ollama adds."""
    turns: list[Message] = [{"role": _ROLES[role], "content": f"\ue000{n}\ue001"} for n, role in enumerate(roles)]
    text = render(tokenizer, fit(tokenizer, turns, [], None).messages, prompt=True)
    parts = _SLOT.split(text.removeprefix(tokenizer.decode(opening_ids(tokenizer))))
    if parts[1::2] != [str(n) for n in range(len(roles))]:
        raise MorphError("The chat template moves, repeats or drops turns.")
    return parts[::2]


def _literal(text: str) -> str:
    """As a Go string, so that a system prompt can neither act as a template nor end the Modelfile's quotes."""
    plain = {"\n": "\\n", "\\": "\\\\"}
    shown = (plain.get(c) or (c if c.isprintable() and c != '"' else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + "".join(shown) + '" }}' if text else ""
