"""`~` in a path is expanded once, where the path comes in. Relative paths stay as they are written."""

import os
from collections.abc import Sequence

from morph_trl.utils.types import Json, JsonDict

PATH_OPTIONS = (
    *("output_dir", "model_name_or_path", "dataset_name", "verifier", "tokenizer", "chat_template_path"),
    *("resume_from_checkpoint", "deepspeed", "fsdp_config", "accelerator_config", "data", "test_data", "config"),
    "judge_model",
)
_FREE_TEXT_FLAGS = ("--system_prompt", "--system-prompt", "--system", "--prompt", "--judge_rubric", "--judge-rubric")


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
