"""The models and the data on which the trainers are timed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 4096
# Qwen3-1.7B at an eighth of its width, with a like share of its work in the head.
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
# Other families at the same size. A hybrid has attention in every third layer.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2}
    | {"linear_num_value_heads": 4, "linear_num_key_heads": 4}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "bamba": {"attn_layer_indices": [2, 5], "mamba_n_heads": 8, "mamba_d_head": 64}
    | {"mamba_d_state": 16, "mamba_chunk_size": 32},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 2},
    "deepseek_v32": {"first_k_dense_replace": 6, "num_key_value_heads": 4, "index_topk": 128}
    | {"q_lora_rank": 96, "kv_lora_rank": 64, "index_n_heads": 16, "index_head_dim": 16}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 48, "v_head_dim": 48, "head_dim": 16},
}
# Each dataset's lengths are divided by this number, to suit that width.
DIVISORS = {"instructions": 2, "chat": 8, "web_text": 4, "agent": 16}
REAL_MODEL, MOST_CHARACTERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1200

Row = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """A model, and rows for each trainer.

    Attributes:
        new_model: Takes the class of the model to make.
        samples: The rows for SFT.
        pairs: A prompt, a chosen and a rejected completion for each conversation.
    """

    name: str
    new_model: Callable[[Any], Any]
    tokenizer: Any
    samples: list[Row]
    pairs: list[Row]

    def rows(self, method: str) -> list[Row]:
        if method == "KTO":
            return [
                {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 2 == 0}
                for number, pair in enumerate(self.pairs)
            ]
        if method in ("GRPO", "RLOO"):
            return [{"prompt": pair["prompt"]} for pair in self.pairs]
        return self.samples if method == "SFT" else self.pairs


def small_model(kind: Any = transformers.AutoModelForCausalLM, family: str = "qwen3") -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"vocab_size": VOCABULARY, "num_labels": 1, "eos_token_id": 2, **SIZES}
    sizes |= {"tie_word_embeddings": True, **FAMILIES[family]}
    return kind.from_config(transformers.AutoConfig.for_model(family, **sizes))


def word_tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": "w2", "pad_token": "w0"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def of_shapes(directory: Path, name: str, times: int = 1, family: str = "qwen3") -> Recipe:
    """Return the small model's recipe for a dataset, such as "chat" or "agent by turn".

    A line of the file lists a conversation's messages as [number, tokens, trained on]. Equal
    numbers are equal messages. "by turn" makes a sample of each message that is trained on.
    Each message gets ``times`` its length.
    """
    data = name.removesuffix(" by turn")

    def tokens(seed: Any, count: int) -> list[int]:
        size = max(times * count // DIVISORS[data], 2)
        return [int(token) for token in np.random.default_rng(seed).integers(3, VOCABULARY, size)]

    def text(seed: Any, count: int) -> str:
        return "".join(f" w{token}" for token in tokens(seed, count))

    lines = (directory / f"{data}.jsonl").read_text().splitlines()
    talks, samples = [json.loads(line) for line in lines], []
    for talk in talks:
        ids, labels = list[int](), list[int]()
        for number, count, is_trained in talk:
            new = tokens(number, count)
            if is_trained and name != data:
                samples.append({"input_ids": ids + new, "labels": [-100] * len(ids) + new})
            ids, labels = ids + new, labels + (new if is_trained else [-100] * len(new))
        samples += [{"input_ids": ids, "labels": labels}] if name == data else []

    talks = [talk[: max(i for i, m in enumerate(talk) if m[2]) + 1] for talk in talks]
    pairs = [
        {
            "prompt": "".join(text(number, count) for number, count, _ in talk[:-1]),
            "chosen": text(*talk[-1][:2]),
            "rejected": text([talk[-1][0], 1], following[-1][1]),
        }
        for talk, following in zip(talks, talks[1:] + talks[:1], strict=True)
    ]
    return Recipe(name, partial(small_model, family=family), word_tokenizer(), samples, pairs)


def of_messages(path: Path) -> Recipe:
    """Return a pretrained model's recipe for the short conversations in a JSON file."""
    talks = [row["messages"] for row in json.loads(path.read_text())]
    talks = [talk for talk in talks if sum(len(m["content"]) for m in talk) <= MOST_CHARACTERS]
    pairs = [
        {"prompt": talk[:-1], "chosen": talk[-1:], "rejected": following[-1:]}
        for talk, following in zip(talks, talks[1:] + talks[:1], strict=True)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    samples = [{"messages": talk} for talk in talks]
    return Recipe("real", partial(pretrained, REAL_MODEL), tokenizer, samples, pairs)


def pretrained(name: str, kind: Any) -> Any:
    torch.manual_seed(0)
    return kind.from_pretrained(name, dtype=torch.float32, num_labels=1)
