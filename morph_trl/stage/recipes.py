"""Finding, reading and copying recipe files."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from morph_trl.data.patterns import pattern_fields
from morph_trl.stage.yaml_values import MAX_SIZE, load_yaml
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import expand_paths
from morph_trl.utils.types import Json, JsonDict

# A wheel has the recipes inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent
BUNDLED = _ROOT / "recipes"
_MODULE_FILES = (".py", "/__init__.py")


def bundled_recipes() -> dict[str, Path]:
    """The bundled recipes by name: `arithmetic/sft` for a stage's YAML, and `arithmetic` for its `pipeline.yaml`."""
    files = {f"{file.parent.name}/{file.stem}": file for file in sorted(BUNDLED.glob("*/*.yaml"))}
    return {name.removesuffix("/pipeline"): file for name, file in files.items()}


def find_recipe(name: str) -> Path:
    """The file `name`, or else the bundled recipe of that name."""
    if os.path.isfile(path := os.path.expanduser(name)):
        return Path(path)
    if name.endswith((".yaml", ".yml")):
        raise MorphError(f"No such file: {name}")
    if name not in (recipes := bundled_recipes()):
        raise unknown("recipe", name, recipes)
    return recipes[name]


def bundled_files() -> dict[str, dict[str, Path]]:
    """The files that `morph-trl copy` offers, by kind and name."""
    return {
        "recipes": bundled_recipes(),
        "scripts": {file.name: file for file in sorted(BUNDLED.glob("*.py"))},
        "launch configs": {file.stem: file for file in sorted(_ROOT.glob("accelerate_configs/*.yaml"))},
    }


def copy_bundled(names: list[str], folder: Path) -> list[Path]:
    """Copy bundled files into `folder`, laid out as in a checkout. A pipeline brings the YAMLs that it includes."""
    known = {name: file for files in bundled_files().values() for name, file in files.items()}
    if missing := [name for name in names if name not in known]:
        raise MorphError(
            f"{unknown('recipe, script or launch config', missing[0], known)} `morph-trl copy` lists them."
        )
    sources = [file for name in names for file in (known[name], *_included(known[name]))]
    copies = {folder / file.relative_to(_ROOT): file.read_bytes() for file in sources}
    try:
        for copy, content in copies.items():
            if copy.exists() and copy.read_bytes() != content:
                raise MorphError(f"{copy} exists, and differs. Nothing was changed. Choose another `--output`.")
        for copy, content in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    except OSError as error:
        raise MorphError(f"Cannot write {error.filename}: {error.strerror}. Choose another `--output`.") from error
    return list(copies)


def _included(recipe: Path) -> list[Path]:
    stages = read_recipe(recipe).get("stages", ()) if recipe.suffix == ".yaml" else ()
    settings = [own or {} for stage in stages if isinstance(stage, dict) for own in stage.values()]
    settings += [inner for own in settings for inner in own.values() if isinstance(inner, dict)]  # those of `rounds`
    return [file for own in settings if "config" in own and (file := recipe.parent / own["config"]).is_file()]


def read_recipe(path: Path) -> JsonDict:
    try:
        with path.open("rb") as stream:
            settings = load_yaml(stream.read(MAX_SIZE + 1), str(path))
    except OSError as error:
        raise MorphError(f"Cannot read {path}: {error}") from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise MorphError(f"{path} must hold `key: value` lines.")
    if (version := settings.pop("format_version", 1)) != 1:
        raise MorphError(f"{path} has format {version}, and this release reads 1. Upgrade morph-trl.")
    return settings


def find_code_beside(recipe: Path, settings: JsonDict) -> None:
    """Make a task's, reward's or tool's module importable from beside `recipe`. The working directory wins."""
    values = [settings.get(key) for key in ("task", "reward_funcs", "tools")]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    for module in {name.partition(":")[0].partition(".")[0] for name in names if isinstance(name, str) and ":" in name}:
        beside = recipe.parent.absolute() / module
        if not module.isidentifier() or not (beside.with_suffix(".py").is_file() or beside.is_dir()):
            continue
        sys.path += [folder for folder in dict.fromkeys([os.getcwd(), str(beside.parent)]) if folder not in sys.path]
        found = getattr(find_spec(module), "origin", None)
        if found and not any(os.path.realpath(found) == os.path.realpath(f"{beside}{end}") for end in _MODULE_FILES):
            logger.warning(f"`{module}` is imported from {found}, not from beside {recipe}. Rename one of the two.")


def read_mapping(name: str, value: Json) -> JsonDict:
    """Parse an option that is a mapping in a YAML file, and a string on the command line."""
    option = name.lstrip("-")
    value = load_yaml(value, f"`{name}`", option) if isinstance(value, str) else value or {}
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise MorphError(f"`{name}` must be a mapping such as '{{key: value}}', not {value!r:.80}.")
    return expand_paths({option: value})[option]


def read_columns(value: Json, text_field: str = "text", pattern: str | None = None) -> dict[str, str] | None:
    """Parse the option `columns`. TRL's `dataset_text_field` becomes its `text`, and `prompt_pattern` its `prompt`."""
    mapping = load_yaml(value, "`columns` as a mapping", "columns") if isinstance(value, str) else value or {}
    if not isinstance(mapping, dict) or not all(isinstance(name, str) for name in mapping.values()):
        raise MorphError(f"`columns` must be a mapping such as '{{prompt: en, completion: vi}}', not {value!r:.80}.")
    if pattern is not None:
        if not isinstance(pattern, str) or not pattern_fields(pattern := pattern.replace("\\n", "\n")):
            raise MorphError(f"`prompt_pattern` must name a column, as in 'Classify: {{text}}', not {pattern!r:.80}.")
        if mapping.get("prompt", pattern) != pattern or "text" in mapping:
            raise MorphError(
                "`prompt_pattern` and `columns` both say what the prompt is. Name the column in the pattern."
            )
        mapping = mapping | {"prompt": pattern}
    return mapping | ({} if text_field == "text" else {"text": text_field}) or None


def columns_in(settings: JsonDict) -> dict[str, str] | None:
    """The `columns` that a recipe's `settings` amount to."""
    text_field = settings.get("dataset_text_field") or "text"
    return read_columns(settings.get("columns"), text_field, settings.get("prompt_pattern"))


def current_names(settings: JsonDict) -> JsonDict:
    """Rename `gradient_checkpointing`, which Transformers ignores beside its new name, even as an override."""
    return {key.replace("gradient_checkpointing", "activation_checkpointing"): value for key, value in settings.items()}
