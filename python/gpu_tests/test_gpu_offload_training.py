"""Training with the state in the host's memory or on a disk, beside training on the device."""

import tempfile
import unittest
from pathlib import Path

import torch

import lockstep
import offloaded_training as training
from device import DEVICE
from support import VOCABULARY


def steps(count):
    """A long batch has slow kernels, so a transfer that overtook a kernel would show."""
    draw = torch.Generator().manual_seed(0)
    ids = [torch.randint(1, VOCABULARY, (4, n), generator=draw) for n in (9, 60) * count]
    batches = [{"input_ids": x.to(DEVICE), "labels": x.to(DEVICE), "use_cache": False} for x in ids]
    return [batches[start : start + 2] for start in range(0, len(batches), 2)]


class OffloadedTraining(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.directory = Path(scratch.name)
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "tie_word_embeddings": True}
        self.saved = training.save_model(self.directory / "model", **sizes)

    def test_the_update_is_that_of_training_on_the_device(self):
        plain = training.in_memory(self.saved).to(DEVICE)
        before = training.weights(plain)
        want = training.train(plain, training.optimizer_for(plain), steps(4))
        for passes, options in [
            (training.loop, {}),
            (lockstep.accumulate, {"offload_activations": True}),
            (lockstep.accumulate, {"directory": self.directory}),
        ]:
            with self.subTest(passes.__name__, **options):
                model = training.offloaded(self.saved, device=DEVICE, **options)
                model.gradient_checkpointing_enable()
                got = training.train(model, training.optimizer_for(model), steps(4), passes)
                torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
                model.save_pretrained(self.directory / "trained")
                trained = training.weights(training.in_memory(self.directory / "trained"))
                training.assert_same_update(trained, training.weights(plain), before, 1e-3)
                assert model.offload_stats.bytes_written > 0

    def test_a_run_in_bfloat16_resumes(self):
        models = [training.offloaded(self.saved, device=DEVICE, dtype="bfloat16") for _ in range(2)]
        first, second = map(training.optimizer_for, models)
        training.train(models[0], first, steps(2), lockstep.accumulate)
        first.save_checkpoint(self.directory / "state")
        second.load_checkpoint(self.directory / "state")
        before = training.weights(models[0]).float()
        for model, optimizer in zip(models, (first, second), strict=True):
            training.train(model, optimizer, steps(1), lockstep.accumulate)
        got, want = (training.weights(model).float() for model in models)
        training.assert_same_update(got, want, before, 0.05)
