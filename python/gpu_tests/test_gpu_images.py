"""Rows with images on the device, through pack_model and the loader."""

import itertools
import logging
import unittest

import torch

import lockstep
import vision
from device import DEVICE
from vision import assert_same_gradient, count_work, gradient, padded

FAMILIES = vision.qwen, vision.qwen_hybrid, vision.gemma3, vision.gemma4, vision.llava
TOLERANCES = {torch.float32: 5e-3, torch.bfloat16: 0.15}


class Images(unittest.TestCase):
    def setUp(self):
        logging.disable()
        self.addCleanup(logging.disable, logging.NOTSET)

    def test_each_way_in_gives_the_plain_gradient_from_fewer_pixels(self):
        for make, (dtype, tolerance) in itertools.product(FAMILIES, TOLERANCES.items()):
            with self.subTest(make.__name__, dtype=dtype):
                family = make()
                model, rows = family.model.to(DEVICE, dtype), family.rows()
                batch = {name: value.to(DEVICE) for name, value in padded(rows).items()}
                model(**batch, use_cache=False).loss.backward()
                want = gradient(model)

                options = {"model": model, "share_prefixes": True, "device": DEVICE}
                (packed,) = lockstep.pack_step(rows, None, **options)
                model(**packed).loss.backward()
                assert_same_gradient(gradient(model), want, tolerance)
                assert len(packed["pixel_values"]) < len(batch["pixel_values"])

                work = count_work(lockstep.pack_model(model))
                model(**batch, use_cache=False).loss.backward()
                assert_same_gradient(gradient(model), want, tolerance)
                assert work["pixels"] == len(packed["pixel_values"])

    def test_pixels_that_are_on_the_device_are_shared_there(self):
        family = vision.qwen()
        model, rows = family.model.to(DEVICE), [family.row(20, (0, 2), n) for n in (3, 4)]
        for row in rows:
            row["pixel_values"] = row["pixel_values"].to(DEVICE)
        (batch,) = lockstep.pack_step(rows, None, model=model, share_prefixes=True, device=DEVICE)
        assert torch.equal(batch["pixel_values"], rows[0]["pixel_values"])
