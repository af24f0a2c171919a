"""TRL's trainers take the same steps on a dataset with images, on packed batches."""

import os
import tempfile

import pytest
import torch
import trl
from accelerate.state import DistributedType, PartialState

import lockstep
from forked import fork, join_as_launched
from lockstep._memory.meters import TensorCounter, bytes_of
from lockstep._upstream.trl import losses
from recipes import assert_same
from vision_recipes import new_trainer, train, weights

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
CASES = {
    "SFT": {"family": "gemma3", "gradient_checkpointing": True, **EVALUATING},
    "DPO": {"lora": True, "gradient_checkpointing": True, "ours": {"max_tokens": 120}},
    "GRPO": {},
    "KTO": {"family": "qwen_hybrid"},
}


@pytest.mark.parametrize("method", CASES)
def test_one_rank(method, caplog):
    (theirs, their_pixels), (ours, our_pixels) = (
        train(method, packed, **CASES[method]) for packed in (False, True)
    )
    assert_same([theirs, ours])
    assert "own batches" not in caplog.text
    assert sum(our_pixels) <= sum(their_pixels) / (2 if method in ("DPO", "GRPO") else 1)


def test_packed_trainer_with_a_budget_takes_trls_own_steps(caplog):
    class Trainer(lockstep.PackedTrainer, trl.SFTTrainer):
        pass

    assert_same([train("SFT", False)[0], train("SFT", Trainer, ours={"max_tokens": 100})[0]])
    assert "max_tokens only limits their packed batches" in caplog.text


def on_two_ranks(rank, is_sharded):
    """Each of TRL's micro-batches has an image, but many of the small packed batches have none."""
    join_as_launched(rank, 2)
    case = {"with_images": lambda number: number % 4 == 0, "train_sampling_strategy": "sequential"}
    case |= {"ours": {"max_tokens": 100}, "gradient_checkpointing": True}
    if is_sharded:
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        # accelerate shards a model only if it takes the ranks for GPUs.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
        case |= {"fsdp": True, "fsdp_config": {"version": 2}}
        case |= {"use_cpu": False, "dataloader_pin_memory": False}
    ours = train("DPO", True, **case)[0]
    if not is_sharded:
        return [train("DPO", False, **case)[0], ours]
    losses.has_fused_kernel = lambda device: True  # as on a GPU, where TRL's head scores the labels
    return [ours, train("DPO", True, **case)[0]]


def test_dpo_on_two_ranks_under_ddp_and_fsdp2():
    """TRL under DDP gives the update. Under FSDP2, its own update of this model's head differs."""
    replicated, sharded = (fork(2, on_two_ranks, each) for each in (False, True))
    for (theirs, ours), ours_sharded in zip(replicated, sharded, strict=True):
        for each in ours, *ours_sharded:
            assert_same([theirs, each])


def test_a_limit_on_memory_holds_although_the_tower_needs_the_most(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    case = {"family": "qwen_with_wide_tower", "per_device_train_batch_size": 24, "max_steps": 2}
    case |= {"gradient_checkpointing": True, "gradient_accumulation_steps": 1}
    cpu, limit, updates, peaks = torch.device("cpu"), 15 * 2**20, [], []
    for memory in None, limit:
        trainer = new_trainer(
            "SFT", True, tempfile.mkdtemp(dir=tmp_path), ours={"memory": memory}, **case
        )
        before = weights(trainer.model)
        with TensorCounter(cpu) as counter:
            trainer.train()
        updates.append(weights(trainer.model) - before)
        peaks.append(counter.peak + bytes_of([before], cpu))
    assert (updates[1] - updates[0]).norm() < 1e-3 * updates[0].norm()
    assert peaks[1] <= limit * 2 / 3 < peaks[0] / 2  # That part of a small limit is for tensors.
