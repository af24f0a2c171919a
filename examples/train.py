"""Train a language model on Python's standard library, on packed and then on padded batches.

    lockstep run --nproc-per-node 2 examples/train.py
    lockstep run --nproc-per-node 2 examples/train.py --model distilbert/distilgpt2 \\
        --max-tokens 512 --steps 20 --padded-steps 5

By default this trains a small Llama and its tokenizer from scratch, and downloads nothing.
"""

import argparse
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from standard_library import LONGEST, functions, load_model, load_tokenizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import lockstep

Batch = dict[str, Any]


def main() -> None:
    args = parse_args()
    device = join_ranks()
    dataset = load_dataset(args.model, min(LONGEST, args.max_tokens))
    tokens = sum(map(len, dataset))
    say(f"{len(dataset):,} functions, {tokens:,} tokens, {dist.get_world_size()} ranks on {device}")

    model = load_model(args.model).to(device)
    packed = lockstep.PackedLoader(dataset, args.max_tokens, model=model, device=device)
    say(f"\nLockstep's {packed.layout} batches of up to {args.max_tokens:,} tokens")
    packed_speed = train(model, packed_batches(packed), args.steps, args.learning_rate)

    # As many samples a step on average, so that an epoch takes as many steps either way.
    batch_size = max(round(len(dataset) / len(packed) / packed.num_replicas), 1)
    say(f"\npadded batches of {batch_size} samples")
    padded = padded_batches(dataset, batch_size, device)
    model = load_model(args.model).to(device)
    padded_speed = train(model, padded, args.padded_steps, args.learning_rate)

    say(f"\nuseful tokens a second: packed {packed_speed:,.0f}, padded {padded_speed:,.0f}")
    say(f"packed is {packed_speed / padded_speed:.1f} times as fast")
    dist.destroy_process_group()


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a hub model or directory to fine-tune")
    parser.add_argument("--max-tokens", type=int, default=2048, help="tokens in a packed batch")
    parser.add_argument("--steps", type=int, default=80, help="steps on packed batches")
    parser.add_argument("--padded-steps", type=int, default=15, help="steps on padded batches")
    parser.add_argument("--learning-rate", type=float, help="2e-3, or 5e-5 with --model")
    args = parser.parse_args()
    if min(args.steps, args.padded_steps) < 2:
        parser.error("each run needs at least 2 steps, since the first is not timed")
    if "RANK" not in os.environ:
        parser.error("start this script with lockstep run or torchrun, as --help shows")
    args.learning_rate = args.learning_rate or (5e-5 if args.model else 2e-3)
    return args


def train(model: torch.nn.Module, batches: Iterator[Batch], steps: int, rate: float) -> float:
    """Train, printing the loss, and return the useful tokens a second over all ranks."""
    model = DistributedDataParallel(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    started, tokens, losses = 0.0, 0, []
    for step, batch in enumerate(itertools.islice(batches, steps), 1):
        loss = model(**batch).loss  # this rank's share of the step's mean loss
        (loss * dist.get_world_size()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        losses.append(over_ranks(loss.detach()).item())
        if step == 1:  # warm-up
            started = time.perf_counter()
        else:
            tokens += int(batch["num_items_in_batch"])
        if step in (1, steps) or step % 10 == 0:
            say(f"  step {step:3}  loss {sum(losses) / len(losses):.3f}")
            losses.clear()
    return tokens / (time.perf_counter() - started)


def packed_batches(loader: lockstep.PackedLoader) -> Iterator[Batch]:
    while True:
        yield from loader


def padded_batches(dataset: Any, batch_size: int, device: torch.device) -> Iterator[Batch]:
    """Yield the usual batches: random samples, padded to the longest among them."""
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for rows in DataLoader(dataset, batch_size, sampler=sampler, collate_fn=list):
            samples = [torch.tensor(row) for row in rows]
            labels = pad_sequence(samples, batch_first=True, padding_value=-100).to(device)
            # Causal attention never sees padding on the right, and is faster without a mask.
            yield {
                "input_ids": labels.clamp(min=0),
                "labels": labels,
                "num_items_in_batch": over_ranks((labels[:, 1:] != -100).sum()),
                "use_cache": False,
            }


def load_dataset(model_name: str | None, longest: int) -> list[list[int]]:
    """Tokenize the standard library's functions on rank 0, and hand them to every rank."""
    shared: list[list[list[int]]] = [[]]
    if dist.get_rank() == 0:
        tokenizer = load_tokenizer(model_name)
        shared = [tokenizer(list(functions()), truncation=True, max_length=longest)["input_ids"]]
    dist.broadcast_object_list(shared)
    return shared[0]


def join_ranks() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def over_ranks(value: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(value)
    return value


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


if __name__ == "__main__":
    main()
