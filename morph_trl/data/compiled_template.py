"""Running a chat template without the per-call work of `apply_chat_template`.

Transformers copies a conversation three times to turn objects into plain data, which takes longer than most templates
do. Text-only turns are plain already, so they go straight to the template that Transformers compiled, in its sandbox.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from morph_trl.data.reasoning import REASONING_KEYS
from morph_trl.utils.types import JsonDict, Message, Tokenizer

if TYPE_CHECKING:
    from jinja2.sandbox import SandboxedEnvironment

_SCALARS = (str, int, bool)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0", "length"))


def render_plain(tokenizer: Tokenizer, messages: list[Message], prompt: bool) -> str | None:
    """What `apply_chat_template` renders with no options. None if it must be called: also if the template raises."""
    source = tokenizer.chat_template
    if type(source) is not str or not messages or not _renders_as_stock(tokenizer):
        return None
    for turn in messages:
        if type(turn) is not dict:
            return None
        for key, value in turn.items():
            if type(value) not in _SCALARS or type(key) is not str or key in REASONING_KEYS:
                return None
    variables = {"messages": list(messages), "tools": None, "documents": None, "add_generation_prompt": prompt}
    try:
        return _compiled(source)(tokenizer.special_tokens_map | variables)
    except Exception:  # Jinja can raise anything
        return None


def _renders_as_stock(tokenizer: Tokenizer) -> bool:
    return _is_stock_class(tokenizer.__class__) and "apply_chat_template" not in vars(tokenizer)


@cache
def _is_stock_class(kind: type) -> bool:
    from transformers import PreTrainedTokenizerBase

    methods = ("apply_chat_template", "get_chat_template")
    return all(getattr(kind, name, None) is getattr(PreTrainedTokenizerBase, name) for name in methods)


@lru_cache(maxsize=16)
def _compiled(source: str) -> Callable[[JsonDict], str]:
    """`Template.render`, with the template's globals merged once and not on every call."""
    from jinja2.runtime import new_context
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _with_cached_checks(_compile_jinja_template(source).environment)
    template = environment.from_string(source)
    shared = dict(template.globals)

    def render(variables: JsonDict) -> str:
        context = new_context(environment, template.name, template.blocks, shared | variables, True, shared)
        return "".join(template.root_render_func(context))

    return render


def _with_cached_checks(sandbox: "SandboxedEnvironment") -> "SandboxedEnvironment":
    """A copy of `sandbox` with the same rules. A verdict depends only on a type and an attribute, so it is cached."""
    from jinja2.runtime import LoopContext

    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(obj: object, attr: str, value: object) -> bool:
        if (key := (type(obj), attr)) not in verdicts:
            verdicts[key] = sandbox.is_safe_attribute(obj, attr, value)
        return verdicts[key]

    def get_attribute(obj: object, attribute: str) -> object:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]  # as in `message.role`, which Jinja reaches by way of an AttributeError
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return type(sandbox).getattr(copy, obj, attribute)

    copy = sandbox.overlay()
    vars(copy).update(is_safe_attribute=is_safe_attribute, getattr=get_attribute)
    return copy
