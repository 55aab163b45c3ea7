"""Late interaction among the best parts."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.features.components import switched_off
from morph_trl.features.documents import encoder as encoders
from morph_trl.features.documents.reranking import CANDIDATES, Candidates, fit_share
from morph_trl.features.documents.retriever import Retriever
from tests.manuals import save_encoder, write_rows


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return encoders.SentenceEncoder(folder := save_encoder(tmp_path_factory.mktemp("e")), torch.device("cpu")), folder


def test_a_match_is_the_mean_of_each_question_tokens_best_cosine(encoder, monkeypatch):
    monkeypatch.setattr(encoders, "_KEPT_TEXTS", 3)
    own = encoder[0]

    def states(text):
        return normalize(own.model(**own.tokenizer(text, return_tensors="pt")).last_hidden_state[0, 1:-1], dim=-1)

    document = own.document("\n\n".join(f"thing{n % 12} is {n}" + " ." * (n % 3) for n in range(40)), 8)
    found = Candidates.of(own, document, "thing3 7", -torch.arange(40.0))
    expected = [(states("thing3 7") @ states(document.part(n)).T).amax(1).mean() for n in range(CANDIDATES)]
    torch.testing.assert_close(found.matches, torch.stack(expected))
    assert found.reranked(0).tolist() == list(range(40))
    order = found.reranked(1).tolist()
    assert {*order[:3]} == {3, 7, 15} and order[CANDIDATES:] == list(range(CANDIDATES, 40))
    assert len(own._token_vectors) == 3 and len(own.token_vectors([""])[0]) == 2


@pytest.mark.parametrize(("signal", "count", "used"), [(1.0, 60, True), (0.0, 60, False), (1.0, 39, False)])
def test_it_is_used_only_where_it_clearly_gains(signal, count, used):
    torch.manual_seed(0)
    answers = [torch.arange(8) == n % 2 for n in range(count)]
    cosines = torch.linspace(1, 0.5, 8)
    examples = [(Candidates(torch.arange(8), cosines, torch.rand(8) + signal * own), own) for own in answers]
    share, said = fit_share(examples)
    assert (share > 0, "is off" not in said) == (used, used)


def test_the_share_is_saved_and_an_adapter_without_one_ranks_by_cosine(encoder, tiny_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("morph_trl.features.documents.training.fit_share", lambda examples, start: (1.0, ""))
    document = "thing1 thing1 thing1\n\nthing1 thing2 is 5 6 7 8 9"  # the second has both words, among many
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "thing1?", "answer": "5", "document": document}])
    options = f"{{document_module: {{encoder: {encoder[1]}, budget: 64, part_tokens: 8}}}}"
    flags = ["--dataset_name", data, "--components", options, "--max_steps", "1", "--output_dir", f"{tmp_path}/m"]
    assert main(["sft", "--model_name_or_path", tiny_dir, *flags]) == 0

    def best(model):
        retriever = Retriever.of(model)
        parts, question = retriever.encoder.document(document, 8), "thing1 thing1 thing2"
        return int(retriever.order(parts, question, parts.vectors @ retriever.encoder([question])[0])[0])

    model, _ = load_model(tmp_path / "m")
    assert best(model) == 1
    with switched_off(model, "document_module"):
        assert best(model) == 0
    weights = load_file(file := tmp_path / "m" / "adapter_model.safetensors")
    save_file({key: value for key, value in weights.items() if "rerank_share" not in key}, file)
    assert best(load_model(tmp_path / "m")[0]) == 0


def test_a_share_that_was_fitted_before_stays_when_there_are_too_few_questions():
    share, said = fit_share([], 0.5)
    assert share == 0.5 and said.startswith("keeps its share of 0.5")
