"""Rows with images get the plain model's gradient, from fewer tokens and pixels."""

import logging

import pytest
import torch

import lockstep
import vision
from kinds import VERSION_4
from vision import assert_same_gradient, count_work, gradient, padded

FAMILIES = [vision.qwen] if VERSION_4 else [vision.qwen, vision.gemma3]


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


def test_images_with_one_checksum_are_not_shared():
    family = vision.qwen()
    rows = [family.row(20, (0, 2), 5) for _ in range(3)]
    rows[1]["pixel_values"] = rows[1]["pixel_values"].flip(0)
    want = plain_gradient(family.model, padded(rows))
    work = count_work(lockstep.pack_model(family.model))
    assert_same_gradient(plain_gradient(family.model, padded(rows)), want)
    assert work["pixels"] == 2 * len(rows[0]["pixel_values"])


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
