"""`morph-trl eval`: generate and score, or compare two models."""

import argparse
import gc
from collections.abc import Callable
from typing import Any

from morph_trl.cli.flags import (
    add_model_flags,
    add_reading_flags,
    add_task_flags,
    add_tool_flags,
    parse_with_data,
    reading_options,
    task_options,
)
from morph_trl.cli.output import emit
from morph_trl.cli.tables import show_evaluation
from morph_trl.errors import MorphError
from morph_trl.evaluation.completions import Decoding, first_rows, with_template
from morph_trl.evaluation.files import check_output, json_lines, write_whole
from morph_trl.evaluation.latents import read_ablations
from morph_trl.evaluation.ranks import together
from morph_trl.evaluation.results import Evaluation, compare, conclusion
from morph_trl.evaluation.running import evaluate
from morph_trl.evaluation.tool_loop import with_tools
from morph_trl.log import logger
from morph_trl.tools.toolbox import Toolbox

# Takes a model and its tokenizer.
Evaluator = Callable[[Any, Any], Evaluation]
WITHOUT_TASK = ("split", "dataset_config", "columns", "encoding", "skip_broken", "template", "skip_base")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl eval",
        description="Generate and score, with 95% intervals. With --task, the task grades. Without, the answers in "
        "--data give held-out loss, exact match and chrF, beside those of the model that MODEL was trained from.",
    )
    model = parser.add_argument("model", metavar="MODEL", help="a folder or a Hub id")
    second = parser.add_argument(
        "second", metavar="MODEL2", nargs="?", help="also evaluate this, and give MODEL2 minus MODEL"
    )
    add_task_flags(parser, required=False)
    parser.add_argument("--output", metavar="FILE", help="write every row, with its completion and score, as JSONL")
    add_model_flags(parser, samples=1)
    add_tool_flags(parser)
    parser.add_argument(
        "--verifier", metavar="MODEL", help="with --task: pick the best sample by this model's verifier, not MODEL's"
    )
    parser.add_argument(
        "--held_out", action="store_true", help="use only the questions that `eval_fraction` kept out of training"
    )
    parser.add_argument(
        "--ablations",
        nargs="+",
        metavar="HOW",
        help="evaluate a latent model again for each: zero, swap, or a number of latents; or none "
        "(default: zero, swap, and half as many)",
    )
    own = parser.add_argument_group("with no --task")
    own.add_argument("--split", help="the split of a Hub dataset or a folder (default: test)")
    add_reading_flags(own)
    own.add_argument("--template", help="as in training (default: none after training on raw strings, else auto)")
    own.add_argument("--skip_base", action="store_true", help="do not evaluate the model that MODEL was trained from")
    args = parse_with_data(parser, argv, [model, second], "held-out rows: a file, a folder or a Hub id")
    emit(lambda: _run(args), show_evaluation, args.json)
    return 0


@together()
def _run(args: argparse.Namespace) -> dict[str, Any]:
    if args.task is None and args.data is None:
        raise MorphError("Say what to evaluate on: --task NAME, --data FILE, or both.")
    for flag in WITHOUT_TASK if args.task else ("task_options", "verifier"):
        if getattr(args, flag):
            raise MorphError(f"--{flag} has no effect {'with' if args.task else 'without'} --task. Leave it out.")
    if args.task is None and isinstance(args.data, list):
        raise MorphError("With no --task, --data takes one file, folder or Hub id. Put the files in one folder.")
    options = task_options(args.task_options, test_data=args.data)
    names = [name for name in (args.model, args.second) if name]
    if read_ablations(args.ablations):
        _check_latent(names)
    if args.output:
        check_output(args.output, [*names, args.verifier, options.get("data"), options.get("test_data")])
    names, evaluator = _on_task(args, names, options) if args.task else _on_references(args, names)

    *others, last = (_evaluate_one(name, evaluator, args) for name in names)
    result, rows = {"model": names[-1], **last.to_json()}, last.rows
    if others:
        (first,) = others
        difference = compare(first, last)
        result["baseline"] = {"model": names[0], **first.to_json()}
        result |= {"difference": difference, "conclusion": conclusion(difference, *names)}
        kept = ("completion", "score", "finished", "metrics")
        rows = [row | {"baseline": {key: old[key] for key in kept}} for old, row in zip(first.rows, rows, strict=True)]
    if args.output:
        write_whole(args.output, json_lines(rows))
    return result


def _check_latent(names: list[str]) -> None:
    from morph_trl.modeling.loading import saved_loop

    if not any(map(saved_loop, names)):
        raise MorphError(f"--ablations needs a model that `morph-trl latent` has trained, and {names[-1]} is not one.")


