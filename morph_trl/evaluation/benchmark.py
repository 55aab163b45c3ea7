"""A task of lm-evaluation-harness (Gao et al.), read back document by document so that two models can be paired."""

from morph_trl.evaluation.ranks import shard_count
from morph_trl.evaluation.results import Evaluation
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Model, Row, Tokenizer

_BATCH_SHARE = 16  # the harness holds the logits of every position


class Benchmark:
    """`name` is a task, a group or a task's YAML file. Construction loads its data."""

    def __init__(self, name: str, limit: int | None, batch_size: int, seed: int) -> None:
        try:
            from lm_eval.api.metrics import mean
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise MorphError("--benchmark needs lm-evaluation-harness: pip install 'morph-trl[benchmark]'") from None
        if shard_count() > 1:
            raise MorphError("--benchmark runs in one process. Start it without `accelerate launch`.")
        if limit is not None and limit < 1:
            raise MorphError(f"limit must be at least 1, not {limit}.")
        self.name, self.limit, self.batch_size, self.seed = name, limit, max(batch_size // _BATCH_SHARE, 1), seed
        self.manager = TaskManager(include_defaults=not name.endswith((".yaml", ".yml")))  # indexing them is slow
        try:
            self.tasks = self.manager.load([name])["tasks"]
        except Exception as error:  # the harness passes on those of its YAML, its templates and `datasets`
            raise MorphError(f"Cannot load the benchmark {name}: {error}") from error
        if any(getattr(task, "UNSAFE_CODE", False) for task in self.tasks.values()):
            raise MorphError(f"{name} would run the model's answers as code, which morph-trl never does.")
        self.means = {
            (key, metric)
            for key, task in self.tasks.items()
            for metric, aggregate in task.aggregation().items()
            if aggregate is mean and task.higher_is_better()[metric]
        }
        if not self.means:
            raise MorphError(f"{name} has no score for each document where higher is better. Use `lm_eval` itself.")

    def evaluate(self, model: Model, tokenizer: Tokenizer) -> Evaluation:
        """A group's documents are pooled. The table `harness` has its own figures for each task."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        found = simple_evaluate(
            HFLM(model, backend="causal", tokenizer=tokenizer, batch_size=self.batch_size),
            tasks=list(self.tasks.values()),
            task_manager=self.manager,
            limit=self.limit,
            bootstrap_iters=0,
            torch_random_seed=self.seed,
            fewshot_random_seed=self.seed,
        )
        rows: dict[tuple[str, int], Row] = {}
        for task, samples in sorted(found["samples"].items()):
            for sample in samples:  # one for each document and filter
                row = {"prompt_id": len(rows), "task": task, "prompt": sample["arguments"][0][0], "metrics": {}}
                answer = sample["filtered_resps"][0]
                row |= {"completion": answer if isinstance(answer, str) else "", "score": None, "finished": None}
                suffix = "" if sample["filter"] == "none" else f",{sample['filter']}"
                scores = {
                    name + suffix: float(sample[name]) for name in sample["metrics"] if (task, name) in self.means
                }
                rows.setdefault((task, sample["doc_id"]), row)["metrics"] |= scores
        names = dict.fromkeys(name for row in rows.values() for name in row["metrics"])
        table = [
            {"task": task, "metric": key.removesuffix(",none"), "value": float(value)}
            for task, figures in found["results"].items()
            for key, value in figures.items()
            if "," in key and "_stderr" not in key
        ]
        graded = [row | {"metrics": names | row["metrics"]} for row in rows.values()]
        return Evaluation(graded, {"benchmark": self.name, "seed": self.seed}, tables={"harness": table})
