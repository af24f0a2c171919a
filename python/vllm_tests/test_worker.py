"""``layouts.vllm`` in the worker of an engine that runs in this process."""

import subprocess
import sys

import pytest
import torch

from lockstep import WeightSync, layouts
from policies import PROMPT, logprobs_of, make_policy, saved, train


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bloom", "mixtral"])
def test_the_layout_is_the_loaders(tmp_path, monkeypatch, family):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("REPACK", "experts")
    python = ["python", __file__, family, saved(tmp_path, family)]  # which is vLLM's
    subprocess.run(python, check=True, timeout=500)


def main(family, directory):
    from vllm import LLM, SamplingParams

    options = {"dtype": "float32", "max_model_len": 128, "kv_cache_memory_bytes": 1 << 24}
    options |= {"enforce_eager": True, "skip_tokenizer_init": True, "block_size": 32}
    engine = LLM(directory, distributed_executor_backend="uni", **options)
    (model,), trainer = engine.apply_model(lambda model: model), make_policy(family, seed=1)
    with pytest.raises(ValueError, match="Config, not a VllmConfig"):
        layouts.vllm(model, trainer.config)
    for raw in model, model.state_dict():
        with pytest.raises(ValueError, match="has the weights of a vLLM model"):
            WeightSync(send=trainer, receive=raw)

    receive = layouts.vllm(model)
    sync = WeightSync(send=trainer, receive=receive, verify=True)
    for _ in range(2):
        train(trainer)
        sync.run()
        (output,) = engine.generate([PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
        scored = zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
        got = torch.tensor([scores[token].logprob for token, scores in scored])
        want = logprobs_of(trainer)[range(len(got)), PROMPT[1:]]
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
