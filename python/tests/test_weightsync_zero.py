"""A model under DeepSpeed ZeRO-3 is sent from its partitions."""

import importlib.util
import math
import os

import peft
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from forked import error_of, fork, join_as_launched
from lockstep import WeightSync
from lockstep._weightsync import zero
from support import make_model

TOKENS = torch.arange(9)[None]

needs_deepspeed = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed is not installed"
)


def under_zero3(model):
    """Return a DeepSpeed engine on CPU ranks, which keeps only the norms gathered."""
    join_as_launched(dist.get_rank(), dist.get_world_size())
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {
        "stage": 3,
        "stage3_param_persistence_threshold": model.config.hidden_size,
        "reduce_bucket_size": 10_000,
    }
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine):
    engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
    engine.step()


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_a_flat_range_is_a_few_boxes(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    low, high = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    boxes = list(zero._boxes(tuple(shape), low, high))
    views = [whole[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))] for box in boxes]
    assert [index for view in views for index in view.flatten().tolist()] == [*range(low, high)]
    assert len(boxes) <= max(2 * len(shape) - 1, 1)


def from_partitions(rank):
    """Three ranks divide no weight evenly. Each of them also receives the whole model."""
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    tied = make_model(tie_word_embeddings=True)
    tied.gain = torch.nn.Parameter(torch.tensor([2.0]), requires_grad=False)  # all on one rank
    for model in tied, peft.get_peft_model(make_model(), lora):
        engine = under_zero3(model)
        receiver = make_model(tie_word_embeddings=model.config.tie_word_embeddings)
        if model is tied:
            receiver.gain = torch.nn.Parameter(torch.zeros(1))
        sync = WeightSync(send=engine, receive=receiver, bucket_size=5000)
        for _ in range(2):
            step(engine)
            shapes = [parameter.shape for parameter in model.parameters()]
            sync.run(verify=True)
            assert [parameter.shape for parameter in model.parameters()] == shapes
            assert {(0,), (32,)} <= set(shapes)
            with torch.no_grad():
                torch.testing.assert_close(receiver(TOKENS).logits, engine(TOKENS).logits)

    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.merge_adapter()  # which does not reach the partitions until the block ends
        sync.run()
        model.unmerge_adapter()
    with torch.no_grad():
        torch.testing.assert_close(receiver(TOKENS).logits, engine(TOKENS).logits)

    errors = [
        error_of(lambda: WeightSync(send=model.state_dict(), receive=receiver)),
        error_of(lambda: WeightSync(send=receiver, receive=model)),
    ]
    model.lm_head.weight.ds_tensor.final_location = "nvme"
    return [*errors, error_of(sync.run)]


@needs_deepspeed
def test_whole_weights_arrive_and_the_trainer_stays_partitioned():
    for state_dict, receiving, nvme in fork(3, from_partitions):
        assert "in send= is empty, because ZeRO-3 has partitioned the model" in state_dict
        assert "receive into a model that is not under ZeRO-3" in receiving
        assert "lm_head.weight: ZeRO-3 keeps its partition on NVMe" in nvme
