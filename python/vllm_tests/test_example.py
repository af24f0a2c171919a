"""The example and PackedGRPOTrainer train against a real server."""

import contextlib
import re

import pytest
import requests
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from launching import lockstep
from lockstep import PackedGRPOTrainer
from policies import saved
from serving import KEY, Server
from support import ROOT


@pytest.fixture
def server(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(300)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }} w5"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w2", chat_template=template
    )
    tokenizer.save_pretrained(saved(tmp_path, "qwen3"))
    with contextlib.closing(Server(tmp_path, "--no-skip-tokenizer-init")) as server:
        yield server.wait()


@pytest.mark.slow
def test_the_reward_rises(server, tmp_path):
    script = [ROOT / "examples/grpo_vllm.py", tmp_path, "--lr=1e-3", "--steps=40"]
    script.append(f"--server={server.url}")
    output = lockstep("run", "--nproc-per-node=2", *script, VLLM_API_KEY=KEY)
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", output)]
    assert max(rewards[:3]) < 0.2, output
    assert min(rewards[-3:]) > 0.6, output


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_grpo_samples_from_the_current_weights(server, tmp_path, monkeypatch, caplog, lora):
    # TRL wants vLLM beside the trainer, though it only speaks HTTP to a server, and sends no key.
    monkeypatch.setattr("trl.generation.vllm_client.is_vllm_available", lambda *_, **__: True)
    key = {"Authorization": f"Bearer {KEY}"}
    monkeypatch.setattr(requests.sessions, "default_headers", lambda: dict(key))
    monkeypatch.setenv("VLLM_API_KEY", KEY)

    options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    options.update(max_steps=4, learning_rate=1e-2, max_completion_length=8, logging_steps=1)
    options.update(use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    trainer = PackedGRPOTrainer(
        str(tmp_path),
        lambda completion_ids, **_: [sum(tokens) % 7 for tokens in completion_ids],
        trl.GRPOConfig(tmp_path / "out", **options),
        Dataset.from_dict({"prompt": [f"w{n} w7 w9" for n in range(10, 20)]}),
        max_tokens=64,
        peft_config=LoraConfig(target_modules="all-linear") if lora else None,
    )
    trainer.train()
    logs = trainer.state.log_history[:-1]
    assert all(log["grad_norm"] > 0 for log in logs)
    assert max(log["sampling/sampling_logp_difference/max"] for log in logs) < 1e-3
    assert server.ask("/weight_info")["weight_version"] == "4"
    assert "--enable-lora" not in caplog.text  # advice for TRL's own sync
