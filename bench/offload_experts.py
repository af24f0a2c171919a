"""Runs a mixture of experts that does not fit, beside accelerate. Linux only.

With --model, it also replays that model's routing under several rules of eviction.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from common import BINARY, print_table
from offload import (
    CONTENDERS,
    PageCache,
    decode,
    download,
    load,
    median_seconds,
    peak_memory,
    size_on_disk,
    timing_calls,
)

from lockstep._offload.placement.experts import ExpertSlots
from lockstep._offload.placement.reuse import ReusePredictor

Routing = list[tuple[int, list[int]]]
"""For each call of a layer of experts, the layer's index and the experts that were chosen."""
Expert = tuple[int, int]
"""A layer's index and an expert's index."""

PROMPTS = [
    "Give me a recipe for lentil soup.",
    "Write a SQL query for the three best customers of each month.",
    "Pourquoi les marées sont-elles plus fortes à la pleine lune ?",
    "Prove that the square root of 3 is irrational.",
]


def build(layers: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8192}
    config = transformers.Qwen3MoeConfig.from_dict(
        {"num_experts": 64, "num_experts_per_tok": 4, **sizes, **heads}
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    model.model.embed_tokens.weight.data *= 100  # or all tokens would choose much the same experts
    return model


def prompt_for(directory: Path, text: str) -> Any:
    if not (directory / "tokenizer.json").exists():
        return torch.randint(8192, (1, 8))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    chat = [{"role": "user", "content": text}]
    encoded: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return torch.tensor([encoded["input_ids"]])


def sample(model: Any, prompt: torch.Tensor, tokens: int) -> Any:
    """Greedy decoding would have a random model repeat one token, and so its experts."""
    torch.manual_seed(int(prompt.sum()))
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(prompt, do_sample=True, pad_token_id=0, **lengths)


def expert_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "gate_up_proj")]


def speed(scratch: Path, budget: int, tokens: int) -> Iterator[list[object]]:
    models = {name: load(name, scratch / name, budget) for name in CONTENDERS}
    caches = {name: PageCache(models[name], scratch / name) for name in CONTENDERS}
    ours = models["lockstep"]
    stacks = [p for module in expert_modules(ours) for p in module.parameters()]
    chosen = ours.config.num_experts_per_tok * sum(stack[0].nbytes for stack in stacks)
    counts: list[int] = []
    ours.register_forward_hook(lambda *_: counts.append(ours.offload_stats.bytes_read))
    for model in models.values():
        decode(model, 3)  # recording and planning

    for state in ("cold", "warm"):
        times: dict[str, list[float]] = defaultdict(list)
        read: list[int] = []
        for cache in caches.values() if state == "warm" else ():
            cache.warm()
        for text in PROMPTS:
            prompt, outputs = prompt_for(scratch / "lockstep", text), []
            counts.clear()
            for name, model in models.items():
                with timing_calls(model, caches[name], times[name]):
                    outputs.append(sample(model, prompt, tokens))
            assert torch.equal(*outputs)
            read += [later - earlier for earlier, later in itertools.pairwise(counts)]
        slow, fast = (statistics.mean(times[name]) for name in CONTENDERS)
        shares = f"{statistics.mean(read) / chosen:.2f}, at most {max(read) / chosen:.2f}"
        yield [
            state,
            f"{slow * 1000:.0f} ms",
            f"{fast * 1000:.0f} ms",
            f"{slow / fast:.2f}",
            shares,
        ]


@torch.no_grad()
def warm_forward(scratch: Path, budget: int) -> Iterator[list[object]]:
    models = {name: load(name, scratch / name, budget) for name in CONTENDERS}
    for name, model in models.items():
        PageCache(model, scratch / name).warm()
    torch.manual_seed(0)
    for tokens, rounds in (16, 15), (256, 7):
        ids = torch.randint(8192, (1, tokens))
        assert torch.equal(*(model(ids).logits for model in models.values()))
        works = {name: functools.partial(model, ids) for name, model in models.items()}
        slow, fast = median_seconds(works, rounds).values()
        yield [tokens, f"{slow * 1000:.0f} ms", f"{fast * 1000:.0f} ms", f"{slow / fast:.2f}"]


