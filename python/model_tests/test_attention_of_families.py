"""Real models with sinks, soft caps and narrow values, on many completions of one prompt."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kinds
import lockstep
from flash import imitated_flash
from forked import fork, join_as_launched
from lockstep._model.attention import kernels

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
FAMILIES = {
    "gpt_oss": {"sliding_window": 50, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma2": {"sliding_window": 50, "attn_logit_softcapping": 0.1, "attn_implementation": "eager"},
    "deepseek_v3": LATENT | {"v_head_dim": 6, "num_key_value_heads": 4},
}
WAYS = {
    "as on a CPU": contextlib.nullcontext,
    "as on a GPU": imitated_flash,
    "as in float32 on a GPU": lambda: mock.patch.object(
        kernels, "_fits_blocks", return_value=False
    ),
}


def model_and_rows(family):
    """Return a model, rows with a common prompt, and the gradient of each row alone."""
    torch.manual_seed(0)
    model, prompt = kinds.tiny(family, **FAMILIES[family]).train(), torch.randint(3, 200, (140,))
    rows = [torch.cat([prompt, torch.randint(3, 200, (4,))]) for _ in range(12)]
    plain = copy.deepcopy(model)
    for row in rows:
        (plain(input_ids=row[None], labels=row[None]).loss / len(rows)).backward()
    return model, [{"input_ids": row.tolist()} for row in rows], kinds.gradient(plain)


def error_of_a_step(model, rows, want, ranks=1):
    batches = lockstep.pack_step(rows, 400, model=model, share_prefixes=True)
    assert sum(batch["input_ids"].numel() for batch in batches) < 400
    for batch in batches:
        (model(**batch).loss * ranks).backward()
    assert all(kernels._verdicts.values())
    return ((kinds.gradient(model) - want).norm() / want.norm()).item()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_has_the_gradient_of_each_sample_alone(family, checkpointing, way):
    model, rows, want = model_and_rows(family)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with WAYS[way]():
        assert error_of_a_step(model, rows, want) < 1e-4


def sharded_errors(rank):
    join_as_launched(rank, 2)
    mesh, errors = init_device_mesh("cpu", (2,)), []
    for way in WAYS.values():
        model, rows, want = model_and_rows("gpt_oss")
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh)
        with way():
            errors.append(error_of_a_step(model, rows, want, ranks=2))
    return errors


def test_sinks_get_their_gradient_under_fsdp():
    """A kernel that is run again in the backward pass reads the sinks from its layer again."""
    assert max(map(max, fork(2, sharded_errors))) < 1e-4
