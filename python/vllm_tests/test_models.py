"""Two FSDP2 ranks sync into a stock server, which then computes what they do."""

import contextlib

import pytest

from forked import fork
from lockstep import WeightSync
from policies import PROMPT, assert_serves, logprobs_of, make_policy, saved, sharded, train
from serving import KEY, Client, Server

TP2 = "--tensor-parallel-size=2"
TWO_NODES = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}


def trainer(rank, family, url):
    model, client, sent = sharded(make_policy(family, seed=1)), Client(url), []
    sync = WeightSync(send=model, to=url, api_key=KEY, bucket_size="64KiB", deltas=True)
    for step in range(1, 6):
        if rank == 0:
            usages = [client.complete(PROMPT)["usage"] for _ in range(3)]  # for up to two replicas
            assert 64 in [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
        if step < 3:
            train(model)
        else:  # as in RL, where few weights change
            for parameter in model.parameters():
                parameter.detach().to_local().view(-1)[step::97] *= 1.5
        sync.run(verify=step % 2 == 0)
        assert_serves(url, logprobs_of(model))
        assert client.ask("/weight_info") == {"weight_version": str(step)}
        sent.append(sync.bytes_sent)
    return sent[-1] / sent[0]


def case(family, *flags, deltas=True, slow=True, **env):
    name = " ".join([family, *flags, *(f"{key}={value}" for key, value in env.items())])
    return pytest.param(family, flags, env, deltas, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("family", "flags", "env", "deltas"),
    [
        case("mixtral", TP2, REPACK="experts", deltas=False, slow=False),
        case("qwen3_moe", REPACK="all", deltas=False),
        case("llama", REPACK="all", deltas=False),
        *(case(name, TP2) for name in ("llama", "qwen3", "qwen3_moe", "mixtral", "phi3")),
        case("bloom", deltas=False),  # whose loader computes with some weights
        case("falcon", deltas=False),
        case("bloom", TP2, deltas=False),
        *(case(name) for name in ("qwen3", "qwen3_moe", "mixtral", "phi3", "gpt2")),
        case("llama", "--pipeline-parallel-size=2"),
        case("llama", "--load-format=dummy"),
        case("llama", "--data-parallel-size=2", **TWO_NODES),
        case("qwen3_moe", TP2, VLLM_RELOAD_MODE="layerwise", deltas=False),
    ],
)
def test_the_server_computes_what_the_trainer_does(tmp_path, family, flags, env, deltas):
    server = Server(saved(tmp_path, family), "--enable-prompt-tokens-details", *flags, **env)
    with contextlib.closing(server):
        share, _ = fork(2, trainer, family, server.wait().url)
    assert (share < 0.05) == deltas
