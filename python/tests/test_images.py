"""Rows with images get the plain model's gradient, from fewer tokens and pixels."""

import functools
import logging

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import lockstep
import vision
from kinds import VERSION_4
from lockstep._model.segments import segments_in
from vision import assert_same_gradient, count_work, gradient, padded

FAMILIES = [vision.qwen] if VERSION_4 else [vision.qwen, vision.gemma3]
UNCHECKED = {"check_isolation": False, "layout": "packed"}

built_llava = functools.cache(vision.llava)


def plain_gradient(model, batch):
    model(**batch, use_cache=False).loss.backward()
    return gradient(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_pack_model_computes_each_image_once(family):
    family = family()
    model, rows = family.model, family.rows()
    batches = [padded(rows, side) for side in ("right", "left")]
    wanted = [plain_gradient(model, batch) for batch in batches]
    work = count_work(lockstep.pack_model(model))
    # Of the first image's five copies, only the one that follows another image is not shared.
    distinct = padded([family.row((0, 2), (1, 2), (2, 3), (2, 3), (0, 2))])
    for batch, want in zip(batches, wanted, strict=True):
        assert_same_gradient(plain_gradient(model, batch), want)
        assert work["pixels"] == len(distinct["pixel_values"])
        assert work["tokens"] < batch["attention_mask"].sum()


def test_a_first_call_without_token_types_does_not_keep_images_unpacked():
    family = vision.qwen()
    model, batch = lockstep.pack_model(family.model, fallback=False), padded(family.rows())
    text = padded([family.row(30), family.row(4)])
    model(text["input_ids"], text["attention_mask"], use_cache=False)
    work = count_work(model)
    model(**batch, use_cache=False)
    assert work["tokens"] < batch["attention_mask"].sum()


def test_the_loader_refuses_images_that_no_processor_has_seen():
    family = vision.qwen()
    rows = [{"input_ids": family.row(5, (0, 2), 9)["input_ids"], "images": ["cat.png"]}] * 4
    with pytest.raises(ValueError, match=r"'images' holds the images .*\n.* pixel_values"):
        lockstep.PackedLoader(rows, 256, model=family.model)


def test_images_with_one_checksum_are_not_shared():
    family = vision.qwen()
    rows = [family.row(20, (0, 2), 5) for _ in range(3)]
    rows[1]["pixel_values"] = rows[1]["pixel_values"].flip(0)
    want = plain_gradient(family.model, padded(rows))
    work = count_work(lockstep.pack_model(family.model))
    assert_same_gradient(plain_gradient(family.model, padded(rows)), want)
    assert work["pixels"] == 2 * len(rows[0]["pixel_values"])


def test_equal_samples_each_get_the_dropout_of_the_tower():
    family = vision.qwen()
    tower = family.model.model.visual
    tower.patch_embed = torch.nn.Sequential(tower.patch_embed, torch.nn.Dropout())
    batch = padded([family.row(5, (0, 2), 30)] * 2)
    logits = lockstep.pack_model(family.model)(**batch, use_cache=False).logits
    assert not torch.allclose(logits[0], logits[1])


def test_the_check_leaves_no_positions_behind():
    """Qwen-VL shifts the positions of a call with embeddings by what an earlier call has left."""
    family = vision.qwen()
    inputs = {"inputs_embeds": torch.randn(8, 9, 32), "attention_mask": torch.ones(8, 9).long()}
    want = (model := family.model)(**inputs).logits
    plain_gradient(lockstep.pack_model(model), padded(family.rows()))
    torch.testing.assert_close(model(**inputs).logits, want)


def test_images_stay_padded_without_a_check():
    family = vision.paligemma()
    model, rows = family.model, family.rows()[:3]
    want = plain_gradient(model, padded(rows))
    (batch,) = lockstep.PackedLoader(rows, 400, model=model, check_isolation=False)
    model(**batch).loss.backward()
    assert_same_gradient(gradient(model), want)


def test_a_call_with_a_video_runs_unpacked(caplog):
    family = vision.qwen()
    batch = padded(family.rows())
    batch["input_ids"][batch["input_ids"] == vision.IMAGE] = vision.VIDEO
    batch["pixel_values_videos"] = batch.pop("pixel_values")
    batch["video_grid_thw"] = batch.pop("image_grid_thw")
    if family.token_types:
        batch[family.token_types] *= 2
    want = plain_gradient(family.model, batch)
    with caplog.at_level(logging.WARNING, "lockstep"):
        got = plain_gradient(lockstep.pack_model(family.model), batch)
    assert torch.equal(got, want)
    assert "runs unpacked, since it has pixel_values_videos" in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loader_packs_and_shares_images(family):
    family = family()
    model, rows = family.model, family.rows()
    want, real = plain_gradient(model, padded(rows)), sum(len(row["input_ids"]) for row in rows)
    (step,) = lockstep.PackedLoader(rows, 400, model=model, share_prefixes=True).steps()
    for batches in step, lockstep.pack_step(rows, 100, model=model, align=8):
        for batch in batches:
            assert "attention_mask" not in batch
            model(**batch).loss.backward()
        assert_same_gradient(gradient(model), want)
    assert step[0]["input_ids"].numel() < real
    assert len(step[0]["pixel_values"]) < len(padded(rows)["pixel_values"])


@pytest.mark.parametrize("store", [list, Dataset.from_list])
def test_the_cost_of_a_sample_counts_its_images(store):
    """The rows are equally long, and each rank must get one of those with a large image."""
    family = vision.qwen()
    rows = [family.row(2, (n, 8), 4) if n % 2 else family.row(32) for n in range(8)]
    empty = {"pixel_values": None, "image_grid_thw": None}
    rows = store([empty | {n: torch.as_tensor(v).tolist() for n, v in r.items()} for r in rows])
    assert lockstep.Cost.from_config(family.model.config).image > 0
    for rank in range(4):
        options = {"num_replicas": 4, "rank": rank, **UNCHECKED}
        (batch,) = lockstep.PackedLoader(rows, 64, model=family.model, **options)
        assert len(batch["image_grid_thw"]) == 1


def test_samples_with_images_are_never_split_across_ranks(caplog):
    family = vision.qwen()
    options = {"num_replicas": 2, "rank": 0, "context_parallel": True, **UNCHECKED}
    rows = [family.row(30, (0, 8), 30), family.row(5)]
    with pytest.raises(ValueError, match="row 0 cannot be cut"):
        lockstep.PackedLoader(rows, 64, model=family.model, **options)
    lockstep.PackedLoader(rows, 128, model=family.model, **options)
    assert "images, which cannot be split across ranks" in caplog.text


@pytest.mark.skipif(VERSION_4, reason="LLaVA's backbone gets only the features of images")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from([1, 20, (0, 2), (1, 2)]), min_size=1), min_size=1))
def test_a_packed_row_has_whole_images_in_the_order_of_its_tokens(samples):
    """LLaVA's images have no tokens around them, so they may touch, and begin or end a sample."""
    family = built_llava()
    rows = [family.row(*parts) for parts in samples]
    options = {"model": family.model, "share_prefixes": True, **UNCHECKED}
    numbered = [row | {"number": number} for number, row in enumerate(rows)]
    (batch,) = lockstep.pack_step(numbered, None, columns=["number"], **options)
    is_image = batch["input_ids"][0] == vision.IMAGE
    pixels = torch.zeros(len(is_image))  # Each placeholder gets the first pixel of its image.
    if is_image.any():
        pixels[is_image] = batch["pixel_values"][:, 0, 0, 0].repeat_interleave(9)
    segments = segments_in(batch)
    by_sample = segments.collect(pixels[segments.row_indices]) if segments else pixels
    own = (rows[number].get("pixel_values") for number in batch["number"])
    want = [values[:, 0, 0, 0].repeat_interleave(9) for values in own if values is not None]
    assert torch.equal(by_sample[by_sample != 0], torch.cat([torch.zeros(0), *want]))
