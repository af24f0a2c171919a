"""The data and the small model that the examples train when no model is named."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

VOCABULARY = 2048
LONGEST = 1024  # tokens kept of each function


def functions() -> Iterator[str]:
    """Yield the source of each function in the top-level modules of Python's standard library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        source = path.read_text(encoding="utf-8", errors="replace")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                yield "\n".join(lines[node.lineno - 1 : node.end_lineno])


def load_tokenizer(name: str | None) -> Any:
    """Return a named model's tokenizer, or else train one on the functions."""
    if name:
        return AutoTokenizer.from_pretrained(name)
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(functions(), VOCABULARY, show_progress=False, special_tokens=["<eos>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token="<eos>", pad_token="<eos>"
    )


def load_model(name: str | None) -> Any:
    """Return a named model, or else a small Llama with random weights."""
    torch.manual_seed(0)
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=LONGEST,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=0,
    )
    return AutoModelForCausalLM.from_config(config)