def _on_task(args: argparse.Namespace, names: list[str], options: dict[str, Any]) -> tuple[list[str], Evaluator]:
    from morph_trl.evaluation.verifier import check_judge
    from morph_trl.modeling.loading import load_tokenizer
    from morph_trl.modeling.saved import check_skills, saved_components
    from morph_trl.tasks import get_task
    from morph_trl.tasks.questions import QuestionTask

    task = get_task(args.task, **options)
    decoding = _decoding(task, args)
    tokenizers = [load_tokenizer(name, trust_remote_code=args.trust_remote_code) for name in names]
    if args.verifier:
        check_judge(args.verifier)
    if args.held_out and (not isinstance(task, QuestionTask) or task.instruction):
        raise MorphError(f"--held_out finds questions by their words, and the {task.name} task adds words of its own.")
    rows = task.rows("test")
    rows = first_rows(_held_out(rows, args.verifier or names[-1]) if args.held_out else rows, args.limit)
    for name in names:
        check_skills(saved_components(name), rows)
    for tokenizer in tokenizers:
        with_tools(rows, with_template(tokenizer, task.template), task, Toolbox(args.tools, args.max_tool_calls))
    settings = vars(decoding) | {
        name: getattr(args, name) for name in ("verifier", "ablations", "tools", "max_tool_calls")
    }
    return names, lambda model, tokenizer: evaluate(model, tokenizer, task, rows, **settings)


def _held_out(rows: Any, name: str) -> Any:
    from morph_trl.data.holdout import Holdout
    from morph_trl.modeling.loading import saved_record

    if not (holdout := saved_record(name).get("holdout")):
        raise MorphError(f"--held_out needs a model that was trained with `eval_fraction`, and {name} records none.")
    held = rows.select(Holdout(**holdout).holds(rows).nonzero()[0])
    logger.info(f"{len(held):,} of the {len(rows):,} rows have a question that was held out from {name}.")
    return held


def _on_references(args: argparse.Namespace, names: list[str]) -> tuple[list[str], Evaluator]:
    from morph_trl.data.attached.files import with_files_checked
    from morph_trl.data.read import accepted, read_source
    from morph_trl.evaluation.references import References
    from morph_trl.modeling.components.media import marked_rows
    from morph_trl.modeling.loading import base_of, load_tokenizer, saved_record, saved_template
    from morph_trl.modeling.saved import check_skills, saved_components
    from morph_trl.trainers.latent.rows import as_answered

    reading = {"split": args.split or ("train" if args.held_out else "test"), **reading_options(args)}
    opened = [config.learns_from for name in names for config in saved_components(name).values()]
    dataset = accepted(with_files_checked(read_source(args.data, **reading), args.skip_broken, opened), args.encoding)
    for column in sorted({"document", "images", "videos"}.intersection(opened) - {*dataset.column_names}):
        hint = f" To show it `{column[:-1]}`, give --columns '{{{column}: {column[:-1]}}}'."
        logger.warning(
            f"The model reads `{column}`, and no row has that.{hint * (column[:-1] in dataset.column_names)}"
        )
    trained = load_tokenizer(names[-1], trust_remote_code=args.trust_remote_code)
    template = args.template or "auto"
    if not args.template and saved_template(names[-1]) == "none":
        template = "none"
        logger.info(f"{names[-1]} was trained on raw strings, so plain prompts stay raw. --template changes that.")
    dataset = as_answered(dataset, saved_record(names[-1]).get("settings", {}))
    references = References(
        _held_out(dataset, names[-1]) if args.held_out else dataset,
        trained,
        template,
        args.limit,
        Toolbox(args.tools, args.max_tool_calls),
    )
    for name in names:
        check_skills(saved_components(name), references.examples)
        marked_rows(saved_components(name), references.examples)
    decoding = _decoding(references, args)
    if len(names) == 1 and not args.skip_base:
        if base := base_of(names[0]):
            names = [base, *names]
        else:
            logger.info(f"{names[0]} names no model that it was trained from. To compare, give that model first.")
    for name in names[:-1]:
        vocabulary = load_tokenizer(name, trust_remote_code=args.trust_remote_code).get_vocab()
        if not vocabulary.items() <= trained.get_vocab().items():
            logger.warning("The two models have different tokenizers, so their losses per token do not compare.")
    return names, lambda model, tokenizer: references.evaluate(model, tokenizer, decoding, ablations=args.ablations)


def _decoding(task: Any, args: argparse.Namespace) -> Decoding:
    return Decoding.of(task, args.samples, args.temperature, args.max_new_tokens, args.batch_size, args.seed)


def _evaluate_one(name: str, evaluator: Evaluator, args: argparse.Namespace) -> Evaluation:
    from morph_trl.modeling.documents import lend_documents
    from morph_trl.modeling.loading import load_model
    from morph_trl.modeling.saved import saved_components

    # A model's modules refer to each other, so the one before stays in memory until a collection.
    gc.collect()
    logger.info(f"Evaluating {name}")
    loaded = load_model(
        name, dtype=args.dtype, load_in_4bit=args.load_in_4bit, trust_remote_code=args.trust_remote_code
    )
    for other in filter(None, (args.model, args.second)):
        if documents := saved_components(other).get("document_module"):
            lend_documents(loaded[0], documents)
    return evaluator(*loaded)
