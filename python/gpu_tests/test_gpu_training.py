"""Whole ways of training on the device: trainers, checkpointing, streams and shared prompts."""

import copy
import logging
import tempfile
import unittest

import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parameters_to_vector

import kinds
import lockstep
from calls import assert_same, forked_rows, labelled, padded, results
from device import DEVICE, ON_GPU
from lockstep._model.skipping import only_at

ROWS = [{"input_ids": row} for row in forked_rows()]


def pad(rows):
    return labelled(padded([row["input_ids"] for row in rows]))


def on_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def assert_near(got, want, tolerance):
    assert (got - want).float().norm() < tolerance * want.float().norm()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Training(unittest.TestCase):
    def setUp(self):
        logging.disable()
        self.addCleanup(logging.disable, logging.NOTSET)
        torch.manual_seed(0)
        self.plain = kinds.tiny("llama").to(DEVICE).train()

    def update(self, make_trainer, **arguments):
        """Return how one step of all the rows changes the weights."""
        model = copy.deepcopy(self.plain)
        with tempfile.TemporaryDirectory() as directory:
            options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
            options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
            args = transformers.TrainingArguments(
                directory, use_cpu=not ON_GPU, per_device_train_batch_size=6, **options, **arguments
            )
            make_trainer(model, args).train()
        return parameters_to_vector(model.parameters()) - parameters_to_vector(
            self.plain.parameters()
        )

    def test_a_layer_that_skips_tokens_is_recomputed_on_the_backward_thread(self):
        rows = [{**row, "labels": [-100] * 5 + row["input_ids"][5:]} for row in ROWS]
        (batch,) = lockstep.pack_step(rows, 256, model=self.plain, device=DEVICE)
        places = lockstep.Targets(batch).places
        del batch["labels"]
        self.plain(**batch).logits[0, places].sum().backward()
        want = kinds.gradient(self.plain)
        for reentrant in False, True:
            with self.subTest(reentrant=reentrant):
                model, tokens = copy.deepcopy(self.plain), []
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
                model.model.layers[-1].mlp.act_fn.register_forward_hook(
                    lambda _, __, output, seen=tokens: seen.append(output.shape[1])
                )
                with only_at(model, places):
                    logits = model(**batch).logits
                logits[0, places].sum().backward()
                assert_near(kinds.gradient(model), want, 1e-3)
                assert tokens[-2:] == [len(places)] * 2

    def test_a_loss_that_reads_padding_is_refused_when_the_backward_pass_ends(self):
        model, batch = lockstep.pack_model(self.plain), on_device(pad(ROWS))
        model(**batch).loss.backward()
        with self.assertRaisesRegex(RuntimeError, "outputs at padding"):  # noqa: PT027
            model(**batch).logits.sum().backward()

    def test_trainers_take_the_plain_step(self):
        def stock(model, args):
            return transformers.Trainer(model, args, pad, ROWS)

        trainers = {
            "pack_model": lambda model, args: stock(lockstep.pack_model(model), args),
            "PackedTrainer": lambda model, args: lockstep.PackedTrainer(model, args, pad, ROWS),
            "PackedTrainer with max_tokens": lambda model, args: lockstep.PackedTrainer(
                model, args, train_dataset=ROWS, max_tokens=256
            ),
        }
        for arguments in {}, {"bf16": True}, {"bf16": True, "gradient_checkpointing": True}:
            want = self.update(stock, **arguments)
            for name, make_trainer in trainers.items():
                with self.subTest(name, **arguments):
                    got = self.update(make_trainer, **arguments)
                    assert_near(got, want, 0.05 if arguments else 1e-3)

    def test_layers_that_are_recomputed_on_the_backward_thread_are_packed(self):
        model, batch = copy.deepcopy(self.plain), on_device(pad(ROWS)) | {"use_cache": False}
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
        got, want = results(lockstep.pack_model(model), batch), results(self.plain, batch)
        assert_same(got, want, 1e-3)
        assert got[3] < 0.7 * want[3]

    def test_a_stream_and_a_dataset_arrive_through_pinned_memory(self):
        want = results(self.plain, on_device(pad(ROWS)))[2]
        for dataset in Stream(), ROWS:
            with self.subTest(type(dataset).__name__):
                options = {"device": DEVICE, "pin_memory": ON_GPU, "num_workers": 1}
                loader = lockstep.PackedLoader(
                    dataset, 64, model=self.plain, gradient_accumulation_steps=3, **options
                )
                for batch in loader:
                    self.plain(**batch).loss.backward()
                assert_near(kinds.gradient(self.plain), want, 1e-3)

    def test_log_probs_of_shared_prompts(self):
        rows = ROWS[::2]
        for dtype, tolerance in (torch.float32, 1e-3), (torch.bfloat16, 0.05):
            with self.subTest(dtype=dtype):
                model = copy.deepcopy(self.plain).to(dtype)
                want = results(model, on_device(pad(rows)))[2]
                options = {"group_size": 3, "share_prefixes": True, "device": DEVICE}
                (batch,) = lockstep.pack_step(rows, 128, model=model, **options)
                assert batch["input_ids"].numel() < batch["labels"].numel()
                (-lockstep.log_probs(model, batch).sum() / batch["num_items_in_batch"]).backward()
                assert_near(kinds.gradient(model), want, tolerance)
