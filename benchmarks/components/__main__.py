"""Each component on its job, on a pretrained model, against LoRA of equal size and steps.

    python -m benchmarks.components memory [--data FOLDER] [--output FILE]

Each arm takes the learning rate that does best on validation rows, and only that model sees the test rows. With an
empty `--lora_rates` or `--rates`, the other arm is trained and validated, and nothing is tested.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.components import events, facts, hops, mix, python, sentences, skills, sums
from benchmarks.components.protocol import Bench
from morph_trl.evaluation.files import check_output, write_output
from morph_trl.models.hardware import use_all_cores
from morph_trl.models.record import versions
from morph_trl.stage.recipes import read_mapping


@dataclass(frozen=True)
class Job:
    run: Callable[[Bench], dict[str, Any]]
    components: dict[str, Any]
    rates: tuple[float, ...] = (3e-3,)
    lora_rates: tuple[float, ...] = (1e-3, 3e-3)


JOBS = {
    "memory": Job(facts.memory, {"memory": {"layer": 0, "slots": 16384}}, lora_rates=(1e-3, 3e-3, 1e-2)),
    "reasoner": Job(
        hops.reasoner, {"reasoner": {"lookup": "pointer", "width": 128, "iterations": 6}}, lora_rates=(3e-3,)
    ),
    "verifier": Job(sentences.verifier, {"verifier": {"depth": 0.4, "refit_epochs": 6}}),
    "mod": Job(
        events.mod,
        {"mod": {"routing": "static", "sublayers": ["attention"], "target": 0.38}},
        (3e-3, 6e-3),
        (1e-3, 3e-3, 6e-3),
    ),
    "skill_module": Job(skills.skill_module, {"skill_module": {}}),
    "scratchpad": Job(sums.scratchpad, {"scratchpad": {"positions": 3, "target": "steps"}}, lora_rates=(3e-3,)),
    "code_bias": Job(python.code_bias, {"code_bias": {"layer": 15}}, lora_rates=(3e-3,)),
    "recommended": Job(mix.recommended, {}, (7e-4, 2e-3), (7e-4, 2e-3)),
}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.components", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, help="for the jobs on real data; an error names the file that is needed")
    parser.add_argument("--components", metavar="MAPPING", help="in place of the job's")
    parser.add_argument("--rates", type=float, nargs="*", help="the learning rates of the components' arm")
    parser.add_argument("--lora_rates", type=float, nargs="*")
    parser.add_argument("--work", type=Path, default=Path("output/components"), help="finished runs are not repeated")
    parser.add_argument("--output", type=Path, help="write every figure as JSON")
    args = parser.parse_args(argv)
    use_all_cores()
    if args.output:
        check_output(args.output, [])
    job = JOBS[args.job]
    if args.components and not job.components:
        parser.error(f"the job {args.job} takes no --components")
    components = read_mapping("--components", args.components) or job.components
    rates = {
        "component": job.rates if args.rates is None else args.rates,
        "lora": job.lora_rates if args.lora_rates is None else args.lora_rates,
    }
    bench = Bench(args.model, args.work / args.job, args.data, components, rates)
    result = {"model": args.model, "components": components, "measures": job.run(bench), "tried": bench.tried}
    result |= {"threads": torch.get_num_threads(), "versions": versions()}
    if args.output:
        write_output(args.output, json.dumps(result, indent=1).encode() + b"\n")
    print(json.dumps(result["measures"]))
    return result


if __name__ == "__main__":
    main()
