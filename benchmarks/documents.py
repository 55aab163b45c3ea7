"""`document_module` on XQuAD's passages, joined into long documents.

    python -m benchmarks.documents xquad_en.jsonl [flags of `morph-trl sft`]

The file has a row of `context`, `question` and `answer` for each question. The first half of its passages train
recipes/documents/sft.yaml, and the second half are the test. A second call measures the model that is there.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from morph_trl import load_model
from morph_trl.cli.main import main as morph_trl
from morph_trl.data.formats.files import read_records
from morph_trl.evaluation.completions import Decoding, complete
from morph_trl.evaluation.results import Evaluation, compare
from morph_trl.features.documents.evaluation import answer_f1
from morph_trl.features.documents.questions import as_words, questions_of
from morph_trl.features.documents.retriever import Retriever, prompt_size
from morph_trl.models.loading import load_tokenizer
from morph_trl.models.record import RECORD
from morph_trl.stage.parsing import read_stage_recipe
from morph_trl.utils.logging import with_interval

RECIPE = str(Path(__file__).parents[1] / "recipes" / "documents" / "sft.yaml")
TIGHT_BUDGET = 128


def write_data(source, folder, tokenizer, least):
    """Write the documents, train.jsonl and test.jsonl. Returns the test rows, and each document's tokens."""
    records = [record.data for record in read_records(source)]
    passages = list(dict.fromkeys(record["context"] for record in records))
    sizes, middle = {}, len(passages) // 2
    for split, own in (("train", passages[:middle]), ("test", passages[middle:])):
        rows = []
        for number, members in enumerate(_documents(own, tokenizer, least), 1):
            name, text = f"{split}_{number}.md", "\n\n".join(" ".join(passage.split()) for passage in members)
            (folder / name).write_text(text, encoding="utf-8")
            sizes[name] = len(tokenizer(text, verbose=False).input_ids)
            lines = {passage: 2 * place + 1 for place, passage in enumerate(members)}
            rows += [
                {"question": r["question"], "answer": r["answer"], "document": name, "line": lines[r["context"]]}
                for r in records
                if r["context"] in lines
            ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    turns = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    return [
        row | own | {"document": str(folder / row["document"])} for row, own in zip(rows, turns, strict=True)
    ], sizes


def _documents(passages, tokenizer, least):
    """Runs of neighbouring passages, so that an article's passages compete. The last run takes what is left."""
    documents, size = [[]], 0
    for passage in passages:
        if size >= least:
            documents, size = [*documents, []], 0
        documents[-1].append(passage)
        size += len(tokenizer(passage).input_ids)
    if size < least and len(documents) > 1:
        documents[-2:] = [documents[-2] + documents[-1]]
    return documents


def truncated(tokenizer, rows, budget):
    """Each row with as much of its document's start as fits, and that text with its line numbers."""
    texts = {name: Path(name).read_text(encoding="utf-8") for name in {row["document"] for row in rows}}
    starts = {name: tokenizer(text, verbose=False).input_ids[:budget] for name, text in texts.items()}
    for row in rows:
        (question,) = questions_of(row)
        ids = starts[row["document"]][: max(0, budget - prompt_size(tokenizer, question, ""))]
        while ids and prompt_size(tokenizer, question, tokenizer.decode(ids)) > budget:
            ids = ids[:-1]
        text = tokenizer.decode(ids)
        yield row | {"prompt": question.after(text, row["prompt"])}, list(enumerate(text.split("\n"), 1))


def ranked(tokenizer, rows, retriever):
    return [(own.row, [(part.line, part.text) for part in own.parts]) for own in retriever.show(tokenizer, rows)]


def coverage(row, lines):
    """A short answer can stand in another passage by chance, which the second measure does not count."""
    answer = as_words(row["answer"])
    own = " ".join(text for line, text in lines if line == row["line"])
    anywhere = " ".join(text for _, text in lines)
    return {
        "answer_in_prompt": float(answer in as_words(anywhere)),
        "in_its_own_passage": float(answer in as_words(own)),
    }


def in_other_words(rows):
    """The indices of the half of the questions with the smallest share of their words in their own passage."""
    lines = {name: Path(name).read_text(encoding="utf-8").split("\n") for name in {row["document"] for row in rows}}

    def overlap(row):
        words, passage = as_words(row["question"]).split(), as_words(lines[row["document"]][row["line"] - 1])
        return np.mean([f" {word} " in passage for word in words])

    return sorted(np.argsort([overlap(row) for row in rows], kind="stable")[: len(rows) // 2].tolist())


def summary(arms, rows):
    """Each arm's metrics, and the first arm's lead over it. A passage's questions count as one draw."""
    passages = {}
    ids = [passages.setdefault((row["document"], row["line"]), len(passages)) for row in rows]
    made = {
        arm: Evaluation(
            [{"prompt_id": id_, "prompt": id_, "metrics": own} for id_, own in zip(ids, found, strict=True)]
        )
        for arm, found in arms.items()
    }
    first = next(iter(made.values()))
    results = {arm: {"metrics": own.metrics, "first_arm_minus_this": compare(own, first)} for arm, own in made.items()}
    for arm, own in made.items():
        print(f"  {arm}: " + "; ".join(f"{name} {with_interval(entry)}" for name, entry in own.metrics.items()))
    return {"questions": len(rows), "passages": len(passages), "arms": results}


def answered(model, tokenizer, shown):
    """An untrained model does not stop, so every arm is scored on its first line."""
    rows = [row for row, _ in shown]
    texts, _ = complete(model, tokenizer, rows, Decoding(1, 0.0, 16, 16, 0))
    return [{"f1": answer_f1(text.partition("\n")[0], row["answer"])} for text, row in zip(texts, rows, strict=True)]


def measure(folder, rows, answers):
    model, tokenizer = load_model(folder)
    own, results = Retriever.of(model), {}
    results["projection_moved"] = not torch.equal(own.projection, torch.eye(len(own.projection)))
    results["rerank_share"], reworded = own.rerank_share, in_other_words(rows)
    for budget in (TIGHT_BUDGET, own.config.budget):
        config = replace(own.config, budget=budget)
        shown = {
            "trained": ranked(tokenizer, rows, Retriever(config, model.device, own.projection, own.rerank_share)),
            "untrained": ranked(tokenizer, rows, Retriever(config, model.device)),
            "truncated": list(truncated(tokenizer, rows, budget)),
        }
        print(f"In {budget} tokens, of {len(rows)} questions:")
        kept = {arm: [coverage(*x) for x in found] for arm, found in shown.items()}
        results[f"budget_{budget}"] = summary(kept, rows)
        print(f"Of the {len(reworded)} that are most in other words:")
        kept = {arm: [found[index] for index in reworded] for arm, found in kept.items()}
        results[f"budget_{budget}_other_words"] = summary(kept, [rows[index] for index in reworded])
    if answers:
        sample = np.random.default_rng(0).permutation(len(rows))[:answers]
        shown = {arm: [found[index] for index in sample] for arm, found in shown.items()}
        arms = {arm: answered(model, tokenizer, shown[arm]) for arm in ("trained", "truncated")}
        with model.disable_adapter():
            arms["base, untrained ranking"] = answered(model, tokenizer, shown["untrained"])
        print(f"Answers to {len(sample)} of them:")
        results["answers"] = summary(arms, [rows[index] for index in sample])
    return results


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("source", metavar="FILE")
    parser.add_argument("--folder", type=Path, default="output/documents", help="for the data, model and results.json")
    parser.add_argument("--model", default=read_stage_recipe(RECIPE)["model_name_or_path"])
    parser.add_argument("--document_tokens", type=int, default=8000, help="the least of a document (default: 8000)")
    parser.add_argument("--answers", type=int, default=80, help="test questions to generate for (default: 80)")
    args, flags = parser.parse_known_args(argv)
    args.folder.mkdir(parents=True, exist_ok=True)
    rows, sizes = write_data(args.source, args.folder, load_tokenizer(args.model), args.document_tokens)
    trained, data = args.folder / "model", args.folder / "train.jsonl"
    if not (trained / RECORD).is_file():
        command = ["sft", "--config", RECIPE, "--model_name_or_path", args.model, "--dataset_name", str(data)]
        if status := morph_trl([*command, "--output_dir", str(trained), *flags]):
            raise SystemExit(status)
    elif flags:
        parser.error(f"{trained} is trained already, so {flags[0]} would have no effect. Choose another --folder.")
    start = time.perf_counter()
    results = {"format_version": 1, "document_tokens": sizes, **measure(trained, rows, args.answers)}
    results |= {"threads": torch.get_num_threads(), "measuring_seconds": round(time.perf_counter() - start)}
    results["training"] = json.loads((trained / RECORD).read_bytes())["results"]
    (args.folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
