"""Writing a web page that needs no other file, no network and no script. Every value in it is escaped."""

from collections.abc import Callable, Mapping
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from morph_trl.utils.files import write_file
from morph_trl.utils.ranks import is_main_process


def write_page(path: Path, template: str, filters: Mapping[str, Callable] | None = None, **values: object) -> None:
    """`template` is a file beside this one that extends `page.html`."""
    loader = PackageLoader("morph_trl", "pipeline")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= filters or {}
    if is_main_process():
        write_file(path, environment.get_template(template).render(values).encode("utf-8", "replace"))
