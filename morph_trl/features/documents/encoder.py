"""A frozen sentence encoder (Sentence-BERT; Reimers and Gurevych, 2019), and the cache of documents' embeddings.

It is loaded with Transformers alone. Its Sentence Transformers files choose mean or CLS pooling, and a model without
them is mean-pooled. Embeddings are L2-normalized.
"""

import inspect
import json
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import safetensors.torch
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoModel, AutoTokenizer

from morph_trl.data.file_cache import cache_file, write_cache_file
from morph_trl.features.documents import chunking
from morph_trl.models.hub_kernels import without_hub_kernels
from morph_trl.models.saved import find_file, fingerprint
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict

CACHE_VERSION = 1
_BATCH_SIZE = 32
_KEPT_TEXTS = 1024  # whose token vectors stay in memory, about 100 kB each
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


@dataclass
class Document:
    """A text, the character span of each of its parts, and their embeddings."""

    text: str
    spans: list[chunking.Span]
    vectors: Tensor  # [parts, width]

    def part(self, index: int) -> str:
        return self.text[slice(*self.spans[index])]


class SentenceEncoder:
    def __init__(self, name: str, device: torch.device) -> None:
        try:
            # Loading must not change the training's RNG state.
            with torch.random.fork_rng(devices=[]), without_hub_kernels():
                self.model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise MorphError(
                f"Cannot open {name!r}, the `encoder` of document_module. Give a folder or a Hub id of a sentence "
                f"encoder.\n{str(error).strip().splitlines()[0][:300]}"
            ) from error
        self.model.to(device).eval().requires_grad_(False)
        self.width: int = self.model.config.hidden_size
        self.pooling = _pooling(name)
        max_seq_length = _read_json(name, "sentence_bert_config.json").get("max_seq_length")
        positions = getattr(self.model.config, "max_position_embeddings", 512)
        self.length: int = max_seq_length or min(self.tokenizer.model_max_length, positions)
        settings = (CACHE_VERSION, fingerprint(name), self.pooling, self.length, inspect.getsource(chunking))
        self._cache_key = repr(settings).encode()
        self._token_vectors: OrderedDict[str, Tensor] = OrderedDict()

    def __call__(self, texts: Sequence[str], what: str = "questions") -> Tensor:
        """Return embeddings [texts, width] on the CPU. Long texts are truncated. `what` labels the progress bar."""
        vectors = torch.zeros(len(texts), self.width)
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        for start in tqdm(range(0, len(texts), _BATCH_SIZE), f"Encoding {what}", leave=False, delay=5, disable=None):
            indices = order[start : start + _BATCH_SIZE]
            states, mask, _ = self._run([texts[index] for index in indices])
            pooled = states[:, 0] if self.pooling == "cls" else (states * mask[..., None]).sum(1)
            vectors[indices] = torch.nn.functional.normalize(pooled.float(), dim=-1).cpu()
        return vectors

    def token_vectors(self, texts: Sequence[str]) -> list[Tensor]:
        """Return each text's normalized states [tokens, width] on the CPU, less special tokens if it has others."""
        kept = self._token_vectors
        if new := [text for text in dict.fromkeys(texts) if text not in kept]:
            for text, states, mask, special in zip(new, *self._run(new), strict=True):
                wanted = ~special if not special.all() else mask.bool()
                kept[text] = torch.nn.functional.normalize(states[wanted].float(), dim=-1).cpu()
        found = [kept[text] for text in texts]
        for text in texts:
            kept.move_to_end(text)
        while len(kept) > _KEPT_TEXTS:
            kept.popitem(last=False)
        return found

    @torch.no_grad()
    def _run(self, texts: list[str]) -> tuple[Tensor, Tensor, Tensor]:
        """Return states [texts, tokens, width], the attention mask, and the mask of special tokens and padding."""
        options = {"padding": True, "padding_side": "right", "truncation": True, "max_length": self.length}
        batch = self.tokenizer(texts, return_tensors="pt", return_special_tokens_mask=True, **options)
        special = batch.to(self.model.device).pop("special_tokens_mask").bool()
        return self.model(**batch).last_hidden_state, batch["attention_mask"], special

    def document(self, text: str, part_tokens: int) -> Document:
        """Split and embed `text`. The result is cached on disk by content."""
        file = cache_file(".safetensors", self._cache_key, str(part_tokens).encode(), text.encode())
        if not file.is_file():
            tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            spans = chunking.split(text, [start for start, _ in tokens["offset_mapping"]], part_tokens)
            vectors = self([text[start:stop] for start, stop in spans], "a document")
            write_cache_file(file, safetensors.torch.save({"spans": torch.tensor(spans), "vectors": vectors}))
        try:
            cached = safetensors.torch.load(file.read_bytes())
        except safetensors.SafetensorError as error:
            raise MorphError(f"{file} is damaged. Delete it: it is only a cache.") from error
        return Document(text, [(start, stop) for start, stop in cached["spans"].tolist()], cached["vectors"])


@lru_cache(maxsize=2)
def open_encoder(name: str, device: torch.device) -> SentenceEncoder:
    return SentenceEncoder(name, device)


def _pooling(name: str) -> str:
    modes = ["mean"]
    listing = find_file(name, "modules.json")
    for module in json.loads(listing.read_bytes()) if listing else ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling" and (config := _read_json(name, f"{module['path']}/config.json")):
            flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if "_mode_" in key and on]
            modes = flags or [str(config.get("pooling_mode"))]  # the old config format, or else the new
        elif kind not in ("Transformer", "Normalize"):
            modes = [f"a {kind} module"]
            break
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise MorphError(
            f"The encoder {name!r} makes its vectors with {' and '.join(modes)}. "
            "Choose one that pools by the mean or by the first token alone."
        )
    return _POOLINGS[modes[0]]


def _read_json(name: str, file: str) -> JsonDict:
    """Return the content of one of the model's JSON files; empty if it has no such file."""
    found = find_file(name, file)
    return json.loads(found.read_bytes()) if found else {}
