"""Tiny models that vLLM can serve, and what a server with their weights must answer."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, GradientCheckpointingLayer

from serving import Client

PROMPT = [(7 * i) % 251 + 3 for i in range(70)]  # two blocks of the prefix cache, and a part

_DENSE = {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32}
_FAMILIES = {
    "llama": _DENSE | {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "qwen3": _DENSE,
    "qwen3_moe": _DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "mixtral": _DENSE | {"num_local_experts": 4},
    "phi3": _DENSE,
    "bloom": {},
    "falcon": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def make_policy(family, seed, **overrides):
    settings = {"vocab_size": 300, "hidden_size": 128, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 4, "initializer_range": 0.1, **_FAMILIES[family]}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases begin alike, so a lost one would not show
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
    if family == "bloom":  # transformers approximates the function, and vLLM does not
        for block in model.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()
    return model


def saved(directory, family):
    """Save the model that a server starts with, which no trainer has."""
    make_policy(family, seed=0).save_pretrained(directory)
    return directory


def sharded(model):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model):
    tokens = torch.tensor([PROMPT])
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.02, foreach=False).step()
    model.zero_grad()


@torch.no_grad()
def logprobs_of(model):
    result = model(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    if isinstance(model, FSDPModule):
        model.reshard()
    return result


def assert_serves(url, logprobs, within=1e-4):
    """Check a prompt that the server may have cached, and then every token of it."""
    client = Client(url)
    (choice,) = client.complete(PROMPT, logprobs=0, return_tokens_as_token_ids=True)["choices"]
    (token,), (got,) = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert abs(got - logprobs[-1, token]) < within

    (choice,) = client.complete(PROMPT, prompt_logprobs=0)["choices"]
    scored = zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True)
    got = torch.tensor([scores[str(token)]["logprob"] for token, scores in scored])
    want = logprobs[range(len(PROMPT) - 1), PROMPT[1:]]
    torch.testing.assert_close(got, want, atol=within, rtol=0)
