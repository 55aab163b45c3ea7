import json
import unicodedata
from random import Random

import evaluate as hugging_face
import pytest
import sacrebleu
from sacrebleu.metrics import BLEU

from morph_trl import get_task
from morph_trl.cli.main import main
from morph_trl.evaluation import Bleu, Chrf, Evaluation, compare, evaluate
from morph_trl.evaluation.scoring import score_file
from morph_trl.rewards import chrf_reward
from morph_trl.utils.errors import MorphError
from tests.tasks.corpus import from_scratch, small_task, triplets, write

WORDS = ["the", "a", "cat", "dog", "sees", "likes", "runs", "past", "old", "small", "river", "house", "today", "again"]
JAPANESE = {"completion": "私は毎朝公園を走ります。", "reference": "私は毎朝公園を歩きます。"}


def noisy(count=200, errors=0.3):
    """Rows in which a share of the words is wrong. With more `errors`, the same words are wrong, and others too."""
    rng, rows = Random(0), []
    for index in range(count):
        words = rng.choices(WORDS, k=rng.randint(4, 14))
        said = ["zzz" if rng.random() < errors else word for word in words]
        rows.append({"completion": " ".join(said), "reference": " ".join(words), "language": ("vi", "ja")[index % 2]})
    return rows


def sides(rows):
    return [row["completion"] for row in rows], [[row["reference"] for row in rows]]


def scored(folder, rows, **options):
    return score_file(write(folder / "rows.jsonl", rows), get_task("translation", **options))


def test_scores_intervals_and_signatures_are_sacrebleus(tmp_path):
    rows = noisy()
    metrics = scored(tmp_path, rows).metrics
    assert list(metrics) == ["bleu", "chrf", "bleu_vi", "chrf_vi", "bleu_ja", "chrf_ja", "reward"]
    for name, metric in {"bleu": sacrebleu.BLEU, "chrf": sacrebleu.CHRF}.items():
        for suffix, part in {"": rows, "_vi": rows[::2], "_ja": rows[1::2]}.items():
            entry, plain = metrics[name + suffix], metric()
            assert entry["value"] == pytest.approx(plain.corpus_score(*sides(part)).score)
            assert entry["signature"] == str(plain.get_signature())
        theirs = json.loads(
            metric().corpus_score(*sides(rows), n_bootstrap=1000).format(4, signature="a:b", is_json=True)
        )
        assert (metrics[name]["high"] - metrics[name]["low"]) / 2 == pytest.approx(theirs["confidence_var"], rel=0.1)


def test_a_language_is_one_group_however_it_is_typed_and_decomposed_text_is_reported(tmp_path, caplog):
    rows = [{"completion": "Việt", "reference": "Việt", "language": name} for name in ("vi", " VI", "ｖｉ", None)]
    rows[0]["reference"] = unicodedata.normalize("NFD", "Việt")
    metrics = scored(tmp_path, rows).metrics
    assert list(metrics) == ["bleu", "chrf", "bleu_vi", "chrf_vi", "reward"]
    assert metrics["chrf_vi"]["value"] == pytest.approx(sacrebleu.corpus_chrf(*sides(rows[:3])).score)
    assert "1 references are not in Unicode's composed form" in caplog.text


def test_more_samples_of_the_same_prompts_are_no_more_evidence(tmp_path):
    rows = [row | {"prompt": str(index)} for index, row in enumerate(noisy(40))]
    assert scored(tmp_path, rows * 4).metrics["chrf"] == pytest.approx(scored(tmp_path, rows).metrics["chrf"])


def test_the_paired_bootstrap_sees_what_separate_intervals_do_not(tmp_path):
    worse, better = scored(tmp_path, noisy(errors=0.32)), scored(tmp_path, noisy())
    entry = compare(worse, better)["bleu"]
    assert better.metrics["bleu"]["low"] < worse.metrics["bleu"]["value"]
    assert entry["value"] == pytest.approx(better.metrics["bleu"]["value"] - worse.metrics["bleu"]["value"])
    assert 0 < entry["low"] < entry["value"] < entry["high"] and entry["direction"] == "higher"
    assert compare(better, better)["chrf_vi"]["verdict"] == "the same on every prompt"


def test_a_few_wins_are_not_certain_and_other_references_do_not_compare(tmp_path):
    bad, good = scored(tmp_path, noisy(4, errors=0.9)), scored(tmp_path, noisy(4, errors=0))
    assert compare(bad, good)["chrf"]["direction"] == "unclear"
    assert good.metrics["bleu"]["high"] == 100
    with pytest.raises(MorphError, match="different references"):
        compare(bad, scored(tmp_path, noisy(4)[::-1]))
    with pytest.raises(MorphError, match="different kinds"):
        compare(bad, scored(tmp_path, noisy(4), target="zh"))


