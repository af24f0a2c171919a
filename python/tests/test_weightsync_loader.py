"""A receiver that places weights itself gets them as transformers would save them."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import core_model_loading as loading

from forked import fork
from lockstep import WeightSync
from lockstep._weightsync.loader import Loader, WeightUse
from lockstep.layouts import Slice
from support import make_model

FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt_neox": {},
}


class Checkpoint(Loader):
    """Takes every other weight in place, and records the size of each wave of the rest."""

    def dry_run(self, offered):
        self.weights = {name: torch.zeros(entry.shape) for name, entry in offered.items()}
        return {name: WeightUse(t.dtype, t.numel()) for name, t in self.weights.items()}

    def begin(self):
        self.waves, self.ready = [], False
        placed = list(self.weights.items())[::2]
        return {name: [Slice(t, t.shape, [0] * t.ndim)] for name, t in placed}

    def load(self, weights):
        self.waves.append([tensor.nbytes for tensor in weights.values()])
        torch._foreach_copy_([self.weights[name] for name in weights], [*weights.values()])

    def finish(self):
        self.ready = True


def into_loaders(rank, directory):
    mesh = DeviceMesh("cpu", [0, 1])
    for family, settings in FAMILIES.items():
        model, loader = make_model(family, **settings), Checkpoint()
        ends = {"send": fully_shard(model, mesh=mesh)} if rank < 2 else {"receive": loader}
        sync = WeightSync(**ends, bucket_size=2000)
        for verify in True, False:
            sync.run(verify=verify)
            if rank >= 2:
                saved = load_file(directory / family / "model.safetensors")
                torch.testing.assert_close(loader.weights, saved, rtol=0, atol=0)
                assert loader.ready
                assert all(sum(wave) <= 8000 or len(wave) == 1 for wave in loader.waves)
                assert max(map(len, loader.waves)) > 1
                for tensor in loader.weights.values():
                    tensor.zero_()


def test_shards_arrive_under_their_checkpoints_names_in_bounded_waves(tmp_path):
    for family, settings in FAMILIES.items():
        make_model(family, **settings).save_pretrained(tmp_path / family)
    assert fork(4, into_loaders, tmp_path) == [None] * 4


class Untied(Checkpoint):
    def dry_run(self, offered):
        if "lm_head.weight" not in offered:
            raise ValueError("no rank sends lm_head.weight")
        return super().dry_run(offered)


def test_a_loader_that_keeps_tied_weights_apart_gets_each_of_them():
    model = make_model(tie_word_embeddings=True)
    WeightSync(send=model, receive=(loader := Untied())).run()
    torch.testing.assert_close(loader.weights, dict(model.state_dict()), rtol=0, atol=0)


def converted(sources, targets, *operations):
    model = make_model()
    model._weight_conversions = [loading.WeightConverter(sources, targets, list(operations))]
    return model


def test_weights_that_are_joined_or_transposed_when_saved(tmp_path):
    for model in [
        converted("qkv.weight", [f"{x}_proj.weight" for x in "qkv"], loading.Chunk(0)),
        converted("up.weight", "up_proj.weight", loading.Transpose(0, 1)),
    ]:
        model.save_pretrained(tmp_path)
        saved = load_file(tmp_path / "model.safetensors")
        assert saved.keys() != model.state_dict().keys()
        WeightSync(send=model, receive=(loader := Checkpoint()), bucket_size=500).run()
        torch.testing.assert_close(loader.weights, saved, rtol=0, atol=0)


def test_a_weight_that_is_computed_when_saved_is_refused():
    model = converted("up.weight", "up_proj.weight", loading.Interleave(0))
    with pytest.raises(ValueError, match=r"up.weight: transformers computes it when saving"):
        WeightSync(send=model, receive=Checkpoint())
