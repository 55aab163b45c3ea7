"""`~` in a path is expanded once, where the path comes in. Relative paths stay as they are written."""

import os
from collections.abc import Sequence
from typing import TypeAlias

from morph_trl.utils.types import Json, JsonDict

# The options that name a second model, or an earlier stage of a pipeline, and what a run's identity calls it.
OTHER_MODELS = {"verifier": "verifier", "teacher_model_name_or_path": "teacher", "target_encoder": "target encoder"}
PATH_OPTIONS = (
    *("output_dir", "model_name_or_path", "dataset_name", "tokenizer", "chat_template_path"),
    *("resume_from_checkpoint", "deepspeed", "fsdp_config", "accelerator_config", "data", "test_data", "config"),
    *("judge_model", "eval_data", "held_out_data", *OTHER_MODELS),
)
_FREE_TEXT_FLAGS = (
    *("--system_prompt", "--system-prompt", "--system", "--prompt", "--judge_rubric", "--judge-rubric"),
    *("--prompt_pattern", "--prompt-pattern"),
)
Sources: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]  # a file, folder or Hub id, or several


def source_list(sources: Sources | None) -> list[str]:
    return [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources or ())]


def is_local(sources: Sources | None) -> bool:
    """Whether `sources` are files or folders that exist, and no Hub id."""
    return bool(sources) and all(map(os.path.exists, source_list(sources)))


def task_sources(options: JsonDict) -> list[str]:
    """The data that a task's `options` name."""
    values = [options.get(key) for key in ("data", "test_data")]
    return [x for value in values for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]


def source_name(sources: Sources) -> str:
    """For messages."""
    return ", ".join(source_list(sources))


def expand_paths(settings: JsonDict, any_key: bool = False) -> JsonDict:
    """Expand the options that take a path. Among a task's options, so is any value that starts with `~/`."""

    def expand(key: str, value: Json) -> Json:
        if isinstance(value, list):
            return [expand(key, item) for item in value]
        if isinstance(value, dict):
            return expand_paths(value, any_key=True) if any_key or key == "task_options" else value
        is_path = isinstance(value, str) and (key in PATH_OPTIONS or any_key and value.startswith(("~/", f"~{os.sep}")))
        return os.path.expanduser(value) if is_path else value

    return {key: expand(key, value) for key, value in settings.items()}


def expand_arguments(argv: Sequence[str]) -> list[str]:
    """Expand `~` in command-line arguments. A shell does not in `--output=~/model` or in a quoted path."""
    expanded = []
    for previous, word in zip(["", *argv], argv, strict=False):
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        is_text = (flag or previous) in _FREE_TEXT_FLAGS
        expanded.append(word if is_text else flag + equals + os.path.expanduser(value))
    return expanded