def record_routing(directory: Path) -> Routing:
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    routing: Routing = []
    for layer, module in enumerate(expert_modules(model)):
        module.register_forward_pre_hook(
            lambda _, args, layer=layer: routing.append((layer, args[1].unique().tolist()))
        )
    for text in PROMPTS:
        sample(model, prompt_for(directory, text), 100)
    return routing


def lockstep_hits(routing: Routing, shape: tuple[int, int], slots: int) -> int:
    """Replay Lockstep's cache, and count the chosen experts that it already held."""
    predictor = ReusePredictor(*shape)
    cache, hits = ExpertSlots(predictor, slots), 0
    for layer, chosen in routing:
        if layer == 0:
            predictor.begin_call()
        predictor.record(layer, chosen)
        hits += len(cache.assigned(layer).keys() & chosen)
        cache.assign(layer, chosen)
    return hits


def hits_by_priority(routing: Routing, slots: int, priority: Callable[[int, Expert], float]) -> int:
    """Replay a cache that evicts the expert that got the lowest priority at its last use."""
    held: dict[Expert, float] = {}
    hits = 0
    for time, (layer, chosen) in enumerate(routing):
        needed = [(layer, expert) for expert in chosen]
        hits += sum(held.pop(expert, None) is not None for expert in needed)
        for expert in sorted(held, key=held.__getitem__)[: max(0, len(held) + len(needed) - slots)]:
            del held[expert]
        held.update({expert: priority(time, expert) for expert in needed})
    return hits


def hit_rates(routing: Routing, share: float) -> list[object]:
    """Return each eviction rule's hit rate, for a cache that holds a share of all experts."""
    shape = routing[-1][0] + 1, max(max(chosen) for _, chosen in routing) + 1
    slots = round(shape[0] * shape[1] * share)
    uses: dict[Expert, list[int]] = defaultdict(list)
    for time, (layer, chosen) in enumerate(routing):
        for expert in chosen:
            uses[layer, expert].append(time)
    following = {
        (time, expert): later
        for expert, times in uses.items()
        for time, later in itertools.pairwise([*times, len(routing)])
    }
    counts: Counter[Expert] = Counter()

    def frequency(_: int, expert: Expert) -> int:
        counts[expert] += 1
        return counts[expert]

    hits = [
        hits_by_priority(routing, slots, lambda time, _: time),
        hits_by_priority(routing, slots, frequency),
        lockstep_hits(routing, shape, slots),
        hits_by_priority(routing, slots, lambda time, expert: -following[time, expert]),
    ]
    return [f"{share:.1%}", *(f"{count / len(following):.0%}" for count in hits)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".", help="on the disk to measure, not tmpfs")
    parser.add_argument("--model", help="on the Hub; by default a random one with 4 of 64 experts")
    parser.add_argument("--tokens", type=int, default=16, help="to decode for each prompt")
    parser.add_argument("--only", choices=["speed", "forward", "memory", "rules"])
    args = parser.parse_args()
    os.environ["LOCKSTEP_BINARY"] = BINARY
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        scratch = Path(directory)
        build(layers=1).save_pretrained(scratch / "small")
        if args.model:
            shutil.copytree(download(args.model), scratch / "lockstep")
        else:
            build(layers=8).save_pretrained(scratch / "lockstep")
        shutil.copytree(scratch / "lockstep", scratch / "accelerate")  # a page cache each
        budget = size_on_disk(scratch / "lockstep") // 4

        if args.only in (None, "speed"):
            header = ["Cache", *CONTENDERS, "Times as fast", "Bytes over the chosen experts'"]
            print_table(header, speed(scratch, budget, args.tokens))
        if args.only in (None, "forward"):
            print_table(["Tokens", *CONTENDERS, "Times as fast"], warm_forward(scratch, budget))
        if args.only in (None, "memory"):
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                peaks = [pool.apply(peak_memory, (name, scratch, budget)) for name in CONTENDERS]
            header = [f"{name}, peak of budget" for name in CONTENDERS]
            print_table(header, [[f"{peak / budget:.0%}" for peak in peaks]])
        if args.only in (None, "rules") and args.model:
            routing = record_routing(scratch / "lockstep")
            header = ["Experts held", "Recency", "Frequency", "Lockstep", "Belady's bound"]
            print_table(
                header, (hit_rates(routing, share) for share in (1 / 16, 1 / 6, 1 / 3, 1 / 2))
            )


if __name__ == "__main__":
    main()
