"""The YAML loader for recipes and flags, with limits on size and depth.

PyYAML follows YAML 1.1, where `0100` is 64, `4:30` is 270, `2024-01-01` is a date and `2e-4` is text. Here numbers
follow YAML 1.2, and the value of an option that takes text stays as it is written.
"""

import re

import yaml

from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json

MAX_SIZE = 256 * 1024  # bytes as written, and characters with every alias expanded
MAX_VALUES = 10_000
MAX_DEPTH = 20
# Options whose values stay strings even if they look like `1.10`, `007` or `no`.
TEXT_OPTIONS = {
    *("model_name_or_path", "model_revision", "tokenizer", "verifier", "output_dir", "chat_template_path"),
    *("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split", "dataset_text_field", "encoding"),
    *("system_prompt", "eos_token", "pad_token", "vllm_structured_outputs_regex", "length_column_name"),
    *("judge_model", "judge_url", "judge_rubric", "eval_data", "prompt_pattern"),
    *("run_name", "project", "hub_model_id", "hub_revision", "hub_token", "metric_for_best_model"),
    *("name", "config", "start_from", "against", "data", "by", "base", "output"),  # of stages, and of `morph`
}
_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_NUMBERS = {
    "int": rf"[-+]?({_DIGITS}|0x[0-9a-fA-F]+)$",
    "float": rf"([-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = size = values = composed = 0

    def fetch_flow_collection_start(self, token: type) -> None:
        _check_shape(self.flow_level)  # the scanner reads far ahead of the composer
        super().fetch_flow_collection_start(token)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        _check_shape(self.depth, self.composed // 2)  # a key is a node, too
        self.depth, self.composed = self.depth + 1, self.composed + 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value.replace("_", ""), 16 if "x" in node.value else 10)

    def expanded(self, node: yaml.Node, keys: tuple[str, ...], depth: int = 0) -> yaml.Node:
        """Copy `node` with aliases expanded and text options tagged as strings. `keys` is its path in the recipe."""
        self.values += 1
        _check_shape(depth, self.values)
        self.size += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.size > MAX_SIZE:
            raise ValueError(f"with its aliases expanded it is over the limit of {MAX_SIZE // 1024} KiB")
        if isinstance(node, yaml.ScalarNode):
            return yaml.ScalarNode(_TAG + "str", node.value) if _is_text(node, keys) else node
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(node.tag, [self.expanded(item, keys, depth + 1) for item in node.value])
        pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in pairs:  # PyYAML would keep the last of the two
                problem = f"the key {key.value!r} is given twice" if key.id == "scalar" else "a key must be a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            self.size += len(key.value)
            inner = keys if key.tag == _TAG + "merge" else (*keys, key.value)
            name = yaml.ScalarNode(_TAG + "str", key.value) if key.tag == _TAG + "bool" else key
            pairs[key.value] = name, self.expanded(value, inner, depth + 1)
        return yaml.MappingNode(node.tag, list(pairs.values()))


for _kind, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", _Loader.construct_decimal)


def load_yaml(source: str | bytes, origin: str, option: str | None = None) -> Json:
    """Parse a recipe, or the value of one `option`. `origin` names the file or the flag in errors."""
    try:
        if len(source) > MAX_SIZE:
            raise ValueError(f"it is over the limit of {MAX_SIZE // 1024} KiB")
        loader = _Loader(source)
        node = loader.get_single_node()
        return node and loader.construct_document(loader.expanded(node, (option,) if option else ()))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last two come from a wrong `!!tag`
        cause = "it is neither JSON nor YAML: " if isinstance(error, yaml.YAMLError) and option else ""
        raise MorphError(f"Cannot read {origin}: {cause}{str(error)[:500]}") from error


def _check_shape(depth: int, values: int = 0) -> None:
    if values > MAX_VALUES:
        raise ValueError(f"with its aliases expanded it is over the limit of {MAX_VALUES:,} values")
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def _is_text(node: yaml.ScalarNode, keys: tuple[str, ...]) -> bool:
    option, *inner = (keys[2:] if keys[:1] == ("stages",) else keys) or ("",)
    if node.tag == _TAG + "null":
        return option == "env" and bool(inner)
    if option == "resume_from_checkpoint":
        return node.tag != _TAG + "bool"
    if option == "task_options" and inner:
        is_word = node.tag == _TAG + "bool" and node.value.lower() not in ("true", "false")
        if inner[0] in ("data", "test_data", "config") or is_word and inner[0] in ("target", "sources"):
            return True  # `no` is Norwegian
        if is_word:
            logger.warning(f"The task option `{inner[-1]}: {node.value}` is read as a boolean. Quote it if it is text.")
    return option in ("columns", "env") if inner else option in TEXT_OPTIONS
