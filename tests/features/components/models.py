"""Tiny models under an adapter with components."""

import torch
from datasets import Dataset
from peft import get_peft_model

from morph_trl import MorphConfig
from morph_trl.features.components import read_vocabulary
from morph_trl.features.components.active import active_components
from morph_trl.features.components.registry import FOR_TEXT
from tests.fastpath.models import varied_model
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainers.sides import rows

ALL = list(FOR_TEXT)
OPTIONS = {"skill_module": {"skills": ["a", "b"]}, "memory": {"slots": 64, "top_k": 4}, "reasoner": {"width": 16}}
PARTNERS = {"depth_module": ["reasoner"], "coordinator": ["memory"]}
TOKENIZER = tiny_tokenizer()


def config_of(names, arch="llama", **options):
    components = {name: OPTIONS.get(name, {}) | options.get(name, {}) for name in names}
    targets = ["q_proj", "v_proj", "o_proj"] if "moe" in arch or arch == "mixtral" else "all-linear"
    return MorphConfig(r=2, target_modules=targets, fan_in_fan_out=arch == "gpt2", components=components)


def names_for(case):
    return ALL if case == "all" else [case, *PARTNERS.get(case, [])]


def fresh(names=ALL, arch="llama", base=None, **options):
    model = get_peft_model(base or varied_model(arch), config_of(names, arch, **options))
    read_vocabulary(model, TOKENIZER)
    return model.eval()


def stirred(names=ALL, arch="llama", base=None, **options):
    """As if trained: everything has an effect, half of the gates are shut, and some tokens halt early."""
    model = fresh(names, arch, base, **options)
    noise = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                size = 0.4 if ".mod." in name or ".depth_module." in name else 0.05
                parameter += torch.randn(parameter.shape, generator=noise).to(parameter.device) * size
        # Each threshold moves into the midst of its inputs, in the order in which they run.
        if "depth_module" in names:
            depth, seen = part(model, "depth_module"), []
            with depth.register_forward_hook(lambda _, args, scores: seen.append((scores / 1.05).logit())):
                _readings(model)
            depth.halt.bias -= seen[0].mean()
        for key, gate in part(model, "mod").gates.items() if "mod" in names else ():
            gate.bias.fill_(100)
            gate.bias -= _readings(model)[f"mod/{key.removesuffix('_1')}"][0].mean()
    return model


def with_static_mod(names, arch="llama"):
    """Stirred. Of three layers, the second has no MLP, and the third no attention."""
    base = tiny_model(arch, initializer_range=0.1, num_hidden_layers=3)
    model = stirred([*names, "mod"], arch, base, mod={"routing": "static"})
    part(model, "mod").skips.copy_(torch.tensor([[0, 1], [1, 0]]))
    return model


def _readings(model):
    readings, row = {}, ids_of("def f(x): # the answer is that (once) she said 'hello'")
    model.get_base_model().base_model(input_ids=torch.tensor([row]), readings=readings)
    return readings


def part(model, name):
    return active_components(model).components[name]


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def labelled_rows():
    """Pairs of rows with one prompt, so that the fast path has prefixes to share and to keep apart."""
    plain = rows("sft")
    skills, labels = ["a", "b", "a", "a", None, "b", "b", "b"], [True, False, True, True, False, None, False, True]
    return Dataset.from_list(
        [
            {
                "prompt": plain[i // 2]["prompt"] + " (",
                "completion": row["completion"],
                "skill_token": s,
                "label": label,
            }
            for i, (row, s, label) in enumerate(zip(plain, skills, labels, strict=True))
        ]
    )
