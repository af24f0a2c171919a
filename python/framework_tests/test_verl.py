"""Compares verl under the plug-in with stock verl, on one and on two CPU ranks.

make test-verl runs these tests in verl's own environment, with no route to any other host.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas
import pytest
import ray
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import forked
import verl_runs
from lockstep._upstream import verl as upstream
from manual import ROOT, read_blocks
from verl_runs import CASES, COUPLED

forked.PRELOAD[:] = ["verl_runs", "pytest"]

# One rank differs from two only in its sharding, so it runs only some of the cases.
ON_ONE_RANK = ["FSDP2", "FSDP1 with LoRA", "reference, FSDP2", "critic, FSDP2", "SFT", "geo_mean"]
CASES_IN_A_FORK = 10
RUNS = [*((1, name) for name in ON_ONE_RANK), *((2, name) for name in CASES)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    verl_runs.save_models(directory := tmp_path_factory.mktemp("models"))
    return directory


@pytest.fixture(scope="module")
def outcomes(directory):
    """Return each rank's outcomes, by the number of ranks and whether the plug-in was on."""

    def run(ranks, with_plugin, names):
        # Each fork has a deadline, which a busy machine must be able to meet.
        parts = [
            names[first : first + CASES_IN_A_FORK]
            for first in range(0, len(names), CASES_IN_A_FORK)
        ]
        results = [
            forked.fork(ranks, verl_runs.run_cases, directory, with_plugin, p) for p in parts
        ]
        return [ChainMap(*of_rank) for of_rank in zip(*results, strict=True)]

    return {
        (ranks, with_plugin): run(ranks, with_plugin, names)
        for ranks, names in [(1, ON_ONE_RANK), (2, list(CASES))]
        for with_plugin in (False, True)
    }


@pytest.fixture(scope="module")
def observed(directory):
    return forked.fork(2, verl_runs.observe_plugin, directory)


def tokens(outcomes, ranks, with_plugin, name):
    """Return the tokens that were computed, in the shape [ranks, calls]."""
    return np.array([own[name][1] for own in outcomes[ranks, with_plugin]])


@pytest.mark.parametrize(("ranks", "name"), RUNS)
def test_updates_outputs_and_metrics_are_those_of_stock_verl(outcomes, ranks, name):
    is_float32 = not name.startswith(("bf16", "fp16"))
    for stock, packed in zip(outcomes[ranks, False], outcomes[ranks, True], strict=True):
        expected, actual = stock[name][0], packed[name][0]
        assert actual.keys() == expected.keys()
        for key, values in expected.items():
            size = np.linalg.norm(values)
            assert size > 0 or not key.startswith("update"), key
            # In 16 bits, rounding may move a token across the bound at which the loss clips it.
            allowed = 1e-4 * size if is_float32 else 0.05 * size + 0.02 * (values.ndim == 0)
            assert np.linalg.norm(actual[key] - values) <= allowed, key


@pytest.mark.parametrize(("ranks", "name"), RUNS)
def test_fewer_tokens_are_computed(outcomes, ranks, name):
    stock, packed = (tokens(outcomes, ranks, on, name)[:, -1].sum() for on in (False, True))
    passes = 2 if name in COUPLED else 1
    assert 0 < packed < 0.5 * passes * stock


def test_only_a_coupled_loss_takes_another_pass(outcomes):
    once = tokens(outcomes, 2, True, "token-mean")[:, -1].sum()
    twice = {name for name in CASES if tokens(outcomes, 2, True, name)[:, -1].sum() == 2 * once}
    assert twice == COUPLED - {"SFT with forced groups"}


def test_each_prompt_is_computed_once_and_the_ranks_are_balanced(outcomes):
    by_rank, on_one_rank = (tokens(outcomes, n, True, "FSDP2")[:, -1] for n in (2, 1))
    rollouts = verl_runs.all_rollouts()
    prompts = {tuple(each.prompt) for each in rollouts}
    needed = sum(map(len, prompts)) + sum(len(each.response) for each in rollouts)
    assert max(by_rank.sum(), on_one_rank.sum()) <= needed
    assert by_rank.max() < 1.1 * by_rank.min()


def test_a_sample_goes_only_to_the_rank_that_computes_it(observed):
    owned, received = np.array([own["traffic"] for own in observed]).T
    assert received.sum() == owned.sum()
    assert received.all()


def test_a_second_pass_has_the_dropout_of_the_first(observed):
    in_one_pass, in_two_passes = observed[0]["dropout"]
    assert np.linalg.norm(in_one_pass - in_two_passes) < 1e-4 * np.linalg.norm(in_one_pass)


