"""Images in many families of models, and on two ranks of which one has no image."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lockstep
import vision
from forked import fork
from vision import assert_same_gradient, count_work, gradient, padded

FAMILIES = {
    "Qwen2-VL": partial(vision.qwen, "qwen2_vl"),
    "Qwen2.5-VL": partial(vision.qwen, "qwen2_5_vl"),
    "Qwen3.5": vision.qwen_hybrid,
    "Gemma 4": partial(vision.gemma4, window=8),  # One image is larger than the window.
    "LLaVA": vision.llava,
    "Mistral 3": vision.pixtral,
    "Idefics 3": vision.idefics,
    "PaliGemma": vision.paligemma,
}


def plain_gradient(model, rows, side="right", collate=padded):
    model(**collate(rows, side), use_cache=False).loss.backward()
    return gradient(model)


def padded_as_idefics(rows, side="right"):
    """Give each row one entry with all its images, which is zeros if the row has none."""
    blank = torch.zeros(1, 1, 3, 8, 8)
    entries = [{"pixel_values": row.get("pixel_values", blank).transpose(0, 1)} for row in rows]
    return padded(rows, side) | vision.joined(entries)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_way_in_gives_the_plain_gradient(name):
    family = FAMILIES[name]()
    model, rows, is_packed = family.model, family.rows(), name != "PaliGemma"
    if name == "Gemma 4":  # The patches of three images have the shape of one image's pixels.
        rows.append(family.row(2, (0, 2), (1, 2), (2, 2), 3))
    called = padded_as_idefics if name == "Idefics 3" else padded
    want = plain_gradient(model, rows)
    wanted = {side: plain_gradient(model, rows, side, called) for side in ("right", "left")}

    (batch,) = lockstep.pack_step(rows, None, model=model, share_prefixes=True)
    model(**batch).loss.backward()
    assert_same_gradient(gradient(model), want)
    all_pixels = padded(rows)["pixel_values"]
    assert (len(batch["pixel_values"]) < len(all_pixels)) == is_packed

    work = count_work(lockstep.pack_model(model))
    for side, want in wanted.items():
        assert_same_gradient(plain_gradient(model, rows, side, called), want)
        assert (work["pixels"] < len(called(rows)["pixel_values"])) == is_packed
    assert_same_gradient(plain_gradient(model, rows), plain_gradient(FAMILIES[name]().model, rows))


def test_a_tower_that_mixes_images_is_not_packed(caplog):
    """With batch normalization, an image's features depend on how often the others occur."""
    family = vision.llava()
    embeddings = next(m for m in family.model.modules() if hasattr(m, "patch_embedding"))
    embeddings.patch_embedding.register_forward_hook(lambda _, __, out: out - out.mean(0))
    want = plain_gradient(family.model, family.rows())
    assert_same_gradient(plain_gradient(lockstep.pack_model(family.model), family.rows()), want)
    assert "gives a sample with images other outputs" in caplog.text
    with pytest.raises(RuntimeError, match="gives a sample with images other outputs"):
        lockstep.pack_step(family.rows(), None, model=family.model, layout="packed")


def trained(family, lora):
    family = family()
    if lora:
        adapters = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        family.model = get_peft_model(family.model, adapters)
    family.model.gradient_checkpointing_enable({"use_reentrant": False})
    return family


def one_row_with_images(family):
    return [family.row(4, (0, 2), 3, (1, 3), 5), *(family.row(20 + n) for n in range(5))]


def on_two_ranks(rank, way, family, lora):
    family = trained(family, lora)
    model, rows = family.model, one_row_with_images(family)
    if way == "DDP":
        model = DistributedDataParallel(model)
    else:
        # Plain FSDP2 would hang on a rank without images if the tower's layers were units.
        kinds = ("DecoderLayer",) if way == "pack_model" else ("Layer", "Block", "Merger")
        units = [module for module in model.modules() if type(module).__name__.endswith(kinds)]
        for module in *reversed(units), model:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    if way == "pack_model":
        for name, weight in model.named_parameters():
            weight.requires_grad_("language_model" in name or "lm_head" in name)
        batch, work = padded(rows[rank::2]), count_work(lockstep.pack_model(model))
        share = (batch["labels"] != -100).sum() / (padded(rows)["labels"] != -100).sum()
        (model(**batch, use_cache=False).loss * share * 2).backward()
        assert rank or work["tokens"] < batch["input_ids"].numel()
    else:
        options = {"share_prefixes": True, "gradient_accumulation_steps": 2}
        (step,) = lockstep.PackedLoader(rows, 56, model=model, **options).steps()
        assert any("filler_image" in batch for batch in step)
        for batch in step:
            (model(**batch).loss * 2).backward()
    return gradient(model).tolist()


@pytest.mark.parametrize(
    ("way", "family", "lora"),
    [
        ("DDP", vision.qwen, False),
        ("FSDP2", vision.qwen_hybrid, True),
        ("FSDP2", vision.gemma4, False),
        ("pack_model", vision.qwen, False),
    ],
)
def test_a_rank_without_images_keeps_up(way, family, lora):
    results, family = fork(2, on_two_ranks, way, family, lora), trained(family, lora)
    for name, weight in family.model.named_parameters() if way == "pack_model" else ():
        weight.requires_grad_("language_model" in name or "lm_head" in name)
    want = plain_gradient(family.model, one_row_with_images(family))
    for got in results:
        assert_same_gradient(torch.tensor(got), want)
