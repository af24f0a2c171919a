"""Teach a chat model, by GRPO, to answer briefly. A stock vLLM server samples the answers.

VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --weight-transfer-config '{"backend": "lockstep"}'
lockstep run --nproc-per-node 2 grpo_vllm.py MODEL --server http://localhost:8000
"""

import argparse
import json
import os
import random
import urllib.request
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer

import lockstep

TOPICS = ["a river", "a violin", "rain", "a bridge", "bread", "the moon", "a map", "chess"]
PROMPTS = 2  # in a step
GROUP = 8  # answers to each prompt
LONGEST = 24  # tokens in an answer
MAX_TOKENS = 2048

Rollout = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--server", default="http://localhost:8000")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=2e-5)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    layers = [each for each in policy.modules() if isinstance(each, GradientCheckpointingLayer)]
    for module in *layers, policy:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=options.lr)
    sync = lockstep.WeightSync(send=policy, to=options.server)

    for step in range(1, options.steps + 1):
        sync.run()
        shared = [roll_out(options.server, step) if dist.get_rank() == 0 else []]
        dist.broadcast_object_list(shared)
        (rollouts,) = shared
        for batch in lockstep.pack_step(
            rollouts, MAX_TOKENS, model=policy, columns=["advantage"], device=device
        ):
            (policy_loss(policy, batch) * mesh.size()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            reward = sum(rollout["reward"] for rollout in rollouts) / len(rollouts)
            print(f"step {step:3}  reward {reward:.3f}  synced {sync.bytes_sent / 1e6:.1f} MB")
    dist.destroy_process_group()


def policy_loss(policy: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Return this batch's share of the step's mean loss over the answers' tokens."""
    labels, total = batch.pop("labels")[:, 1:], batch.pop("num_items_in_batch")
    answered = labels != -100
    advantages = batch.pop("advantage")[batch["seq_idx"][:, 1:][answered]]
    logits = policy(**batch).logits[:, :-1][answered]
    surprise = torch.nn.functional.cross_entropy(logits, labels[answered], reduction="none")
    loss: torch.Tensor = (advantages * surprise).sum() / total
    return loss


def roll_out(server: str, step: int) -> list[Rollout]:
    rollouts = []
    for topic in random.Random(step).sample(TOPICS, PROMPTS):
        prompt, answers = sample(server, f"What is {topic}? Answer in a few words.", step)
        rewards = [1 - len(answer) / LONGEST for answer in answers]
        rollouts += [
            {
                "input_ids": prompt + answer,
                "labels": [-100] * len(prompt) + answer,
                "reward": reward,
                "advantage": reward - sum(rewards) / GROUP,
            }
            for answer, reward in zip(answers, rewards, strict=True)
        ]
    return rollouts


def sample(server: str, question: str, seed: int) -> tuple[list[int], list[list[int]]]:
    """Return the tokens of a prompt, and of its answers."""
    body = {"messages": [{"role": "user", "content": question}], "n": GROUP, "seed": seed}
    body |= {"max_tokens": LONGEST, "temperature": 1, "return_token_ids": True}
    key = os.environ.get("VLLM_API_KEY", "none")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(
        f"{server}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request) as response:
        answer = json.load(response)
    return answer["prompt_token_ids"], [choice["token_ids"] for choice in answer["choices"]]


if __name__ == "__main__":
    main()
