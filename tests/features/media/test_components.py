"""`multimodal_fusion` and `video_module` under the components' contract, and their encoder."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel, CLIPImageProcessorPil, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

from morph_trl import MorphConfig, load_model
from morph_trl.data.attachments import MEDIA
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.features.components import mark, switched_off
from morph_trl.features.components.marks import bare
from morph_trl.features.media import encoder as vision
from morph_trl.features.media.files import media_files
from morph_trl.features.media.inputs import media_inputs
from morph_trl.utils.errors import MorphError
from tests.fastpath.models import varied_model
from tests.features.components.models import TOKENIZER, fresh, ids_of, part, stirred
from tests.features.components.test_contract import close, logits, padded
from tests.media import noise, save_encoder, save_image, save_video
from tests.tiny import SIZES, tiny_tokenizer
from tests.trainers.sides import assert_same, assert_same_gradients, build, train

BOTH = ["multimodal_fusion", "video_module"]
CROWD = [*BOTH, "skill_module", "code_bias", "scratchpad", "memory"]  # those that also read or write the cells
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    save_encoder(folder / "encoder")
    for seed in range(3):
        save_image(folder / f"{seed}.png", 100 + seed)
        save_video(folder / f"{seed}.mp4", [noise(10 * seed + frame) for frame in range(4)])
    return folder


@pytest.fixture(scope="module")
def options(folder):
    shared = {"encoder": str(folder / "encoder"), "size": 16, "width": 8, "encoder_width": 32}
    return {"multimodal_fusion": shared, "video_module": shared | {"frames": 4, "positions": 2}}


@pytest.fixture(scope="module")
def rows(folder):
    """One question for all, so that only the files keep the rows apart."""
    files = [{"images": [0]}, {"images": [1]}, {"images": [0]}, {}, {"videos": [0]}, {"videos": [1]}]
    files += [{"images": [2, 0], "videos": [2]}, {}]
    paths = [
        {
            column: [str(folder / f"{n}.{suffix}") for n in own.get(column, ())]
            for column, suffix in (("images", "png"), ("videos", "mp4"))
        }
        for own in files
    ]
    return datasets.Dataset.from_list(
        [{"prompt": "Be brief. What (is it?", "completion": " cats" * (1 + n % 3)} | own for n, own in enumerate(paths)]
    )


def prompts_of(model, folder):
    asked = [
        ("def f(x): [", {"images": folder / "0.png"}),
        ("def f(x): [", {"images": folder / "1.png"}),
        ("a <video> b (<image> c", {"images": folder / "0.png", "videos": folder / "0.mp4"}),
        ("Hi there", {}),
    ]
    found = (media_inputs(model, TOKENIZER, text, raw=True, **files)["input_ids"] for text, files in asked)
    return [mark(model, ids[0].tolist()) for ids in found]


@pytest.mark.parametrize(("names", "arch"), [(BOTH, "gpt2"), (CROWD, "llama")])
class TestTheContract:
    def test_it_starts_as_the_base_and_is_the_base_when_disabled(self, names, arch, folder, options):
        base, new, trained = varied_model(arch).eval(), fresh(names, arch, **options), stirred(names, arch, **options)
        row, text = prompts_of(new, folder)[0], ids_of("def f(x): [")
        close(logits(new, row)[: len(text)], logits(base, text))
        with trained.disable_adapter():
            assert torch.equal(logits(trained, row), logits(base, text + [0] * 4))

    def test_the_result_depends_on_the_file_unless_it_is_switched_off(self, names, arch, folder, options):
        model = stirred(names, arch, **options)
        one, other = prompts_of(model, folder)[:2]
        assert (logits(model, one) - logits(model, other))[-1].abs().max() > 1e-3
        with switched_off(model, "multimodal_fusion"):
            assert torch.equal(logits(model, one), logits(model, other))

    def test_a_position_sees_only_the_earlier_tokens_of_its_example(self, names, arch, folder, options):
        model = stirred(names, arch, **options)
        examples = [prompt + ids_of(" x)") for prompt in prompts_of(model, folder)]
        alone = [logits(model, row) for row in examples]
        inside = next(place for place, token in enumerate(examples[0]) if token >= MEDIA) + 2
        close(logits(model, examples[0][:inside]), alone[0][:inside])
        batch = padded(examples, left=False)
        close(model(**batch).logits[batch["attention_mask"].bool()], torch.cat(alone))
        positions = torch.cat([torch.arange(len(row)) for row in examples])[None]
        packed = model(input_ids=torch.tensor([sum(examples, [])]), position_ids=positions, use_cache=False)
        close(packed.logits[0], torch.cat(alone))

    def test_generating_with_a_cache_equals_the_full_pass(self, names, arch, folder, options):
        model = stirred(names, arch, **options)
        prompts = prompts_of(model, folder)
        settings = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**padded(prompts, left=True), do_sample=False, **settings)
        completions = output.sequences[:, -4:].tolist()
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            close(torch.stack(output.logits)[:, index], logits(model, prompt + completion[:-1])[-4:])
        drawn = []

        class Watched(Sampling):
            def draw(self, logits, rows):
                drawn.append(logits[rows])
                return logits[rows].argmax(-1)

        assert generate(model, prompts, Watched(4, [])) == completions
        assert torch.cdist(output.logits[-1], drawn[-1], p=torch.inf).amin(1).max() < 1e-4

    def test_it_trains_alike_on_both_paths(self, names, arch, rows, options, tmp_path):
        settings = {"data": rows, "activation_checkpointing": True, "gradient_accumulation_steps": 2, "max_steps": 1}
        fast, plain = (
            train("sft", True, tmp_path, model=stirred(names, arch, **options), **settings, **side)
            for side in ({"max_tokens_per_pass": 40}, {"fast_path": False})
        )
        assert fast.trainer.fast_path is not None
        assert_same(fast, plain)
        assert all(gradient.any() for name, gradient in fast.gradients[0].items() if any(n in name for n in BOTH))


def test_packing_streams_and_decoded_images_train_as_padded_rows_do(rows, options, tmp_path):
    def run(data, size=8, **settings):
        model = stirred(BOTH, **options)
        for name in BOTH:
            part(model, name).spread.fill_(1)  # or each run would measure its own sample
        return train(
            "sft", True, tmp_path, model=model, data=data, max_steps=1, per_device_train_batch_size=size, **settings
        )

    expected = run(rows, fast_path=False)
    assert_same_gradients(run(rows, 1, packing=True, max_length=400), expected)
    assert_same_gradients(run(rows.to_iterable_dataset()), expected)
    assert_same_gradients(run(rows.cast_column("images", datasets.List(datasets.Image()))), expected)
    assert_same_gradients(run(expected.trainer.train_dataset), expected)


def test_a_new_adapter_is_fitted_saved_without_the_encoder_and_opened_again(folder, rows, tiny_dir, tmp_path):
    own = {"encoder": str(folder / "encoder"), "size": 24}
    config = MorphConfig(r=2, target_modules="all-linear", components=dict.fromkeys(BOTH, own))
    model = train("sft", True, tmp_path, model=tiny_dir, data=rows, extra={"peft_config": config}).trainer.model.eval()
    fusion = part(model, "multimodal_fusion")
    seen = fusion.features.load(file.key for file in media_files("images", [folder / f"{n}.png" for n in range(3)]))
    scaled = (seen[:, 0] - fusion.centre) / fusion.spread
    assert scaled.mean(0).abs().max() < 1e-4 and scaled.square().mean() == pytest.approx(1)
    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "adapter_config.json").read_text())["components"]["video_module"]
    assert (saved["encoder_width"], saved["side"]) == (32, "end")
    kept = {
        key.split(".lora_morph.")[1].split(".")[1]
        for key in load_file(tmp_path / "saved" / "adapter_model.safetensors")
        if ".lora_morph." in key
    }
    assert kept == {"centre", "spread", "inner", "outer", "places", "times", "pooling"}
    again = load_model(tmp_path / "saved")[0]
    for row in prompts_of(again, folder):
        close(logits(again, row), logits(model, row))


def test_a_video_differs_from_its_reverse(folder, options, tmp_path):
    model, frames = fresh(BOTH, **options), [noise(seed) for seed in range(4)]
    paths = [save_video(tmp_path / f"{step}.mp4", frames[::step], options={"qp": "0"}) for step in (1, -1)]
    media_inputs(model, TOKENIZER, "Hi", videos=paths)
    module = part(model, "video_module")
    x = module.features.load(file.key for file in media_files("videos", paths))
    close(x[0], x[1].flip(0))
    module.times.data.zero_()
    forwards, backwards = module.project(x) - module.outer.bias
    close(forwards, backwards * torch.tensor([[1], [-1]]))
    assert forwards[1].abs().max() > 1e-3


def test_the_encoder_runs_once_for_each_content_and_gives_what_transformers_does(tmp_path):
    encoder = save_encoder(tmp_path / "encoder", seed=1)
    Path(encoder, "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 1, 2]}')
    files = media_files("images", [save_image(tmp_path / f"{n}.png", 200 + n % 2) for n in range(3)])
    state, features = torch.get_rng_state(), vision.FeatureCache(encoder, 16, 2, None)
    assert [features.store(files, CPU), vision.FeatureCache(encoder, 16, 2, None).store(files, CPU)] == [2, 0]
    assert torch.equal(state, torch.get_rng_state())
    pixels = (np.asarray(Image.open(files[1].path)) / 255 - [0.1, 0.2, 0.3]) / [0.5, 1, 2]
    expected = AutoModel.from_pretrained(encoder)(torch.tensor(pixels).float().permute(2, 0, 1)[None])[0]
    close(features.load([files[1].key])[0], expected)  # at this size a cell is a patch
    with pytest.raises(MorphError, match="lost or damaged"):
        vision.FeatureCache(save_encoder(encoder, seed=2), 16, 2, None).load([files[0].key])


@pytest.mark.parametrize("kind", ["dinov2_with_registers", "vit", "clip", "siglip"])
def test_other_encoders_work_at_another_size_than_their_own(kind, folder, tmp_path):
    features, files = (
        vision.FeatureCache(save_encoder(tmp_path, kind), 24, 2, None),
        media_files("images", folder / "0.png"),
    )
    features.store(files, CPU)
    assert features.load([files[0].key]).shape == (1, 1, 5, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": 3}, "must be a square"),
        ({"side": "left"}, "one of auto, start, end"),
        ({"size": 20}, "multiple of 8"),
        ({"encoder": "./no/such/folder"}, "Cannot open the vision encoder"),
    ],
)
def test_bad_options_are_refused(change, message, rows, options, tmp_path):
    with pytest.raises(MorphError, match=message):
        config = MorphConfig(components={"multimodal_fusion": options["multimodal_fusion"] | change})
        build("sft", True, tmp_path, data=rows, extra={"peft_config": config})


def test_what_cannot_see_the_files_refuses_them(folder, rows, options, tmp_path):
    with pytest.raises(MorphError, match="reads only text.*multimodal_fusion"):
        build("sft", True, tmp_path, lora=True, data=rows)
    pairs = rows.rename_column("completion", "chosen").add_column("rejected", [" no"] * len(rows))
    for method, data in (("dpo", pairs), ("grpo", rows.remove_columns("images"))):
        with pytest.raises(MorphError, match=f"in SFT only, not in {method.upper()}"):
            build(method, True, tmp_path, model=stirred(BOTH, **options), data=data)
    with pytest.raises(MorphError, match="has no video_module"):
        media_inputs(fresh(["multimodal_fusion"], **options), TOKENIZER, "Hi", videos=folder / "0.mp4")


def test_a_vision_language_model_trains_as_under_trl(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = LlavaProcessor(pixels, tokenizer, 8, "default", num_additional_image_tokens=1)
    config = LlavaConfig(
        vision_config=SIZES | {"model_type": "clip_vision_model", "patch_size": 8, "image_size": 16},
        text_config=SIZES | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    data = datasets.Dataset.from_list(
        [{"prompt": "<image>Hi", "completion": " cats", "images": [noise(n)]} for n in range(2)]
    )
    runs = []
    for ours in (True, False):
        torch.manual_seed(0)
        model, extra = LlavaForConditionalGeneration(config), {"processing_class": processor}
        runs.append(train("sft", ours, tmp_path, model=model, data=data, extra=extra, max_steps=1))
    assert_same_gradients(*runs)
    assert any("vision_tower" in name and gradient.any() for name, gradient in runs[0].gradients[0].items())


def test_grpo_takes_rows_whose_column_of_images_is_empty(tmp_path):
    data = datasets.Dataset.from_list([{"prompt": f"Hi {n}?", "images": None} for n in range(2)])
    trainer = build("grpo", True, tmp_path, data=data, extra={"eval_dataset": data}).trainer
    assert "images" not in trainer.train_dataset.column_names + trainer.eval_dataset.column_names


def test_an_adapter_keeps_its_projectors_through_dpo_on_text(options, tmp_path):
    model = stirred(BOTH, **options)
    before = {key: value.clone() for key, value in part(model, "video_module").state_dict().items()}
    train("dpo", True, tmp_path, model=model, max_steps=1)
    close(dict(part(model, "video_module").state_dict()), before)


def test_generate_returns_ids_that_a_tokenizer_takes(options):
    model = stirred(BOTH, **options)
    inputs = media_inputs(model, TOKENIZER, "Hi", images=noise(5))
    output = model.generate(**inputs, max_new_tokens=2, repetition_penalty=1.2)
    assert torch.equal(output[:, : inputs["input_ids"].shape[1]], bare(inputs["input_ids"])) and output.max() < len(
        TOKENIZER
    )
