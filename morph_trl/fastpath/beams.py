"""Beam search over many prompts. The search is Transformers' own, and gets none of the sampler's savings."""

from collections.abc import Sequence

from tqdm.auto import tqdm

from morph_trl.fastpath.sampler import Sampler, transformers_generate
from morph_trl.fastpath.sampling import Sampling, without_cudnn_attention
from morph_trl.models.common import inference
from morph_trl.models.hardware import oom_advice
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Model

MOST_BEAMS = 64


def check_beams(num_beams: int, components: object) -> None:
    if num_beams != 1 and components:
        raise MorphError("A model with components has no beam search. Leave `num_beams` out.")


def beam_search(
    model: Model,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    num_beams: int,
    batch_size: int,
    progress: str | None,
) -> list[list[int]]:
    """The best completion of each prompt, ending in its stop token if it reached one."""
    if not prompts:
        return []
    check_beams(num_beams, getattr(getattr(model, "active_peft_config", None), "components", None))
    rows, found = Sampler(model).checked(prompts, sampling, None), dict[int, list[int]]()
    order, size = sorted(range(len(rows)), key=lambda row: -len(rows[row])), max(batch_size // num_beams, 1)
    with (
        oom_advice(["lower `batch_size` or `num_beams`"]),
        inference(model),
        without_cudnn_attention(),
        tqdm(total=len(rows), desc=progress, disable=progress is None, unit="row") as bar,
    ):
        for start in range(0, len(rows), size):
            batch = order[start : start + size]
            done = transformers_generate(model, [rows[row] for row in batch], sampling, num_beams)
            found |= dict(zip(batch, done, strict=True))
            bar.update(len(batch))
    return [found[row] for row in range(len(rows))]