def test_score_splits_japanese_into_words(tmp_path, capsys, caplog):
    command = ["score", write(tmp_path / "a.jsonl", [JAPANESE, {"completion": "a", "reference": ""}]), "--task"]
    assert main([*command, "translation", "--target_language", "ja", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    entry = result["metrics"]["bleu"]
    assert entry["value"] == pytest.approx(BLEU(tokenize="ja-mecab").corpus_score(*sides([JAPANESE])).score)
    assert entry["value"] > 30 and "tok:ja-mecab" in entry["signature"] and entry["low"] is None
    assert result["unjudged"] == 1 and "look Japanese" not in caplog.text
    assert main([*command, "translation"]) == 0
    assert "look Japanese" in caplog.text and "bleu signature: nrefs:1" in capsys.readouterr().out
    assert main([*command, "gsm8k", "--target_language", "ja"]) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [({}, "line 1: The translation task needs the column 'reference'"), ({"reference": ["a", "b"]}, "one translation")],
)
def test_a_bad_reference_is_refused(tmp_path, row, message):
    with pytest.raises(MorphError, match=message):
        scored(tmp_path, [{"completion": "a"} | row])


def test_saved_evaluations_open_old_and_new(tmp_path):
    evaluation = scored(tmp_path, noisy(20))
    evaluation.save(tmp_path / "new.json")
    assert Evaluation.load(tmp_path / "new.json").to_json() == evaluation.to_json()
    # A user's own task may have called a plain mean "bleu".
    rows = [{"prompt_id": i, "prompt": i, "completion": "a", "reference": "b", "metrics": {"bleu": i}} for i in (2, 4)]
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "settings": {}, "rows": rows}))
    entry = Evaluation.load(tmp_path / "old.json").metrics["bleu"]
    assert entry["value"] == 3 and list(entry) == ["value", "low", "high"]


def test_long_sources_are_cut_and_counted_and_references_stay_whole(tmp_path, monkeypatch):
    model, tokenizer = from_scratch(small_task(tmp_path))
    records = [{"vi": "q" * 128, "en": "fits"}, {"ja": "q" * 127 + "鬱", "en": "long " * 200 + "end"}]
    task, seen = get_task("translation", test_data=write(tmp_path / "long.jsonl", records)), []
    model.model.register_forward_pre_hook(lambda _, args, given: seen.append(given["input_ids"]), with_kwargs=True)
    evaluation = evaluate(model, tokenizer, task, max_new_tokens=1, batch_size=1)
    # The second prompt's <bos> is in the cache already.
    assert [tokenizer.decode(ids[0]) for ids in seen] == [f"<bos><ja>{'q' * 127}<en>", f"<vi>{'q' * 128}<en>"]
    assert evaluation.to_json()["sources_cut"] == 1
    row = evaluation.rows[1]
    assert row["source_cut"] and row["reference"] == records[1]["en"] and "鬱" in row["prompt"][0]["content"]


def test_eval_takes_several_files_and_score_repeats_it(tmp_path, tiny_base_dir, capsys):
    files = [
        write(tmp_path / f"{x}.jsonl", [{k: r[k] for k in ("en", x)} for r in triplets([1, 2])]) for x in ("vi", "ja")
    ]
    flags, output = ["--task", "translation", "--max_new_tokens", "8", "--json"], str(tmp_path / "out.jsonl")
    assert main(["eval", tiny_base_dir, "--data", *files, *flags, "--output", output]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["n"] == 4 and result["metrics"]["chrf_ja"]["value"] > 0
    assert main(["score", output, "--task", "translation", "--json"]) == 0
    again = json.loads(capsys.readouterr().out)["metrics"]
    assert all(again[name] == result["metrics"][name] for name in ("bleu", "chrf", "chrf_vi", "chrf_ja"))
    assert main(["eval", *flags, "--data", files[0], tiny_base_dir]) == 0
    assert json.loads(capsys.readouterr().out)["n"] == 2
    assert main(["eval", tiny_base_dir, "--data", *files, *flags, "--output", files[1]]) == 1
    assert main(["eval", tiny_base_dir, "--data", *files]) == 1


def test_the_evaluate_modules_need_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", None)
    texts, (references,) = sides(noisy(30))
    both = hugging_face.combine([Bleu(cache_dir=tmp_path), Chrf(cache_dir=tmp_path)])
    both.add_batch(predictions=texts[:10], references=references[:10])
    found = both.compute(predictions=texts[10:], references=references[10:])
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score)
    assert found["chrf_low"] < found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score)
    texts, references = sides([JAPANESE])
    found = Bleu(cache_dir=tmp_path).compute(predictions=texts, references=references, target_language="ja")
    assert found["bleu"] > 30 and "ja-mecab" in found["bleu_signature"]
    with pytest.raises(MorphError, match="one reference"):
        Chrf(cache_dir=tmp_path).compute(predictions=["a"], references=[["a", "b"]])


def test_chrf_reward():
    completions = ["ab", [{"role": "assistant", "content": "Việt"}], "", "a", "a", "12"]
    references = ["ac", unicodedata.normalize("NFD", "Việt"), "a", None, " ", 12]
    # "ab" has half of the letters of "ac" and none of its pairs, and there are no longer n-grams.
    assert chrf_reward(completions, references, other=[0] * 6) == pytest.approx([0.25, 1, 0, None, None, 1])
    with pytest.raises(MorphError, match="one value for each"):
        chrf_reward(["a", "b"], ["a"])
