"""A task and a model small enough to know every answer of."""

import torch
from datasets import Dataset

from morph_trl.evaluation import Evaluation
from morph_trl.tasks import Task
from tests.tiny import tiny_model, tiny_tokenizer

TASK = "tests.evaluation.toy:Letters"


class Letters(Task):
    """The reward is the share of a completion's letters that are `letter`. Row 3 cannot be judged."""

    template = "qa"
    max_new_tokens = 6

    def __init__(self, *, letter="a", size=12):
        self.letter, self.size = letter, size

    def rows(self, split):
        prompts = [[{"role": "user", "content": f"{split} {index}"}] for index in range(self.size)]
        gold = [[{"role": "assistant", "content": "aa"}]] * self.size
        return Dataset.from_dict({"prompt": prompts, "completion": gold, "index": range(self.size)})

    def reward(self, completions, index, **_):
        texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
        shares = [text.count(self.letter) / max(len(text), 1) for text in texts]
        return [None if row == 3 else share for row, share in zip(index, shares, strict=True)]


def speaker(logits, chat=True):
    """A real model that ignores its context and draws from `logits`, {text: logit}, in which "" is EOS."""
    tokenizer = tiny_tokenizer(chat)
    model = tiny_model(tokenizer=tokenizer, tie_word_embeddings=False)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight.fill_(-30 / 32)
        for text, logit in logits.items():
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(text or tokenizer.eos_token)] = logit / 32
    return model, tokenizer


def save_speaker(folder, logits):
    for part in speaker(logits):
        part.save_pretrained(folder)
    return str(folder)


def graded(groups, name="accuracy"):
    """An evaluation from each prompt's value, or list of values."""
    groups = [group if isinstance(group, list) else [group] for group in groups]
    return Evaluation(
        [
            {"prompt_id": index, "prompt": f"p{index}", "completion": "", "score": value, "finished": True}
            | {"solved": None if value is None else value == 1, "metrics": {name: value}}
            for index, group in enumerate(groups)
            for value in group
        ]
    )
