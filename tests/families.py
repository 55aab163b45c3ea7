"""Tiny random models of today's families, saved as their checkpoints are: wrapper class, special tokens, template.

A template is the one that TRL ships for the family. TRL has none for SmolLM3 and Granite 4, which get a short one in
their turn format, nor for Ministral 3, which gets Mistral Medium 3.5's.
"""

from dataclasses import dataclass, field
from importlib.resources import files

from tokenizers import AddedToken, Tokenizer, processors

from tests.tiny import SIZES, _bpe

CHATML = "<|im_start|> <|im_end|>"
THINK = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
SMOLLM3 = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
GRANITE = (
    "{% for m in messages %}{{ '<|start_of_role|>' + m['role'] + '<|end_of_role|>' + m['content'] + eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start_of_role|>assistant<|end_of_role|>' }}{% endif %}"
)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}


@dataclass(frozen=True)
class Family:
    model_type: str  # of the language model
    template: str  # a file in trl/chat_templates, or Jinja source
    eos: str
    pad: str | None
    special: str  # the other special tokens
    bos: str | None = None  # which the tokenizer puts before every text
    added: str = ""  # added tokens that are not special, and so survive decoding
    stops: str = ""  # in the generation config, beside `eos`
    past_embedding: str = ""  # tokens that have no row in the embedding
    settings: dict = field(default_factory=dict)
    wrapper: str | None = None  # the `model_type` of a multimodal checkpoint
    towers: dict = field(default_factory=dict)


_GEMMA3 = {"bos": "<bos>", "stops": "<end_of_turn>", "settings": SLIDING | {"query_pre_attn_scalar": 8}}
_GEMMA3_TOKENS = "<start_of_turn> <end_of_turn> <start_of_image> <end_of_image>"
FAMILIES = {
    "qwen3": Family("qwen3", "qwen3", "<|im_end|>", "<|endoftext|>", CHATML, added=THINK),
    "qwen3_5": Family(
        "qwen3_5_text",
        "qwen3_5_nothink",
        "<|im_end|>",
        "<|endoftext|>",
        f"{CHATML} <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
        added=THINK,
        settings={
            "layer_types": ["linear_attention", "full_attention"],
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
            "head_dim": 24,
            "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1]},
            "mtp_num_hidden_layers": 1,
        },
        wrapper="qwen3_5",
        towers={"vision_config": TOWER | {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}},
    ),
    "gemma3": Family(  # 270M and 1B
        "gemma3_text", "gemma3", "<eos>", "<pad>", _GEMMA3_TOKENS, past_embedding="<image_soft_token>", **_GEMMA3
    ),
    "gemma3_vision": Family(  # 4B and up
        "gemma3_text",
        "gemma3",
        "<eos>",
        "<pad>",
        f"{_GEMMA3_TOKENS} <image_soft_token>",
        **_GEMMA3,
        wrapper="gemma3",
        towers={"vision_config": TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "gemma4": Family(
        "gemma4_text",
        "gemma4_v5",
        "<eos>",
        "<pad>",
        "<|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> "
        '<tool_response|> <|"|> <|image|> <|audio|> <|video|>',
        bos="<bos>",
        stops="<turn|> <|tool_response>",
        settings=SLIDING | {"global_head_dim": 8, "hidden_size_per_layer_input": 4, "final_logit_softcapping": 30.0},
        wrapper="gemma4",
        towers={
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
            "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16},
        },
    ),
    "llama3_2": Family(
        "llama",
        "llama3_2",
        "<|eot_id|>",
        None,
        "<|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>",
        bos="<|begin_of_text|>",
        stops="<|end_of_text|> <|eom_id|>",
    ),
    "phi4_mini": Family(
        "phi3",
        "phi4_mini",
        "<|endoftext|>",
        "<|endoftext|>",
        "<|system|> <|user|> <|assistant|> <|end|>",
        added="<|tool|> <|/tool|>",
        stops="<|end|>",
    ),
    "smollm3": Family("smollm3", SMOLLM3, "<|im_end|>", "<|im_end|>", CHATML, added=THINK),
    "lfm2": Family(
        "lfm2",
        "lfm2_v2",
        "<|im_end|>",
        "<|pad|>",
        CHATML,
        bos="<|startoftext|>",
        settings={"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    ),
    "granite4": Family(
        "granitemoehybrid",
        GRANITE,
        "<|end_of_text|>",
        "<|pad|>",
        "<|start_of_role|> <|end_of_role|>",
        settings={"layer_types": ["mamba", "attention"], "shared_intermediate_size": 48}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"}
        | {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16},
    ),
    "ministral3": Family(
        "ministral3",
        "mistral_medium_3_5",
        "</s>",
        "<pad>",
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [MODEL_SETTINGS] [/MODEL_SETTINGS] [THINK] [/THINK] [IMG] "
        "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]",
        bos="<s>",
        settings={"max_position_embeddings": 262144},
        wrapper="mistral3",
        towers={"vision_config": TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 4}},
    ),
    "gpt_oss": Family(
        "gpt_oss",
        "gptoss",
        "<|return|>",
        "<|endoftext|>",
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
        stops="<|endoftext|> <|call|>",
        settings=SLIDING
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
        | {"max_position_embeddings": 131072, "tie_word_embeddings": False},
    ),
}


def family_tokenizer(name):
    """A small byte-level BPE with the family's special tokens and chat template."""
    from transformers import PreTrainedTokenizerFast

    family = FAMILIES[name]
    special = tuple(dict.fromkeys(filter(None, (family.pad, family.eos, family.bos, *family.special.split()))))
    bpe = Tokenizer.from_str(_bpe(special))
    bpe.add_tokens([AddedToken(token, normalized=False) for token in family.added.split()])
    bpe.add_special_tokens(family.past_embedding.split())
    if family.bos:
        bos = [(family.bos, bpe.token_to_id(family.bos))]
        bpe.post_processor = processors.TemplateProcessing(single=f"{family.bos} $A", special_tokens=bos)
    template = family.template
    if "{" not in template:
        template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=family.eos, pad_token=family.pad, bos_token=family.bos, chat_template=template
    )


def family_model(name, tokenizer=None, seed=0, **overrides):
    """A two-layer model, inside its multimodal wrapper if the family has one. `overrides` go to the text config."""
    return build_model(FAMILIES[name], tokenizer or family_tokenizer(name), seed, **overrides)


def build_model(family, tokenizer, seed=0, **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    rows = len(tokenizer) - len(family.past_embedding.split())
    settings = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 4096, "vocab_size": rows}
    settings |= {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    if family.pad == family.eos:  # the pad token's row starts at zero, and a tied head could never choose it
        settings["pad_token_id"] = None
    if family.model_type == "gemma4_text":
        settings["vocab_size_per_layer_input"] = rows
    settings |= {"tie_word_embeddings": True} | family.settings | overrides
    config, auto = AutoConfig.for_model(family.model_type, **settings), AutoModelForCausalLM
    if family.wrapper:
        parts = {"text_config": config.to_dict(), "tie_word_embeddings": config.tie_word_embeddings, **family.towers}
        config, auto = AutoConfig.for_model(family.wrapper, **parts), AutoModelForImageTextToText
    torch.manual_seed(seed)
    model = auto.from_config(config)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([family.eos, *family.stops.split()])
    return model


def save_family(folder, name, **overrides):
    """Write a family's tiny model and its tokenizer to `folder`, and return the path as text."""
    tokenizer = family_tokenizer(name)
    family_model(name, tokenizer, **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
