"""The example trains against a real server."""

import contextlib
import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from launching import lockstep
from policies import saved
from serving import KEY, Server
from support import ROOT


@pytest.mark.slow
def test_the_reward_rises(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(300)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }} w5"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w2", chat_template=template
    )
    tokenizer.save_pretrained(saved(tmp_path, "qwen3"))

    with contextlib.closing(Server(tmp_path, "--no-skip-tokenizer-init")) as server:
        script = [ROOT / "examples/grpo_vllm.py", tmp_path, "--lr=1e-3", "--steps=40"]
        script.append(f"--server={server.wait().url}")
        output = lockstep("run", "--nproc-per-node=2", *script, VLLM_API_KEY=KEY)
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", output)]
    assert max(rewards[:3]) < 0.2, output
    assert min(rewards[-3:]) > 0.6, output
