"""`accelerate launch -m tests.scaling.pair GROUP [NAMES]`: one of two ranks. It runs a group of scenarios."""

import gc
import sys
from datetime import timedelta

import torch

from tests.scaling import scenarios, sharded

GROUPS = {
    "ddp": scenarios.PAIR | {"scratch": sharded.SCENARIOS["scratch"], "fsdp": sharded.FSDP["dpo_lora"]},
    "fsdp": sharded.FSDP,
    "deepspeed": sharded.DEEPSPEED,
}

if __name__ == "__main__":
    gc.freeze()  # or every stage's collection walks all that the libraries have imported
    torch.distributed.init_process_group("gloo", timeout=timedelta(minutes=5))  # ranks out of step fail, and not hang
    group, written = GROUPS[sys.argv[1]], []
    scenarios.watch_writing(written)
    results = scenarios.run_all({name: group[name] for name in sys.argv[2:] or group})
    torch.save(results | {"written": written}, f"../rank_{scenarios.RANK}.pt")
    torch.distributed.destroy_process_group()
