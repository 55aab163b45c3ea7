"""Tiny mixtures of experts, and slow answers about them that use none of the package."""

import copy

import torch
from torch.nn.functional import silu

from tests.tiny import tiny_model, tiny_tokenizer

FAMILIES = ("mixtral", "qwen3_moe", "olmoe", "granitemoe")
KEPT = [[0, 2, 3, 7], [1, 2, 5, 6]]
TOKENS = torch.randint(3, 300, (3, 9), generator=torch.Generator().manual_seed(0))


def moe(arch="mixtral", experts=8, **overrides):
    """Eight experts, two to a token, with weights large enough that the choice shows in the logits."""
    settings = {"num_experts" if arch == "olmoe" else "num_local_experts": experts, "num_experts_per_tok": 2}
    settings |= {"moe_intermediate_size": 16} if arch == "qwen3_moe" else {}
    return tiny_model(arch, **settings | {"initializer_range": 0.2, "router_aux_loss_coef": 0.02} | overrides).eval()


def save_moe(folder, arch="mixtral", dtype=torch.float32, chat=True, **overrides):
    tokenizer = tiny_tokenizer(chat)
    moe(arch, tokenizer=tokenizer, **overrides).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def rebuilt(model, kept):
    """A new stock model that has only the `kept` experts of `model`."""
    config = copy.deepcopy(model.config)
    config.num_local_experts = len(kept[-1])
    smaller, state = type(model)(config), model.state_dict()
    for name, tensor in state.items():
        if ".experts." in name or name.endswith((".gate.weight", ".router.weight")):
            state[name] = tensor[kept[int(name.split(".")[2])]]
    smaller.load_state_dict(state)
    return smaller.eval()


def fused(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Experts")]


def by_hand(model, sequences):
    """[layers, experts, 3]: tokens, gate weight and gate weight × output norm, summed one token at a time."""
    modules = fused(model)
    sums = torch.zeros(len(modules), modules[0].num_experts, 3, dtype=torch.float64)

    def count(module, args):
        for hidden, experts, gates in zip(*args, strict=True):
            for expert, gate in zip(experts.tolist(), gates.tolist(), strict=True):
                inner, up = (module.gate_up_proj[expert] @ hidden).chunk(2)
                norm = (module.down_proj[expert] @ (silu(inner) * up)).norm().item()
                sums[modules.index(module), expert] += torch.tensor([1, gate, gate * norm])

    hooks = [module.register_forward_pre_hook(count) for module in modules]
    with torch.no_grad():
        for sequence in sequences:
            model(input_ids=torch.tensor([sequence]))
    for hook in hooks:
        hook.remove()
    return sums


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS.to(model.device)).logits.cpu()
