"""The `morph-trl` command. A command's module is imported only when it runs, which keeps `--help` instant."""

import argparse
import sys
from pkgutil import resolve_name

from morph_trl.cli.exits import exit_status
from morph_trl.methods import METHODS
from morph_trl.utils.paths import expand_arguments

# Each entry of `METHODS` is a command too. name: (`module:function` in this package, summary)
COMMANDS = {
    "morph": ("train:morph", "fine-tune LoRA and every MORPH component that the data can train"),
    "run": ("run:main", "run a whole pipeline, from a YAML or the name of a bundled one"),
    "inspect": ("inspect:main", "show what would be trained, and what is wrong with the data"),
    "eval": ("evaluate:main", "generate and score, or compare two models"),
    "ablate": ("ablate:main", "evaluate with each component switched off in turn"),
    "predict": ("predict:main", "answer for every row of a file"),
    "serve": ("serve:main", "answer requests in OpenAI's protocol"),
    "sweep": ("compare:sweep", "train under several settings, and choose on validation rows"),
    "compare": ("compare:compare", "rank any number of runs, with their settings and their cost"),
    "score": ("score:main", "score completions that exist already"),
    "mine": ("mine:main", "sample, score, and write preference pairs, SFT rows or labelled answers"),
    "experts": ("experts:experts", "show how a mixture of experts routes its tokens"),
    "prune": ("experts:prune", "write a smaller mixture of experts"),
    "export": ("export:main", "write a model for serving"),
    "push": ("push:main", "publish a saved model on the Hub"),
    "copy": ("copy:main", "copy a bundled recipe or launch config out, for editing"),
    "chat": ("chat:main", "talk to a model"),
    "doctor": ("doctor:main", "check that training works on this machine"),
}


def main(argv: list[str] | None = None) -> int:
    """Run one command and return the exit status."""
    from_python = argv is not None
    argv = expand_arguments(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="morph-trl",
        description="Fast, checked post-training of small language models on TRL.",
        epilog="`morph-trl COMMAND --help` lists a command's flags.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for method in METHODS.values():
        commands.add_parser(method.name, help=method.summary)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    target, options = ("train:main", {"method": command}) if command in METHODS else (COMMANDS[command][0], {})
    # Training handles Ctrl-C itself and raises SystemExit, so a script that calls it stops on an interrupt either way.
    trains = command in (*METHODS, "morph", "run", "sweep")
    return exit_status(lambda: resolve_name(f"morph_trl.cli.{target}")(argv[1:], **options), from_python and trains)
