"""Teach a tiny Llama, by GRPO, to name the smallest and the largest of some digits.

    lockstep run -f job.yaml --env STEPS=150

Rollout ranks sample answers, trainer ranks learn from them, and the new weights go back.
"""

import os
import random
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils.logging import disable_progress_bar

import lockstep

STEPS = int(os.environ.get("STEPS", "150"))
PROMPTS = 16  # from each rollout rank in a step
GROUP = 8  # answers to each prompt
MAX_TOKENS = 512
KL_WEIGHT = 0.05
ASK, PAD = 10, 11  # the tokens after the digits

Rollout = dict[str, Any]


def main() -> None:
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as checkpoint:
        new_model().save_pretrained(checkpoint)  # in place of a pretrained one
        dist.init_process_group("gloo")
        mesh = lockstep.role_mesh("cpu")
        if os.environ["ROLE_NAME"] == "trainer":
            train(checkpoint, mesh)
        else:
            roll_out(checkpoint)
        dist.barrier()
        dist.destroy_process_group()


def train(checkpoint: str, mesh: DeviceMesh) -> None:
    reference = lockstep.offload_pretrained(checkpoint, budget="192KiB")  # of 330 KiB
    policy = AutoModelForCausalLM.from_pretrained(checkpoint).train()
    for module in *policy.model.layers, policy:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    sync = lockstep.WeightSync(send=policy)

    rewards = []
    for step in range(1, STEPS + 1):
        rollouts = share([])
        for batch in lockstep.pack_step(
            rollouts,
            MAX_TOKENS,
            model=[policy, reference],
            group_size=GROUP,
            share_prefixes=True,
            columns=["reward"],
            device_mesh=mesh,
        ):
            (grpo_loss(policy, reference, batch) * mesh.size()).backward()
        optimizer.step()
        optimizer.zero_grad()
        sync.run()

        rewards += [rollout["reward"] for rollout in rollouts]
        if step % 5 == 0 and mesh.get_local_rank() == 0:
            print(f"step {step:3}  reward {sum(rewards) / len(rewards):.3f}")
            rewards.clear()


def grpo_loss(policy: Any, reference: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Return this batch's share of the step's mean loss over the answers' tokens."""
    rewards = batch["reward"].view(-1, GROUP)  # a group is never divided among batches
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()[batch["seq_idx"]]

    # Both are 0 where there is no label. With 12 tokens, whole distributions are cheap to compare.
    with torch.no_grad():
        _, frozen = lockstep.log_probs(reference, batch, statistics=distributions)
    chosen, current = lockstep.log_probs(policy, batch, statistics=distributions)
    drift = (current.exp() * (current - frozen)).sum(-1)
    loss: torch.Tensor = (KL_WEIGHT * drift - advantages * chosen).sum()
    return loss / int(batch["num_items_in_batch"])


def distributions(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1)


def roll_out(checkpoint: str) -> None:
    policy = AutoModelForCausalLM.from_pretrained(checkpoint)
    sync = lockstep.WeightSync(receive=policy)
    rng = random.Random(dist.get_rank())
    torch.manual_seed(dist.get_rank())
    for _ in range(STEPS):
        questions = [rng.choices(range(10), k=rng.randint(1, 8)) for _ in range(PROMPTS)]
        share(answer(policy, [digits for digits in questions for _ in range(GROUP)]))
        sync.run()


def answer(policy: Any, questions: list[list[int]]) -> list[Rollout]:
    width = max(map(len, questions))
    prompts = torch.tensor([[PAD] * (width - len(digits)) + [*digits, ASK] for digits in questions])
    output = policy.generate(
        prompts, attention_mask=prompts != PAD, max_new_tokens=2, do_sample=True
    )
    return [
        {
            "input_ids": [*digits, ASK, low, high],
            "labels": [-100] * (len(digits) + 1) + [low, high],
            "reward": ((low == min(digits)) + (high == max(digits))) / 2,
        }
        for digits, (low, high) in zip(questions, output[:, -2:].tolist(), strict=True)
    ]


def share(rollouts: list[Rollout]) -> list[Rollout]:
    """Give every rank the rollouts of all."""
    parts: list[list[Rollout]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(parts, rollouts)
    return [rollout for part in parts for rollout in part]


def new_model() -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=12,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=PAD,
        eos_token_id=None,
    )
    return AutoModelForCausalLM.from_config(config)


if __name__ == "__main__":
    main()