def test_a_mini_batch_without_labels_changes_no_weight(observed):
    assert not observed[0]["without labels"].any()


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        ("strategy", "strategy=fsdp_turbo chooses FSDPTurboEngineWithLMHead"),
        ("ulysses", "ulysses_sequence_parallel_size is 2"),
        ("offload", "enable_activation_offload is on"),
        ("qat", "qat.mode is w4a4"),
        ("top k", "distillation_loss.loss_mode compares"),
        ("temperature", "each sample has a temperature"),
        ("images", "the samples have pixel_values, from data.image_key"),
        ("positions", "the position_ids of a sample"),
        ("prompts", "the loss function reads the model's outputs outside the responses"),
        ("weights", "the loss function reads the model's outputs outside the responses"),
        ("rope", "a sample of more than 32 tokens"),
        ("leak", "model.path names a model that fails its check: Qwen3ForCausalLM cannot be"),
    ],
)
def test_what_cannot_take_effect_is_an_error_on_all_ranks(observed, attempt, cause):
    for own in observed:
        error = own["refusals"][attempt]
        assert error.startswith(f"ValueError: lockstep.verl cannot be used, since {cause}")
        assert re.search("\nhint: .*remove lockstep.verl from VERL_USE_EXTERNAL_MODULES", error)


def test_another_series_of_verl_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.10.0")
    with pytest.raises(RuntimeError, match=r"verl 0\.10\.0 may not have the FSDP engine of 0\.9"):
        upstream.require_tested_release()


def test_ray_gets_the_plugin_beside_the_users_own_settings(monkeypatch):
    variable = "VERL_USE_EXTERNAL_MODULES"
    monkeypatch.setenv(variable, "first")
    monkeypatch.setattr(ray, "init", lambda runtime_env, **_: runtime_env)
    upstream.load_in_ray_workers("plugin")
    own = {"py_executable": "python", "env_vars": {"A": "1"}}
    expected = {"py_executable": "python", "env_vars": {"A": "1", variable: "first,plugin"}}
    assert ray.init(runtime_env=own) == expected
    assert ray.init(job_config=ray.job_config.JobConfig(runtime_env=own)) == expected

    def submit(modules):
        job = {"runtime_env": {"env_vars": {variable: modules}}}
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))
        return ray.init(runtime_env=own)

    assert submit("plugin") == own
    with pytest.raises(RuntimeError, match="missing from the runtime_env of the submitted Ray job"):
        submit("first")


def documented_command(module):
    """Return the variable's value and the overrides in the manual's command for a trainer."""
    blocks = read_blocks((ROOT / "docs/verl.md").read_text())
    (words,) = (b.text.replace("\\\n", "").split() for b in blocks if module in b.text)
    return words[0].removeprefix("VERL_USE_EXTERNAL_MODULES="), words[words.index(module) + 1 :]


def run_python(plugin, *arguments, **variables):
    variables["VERL_USE_EXTERNAL_MODULES"] = f"verl_on_cpu,{plugin}"
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


def run_sft_trainer(directory):
    """Run the manual's command for SFT, on conversations that have the same system prompt."""
    words = ["system", "user", "assistant", "end", *map(str, range(90))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "end"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="end", chat_template=template
    ).save_pretrained(directory / "qwen3")
    turns = [[("system", " ".join(words[4:])), ("user", n), ("assistant", n)] for n in words[4:12]]
    messages = [[{"role": role, "content": text} for role, text in each] for each in turns]
    pandas.DataFrame({"messages": messages}).to_parquet(directory / "train.parquet")

    plugin, overrides = documented_command("verl.trainer.sft_trainer")
    overrides += [f"data.train_files={directory}/train.parquet", f"model.path={directory}/qwen3"]
    overrides += ["data.train_batch_size=4", "data.num_workers=0", "trainer.total_epochs=1"]
    overrides += [f"trainer.default_local_dir={directory}/out", f"hydra.run.dir={directory}/hydra"]
    overrides += ["trainer.device=cpu"]
    launch = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    launch |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    return run_python(plugin, "-m", "verl.trainer.sft_trainer", *overrides, **launch)


def run_on_ray(directory):
    plugin, overrides = documented_command("verl.trainer.main_ppo")
    script = Path(__file__).with_name("verl_on_ray.py")
    return run_python(plugin, script, directory / "tied", json.dumps(overrides))


@pytest.fixture(scope="module")
def programs(directory):
    """Run the two whole programs side by side, since each spends most of its time on imports."""
    with ThreadPoolExecutor() as threads:
        return {run: threads.submit(run, directory) for run in (run_sft_trainer, run_on_ray)}


def test_the_variable_is_the_whole_change_for_the_sft_trainer(programs, directory):
    output = programs[run_sft_trainer].result()
    assert "lockstep: verl's engine for Qwen3ForCausalLM computes shared prefixes once" in output
    assert len(re.findall(r"train/loss:\d", output)) == 2
    assert list((directory / "out").glob("global_step_2/model_*.pt"))


def test_ray_workers_that_do_not_inherit_the_variable_load_the_plugin(programs):
    output = programs[run_on_ray].result()
    assert "engine of the worker: PackedEngine" in output
    assert "computed log-probabilities: True" in output
    assert "refused: Ray's workers may not load late_plugin" in output
