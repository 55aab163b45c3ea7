"""Teaching a chat template to show tools, for those who render it themselves, as TRL's `GRPOTrainer` does.

A few lines of Jinja before the template rewrite the conversation as `fit` does, into the text that SFT trained on.
"""

from typing import Any

from morph_trl.data.chat import abilities, set_default_system, split_default_system

_START, _END = "{# tools as text #}", "{# end of tools as text #}"
_REWRITING = r"""
{% set fitted = namespace(turns=[], system=none, text='', role='') %}
{% if messages and messages[0]['role'] == 'system' %}
  {% set fitted.system = messages[0]['content'] %}{% set messages = messages[1:] %}
{% elif default_system is defined %}{% set fitted.system = default_system %}{% endif %}
{% if tools and not shows_tools %}
  {% set fitted.text = 'You can call these tools:\n<tools>\n' %}
  {% for tool in tools %}{% set fitted.text = fitted.text + (tool | tojson) + '\n' %}{% endfor %}
  {% set fitted.system = ('' if fitted.system is none else fitted.system + '\n\n') + fitted.text + '</tools>' %}
  {% set tools = none %}
{% endif %}
{% for turn in messages %}
  {% if turn['tool_calls'] and not shows_calls %}
    {% set fitted.text = turn['content'] or '' %}
    {% for call in turn['tool_calls'] %}
      {% set written = '<tool_call>\n' + (call['function'] | tojson) + '\n</tool_call>' %}
      {% set fitted.text = fitted.text + ('\n' if fitted.text else '') + written %}
    {% endfor %}
    {% set fitted.turns = fitted.turns + [{'role': turn['role'], 'content': fitted.text}] %}
  {% elif turn['role'] == 'tool' and not shows_results %}
    {% set fitted.text = '<tool_response>\n' ~ turn['content'] ~ '\n</tool_response>' %}
    {% if fitted.role == 'tool' %}
      {% set fitted.text = fitted.turns[-1]['content'] + '\n' + fitted.text %}
      {% set fitted.turns = fitted.turns[:-1] %}
    {% endif %}
    {% set fitted.turns = fitted.turns + [{'role': 'user', 'content': fitted.text}] %}
  {% else %}{% set fitted.turns = fitted.turns + [turn] %}{% endif %}
  {% set fitted.role = turn['role'] %}
{% endfor %}
{% set messages = fitted.turns %}
{% if fitted.system is not none and not shows_system and messages and messages[0]['role'] == 'user' %}
  {% set messages = [{'role': 'user', 'content': fitted.system + '\n\n' + messages[0]['content']}] + messages[1:] %}
{% elif fitted.system is not none %}{% set messages = [{'role': 'system', 'content': fitted.system}] + messages %}
{% endif %}
"""


def show_tools(tokenizer: Any) -> bool:
    """Make the template show tools, calls and results, and return whether it lacked any. It is saved so."""
    can = abilities(tokenizer)
    shows = {"tools": can.tools, "calls": can.arguments is not None, "results": can.results}
    if all(shows.values()):
        return False
    flags = "".join(f"{{% set shows_{name} = {value} %}}" for name, value in (shows | {"system": can.system}).items())
    opening = _START + flags + "".join(line.strip() for line in _REWRITING.splitlines()) + _END

    def taught(template: str) -> str:
        return opening + split_default_system(template)[1]

    known = tokenizer.chat_template
    system = split_default_system(known)[0]
    tokenizer.chat_template = {k: taught(v) for k, v in known.items()} if isinstance(known, dict) else taught(known)
    if system:
        set_default_system(tokenizer, system)
    return True


def without_tools(template: str) -> str:
    """The template that `show_tools` began with."""
    return template.partition(_END)[2] if template.startswith(_START) else template
