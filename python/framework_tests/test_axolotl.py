"""The plug-in beside the real axolotl without it: the same update and logs, from fewer tokens."""

import re
from collections import Counter

import pytest
import torch
import yaml

from axolotl_runs import COMMON, PLUGIN, both, on_a_rank, train, with_plugin, write_project
from forked import fork
from manual import ROOT, read_blocks

OWN_BATCHES = "lockstep: the trainer's own batches run over pack_model"
EVALUATED = {"val_set_size": 0.25, "eval_steps": 3}
PACKING = {"sample_packing": True, "micro_batch_size": 1}
CHECKPOINTED = {"gradient_checkpointing": True}
# axolotl turns its fused kernels for LoRA on by itself.
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 32, "lora_target_linear": True}
UNFUSED = {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
FSDP2 = {"fsdp_version": 2, "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}}
FSDP2["fsdp_config"] |= {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
FSDP2["fsdp_config"] |= {"reshard_after_forward": True}


def data(name, kind, **more):
    return {"datasets": [{"path": f"{name}.jsonl", "split": "train", "type": kind}], **more}


DPO = data("texts", {"field_prompt": "prompt"}, rl="dpo")
KTO = data("texts", {"field_completion": "chosen"}, rl="kto", remove_unused_columns=False)
TEMPLATED = {"chat_template": "tokenizer_default", "remove_unused_columns": False}
ORPO = data("pairs", "chat_template.argilla", rl="orpo", orpo_alpha=0.1, **TEMPLATED)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    write_project(directory := tmp_path_factory.mktemp("project"))
    return directory


def comparable(logs):
    """Leave out the speeds and the memory, which are meant to differ."""
    return [{k: v for k, v in log.items() if not re.search("per_sec|^memory/", k)} for log in logs]


def assert_same_from_fewer_tokens(theirs, ours, missing_metrics=()):
    for their_rank, our_rank in zip(theirs, ours, strict=True):
        want, got = torch.tensor(their_rank.update), torch.tensor(our_rank.update)
        assert (got - want).norm() < 1e-4 * want.norm()
        assert len(our_rank.logs) >= 3
        for want, got in zip(comparable(their_rank.logs), comparable(our_rank.logs), strict=True):
            want = {name: want[name] for name in want if not name.endswith(missing_metrics)}
            assert got == pytest.approx(want, rel=1e-4, abs=1e-5)
    before, after = (sum((Counter(r.tokens) for r in run), Counter()) for run in (theirs, ours))
    assert "model" in before
    assert all(0 < after[name] < 0.85 * before[name] for name in before), (before, after)


def has_only_packed_steps(run):
    said = "\n".join(run[0].lines)
    return "the run had" in said and OWN_BATCHES not in said and "unpacked" not in said


SUPERVISED = {
    "padded": EVALUATED,
    "sample_packing": EVALUATED | PACKING,
    "documents, which predict each other's first token": data("documents", "completion") | PACKING,
    "two epochs, whose last steps are short": CHECKPOINTED
    | {"max_steps": None, "num_epochs": 2, "gradient_accumulation_steps": 5},
    "LoRA with fused kernels": LORA | PACKING | CHECKPOINTED,
    "QLoRA": LORA | UNFUSED | {"adapter": "qlora", "load_in_4bit": True},
    "offloaded activations": CHECKPOINTED | {"activation_offloading": "hidden_states"},
    "a stream": {"streaming": True},
    "a mixture of experts": {"base_model": "experts"},
    "Liger's fused loss": {
        "plugins": ["axolotl.integrations.liger.LigerPlugin"],
        "liger_fused_linear_cross_entropy": True,
        **dict.fromkeys(["liger_rope", "liger_rms_norm", "liger_glu_activation"], False),
    },
}


@pytest.mark.parametrize("name", SUPERVISED)
def test_supervised_training_takes_packed_steps(project, name):
    theirs, ours = both(project, SUPERVISED[name])
    assert_same_from_fewer_tokens(theirs, ours)
    assert has_only_packed_steps(ours)
    assert any(log.get("tokens/trainable") for log in ours[0].logs)  # The counts were compared.


WRAPPERS = {"DistributedDataParallel": {}, "FSDP": FSDP2}
ON_RANKS = {"padded": EVALUATED, "sample_packing": EVALUATED | PACKING}
ON_RANKS |= {"LoRA": LORA | UNFUSED | CHECKPOINTED}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ON_RANKS)
def test_supervised_training_on_two_ranks(project, name, wrapper):
    theirs, ours = both(project, ON_RANKS[name] | WRAPPERS[wrapper], ranks=2)
    assert_same_from_fewer_tokens(theirs, ours)
    assert has_only_packed_steps(ours)
    assert ours[0].wrapper.startswith(wrapper)


OTHER_LOSSES = {
    "compute_loss_func": {"use_dft": True},
    "compute_loss_func is a loss": {"use_eaft": True},
    "WithAFurtherTerm.compute_loss": {"trainer_cls": "axolotl_rank.WithAFurtherTerm"},
    "the model adds an auxiliary loss": {
        "base_model": "experts",
        "overrides_of_model_config": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    },
}


@pytest.mark.parametrize("reason", OTHER_LOSSES)
def test_another_supervised_loss_runs_over_pack_model(project, reason):
    theirs, ours = both(project, OTHER_LOSSES[reason])
    assert_same_from_fewer_tokens(theirs, ours)
    assert f"{OWN_BATCHES}, since {reason}" in "\n".join(ours[0].lines)


GRPO = {"beta": 0.1, "num_generations": 4, "max_completion_length": 8}
OTHER_TRAINERS = {
    "DPO": (DPO | EVALUATED, 1),
    "DPO with LoRA": (DPO | LORA | UNFUSED, 1),
    "DPO under DDP": (DPO, 2),
    "DPO under FSDP2": (DPO | FSDP2, 2),
    "KTO": (KTO, 1),
    "KTO under FSDP2": (KTO | FSDP2, 2),
    "GRPO": (
        data("prompts", None, rl="grpo", micro_batch_size=4)
        | {"trl": GRPO | {"reward_funcs": ["recipes.reward"]}},
        1,
    ),
    "a reward model": (
        data("texts", "bradley_terry.chat_template", reward_model=True, num_labels=1, **TEMPLATED)
        | {"model_type": "AutoModelForSequenceClassification"},
        1,
    ),
}


@pytest.mark.parametrize("name", OTHER_TRAINERS)
def test_the_other_trainers_run_over_pack_model(project, name):
    theirs, ours = both(project, *OTHER_TRAINERS[name])
    assert_same_from_fewer_tokens(theirs, ours)
    (line,) = ours[0].lines  # A call that ran unpacked would add a line.
    assert "each call of the model skips padding" in line


@pytest.mark.parametrize(
    ("config", "ranks"),
    [(ORPO | EVALUATED, 1), (ORPO, 2), (DPO | {"rl": "simpo", "simpo_gamma": 0.5}, 1)],
    ids=["ORPO", "ORPO under DDP", "SimPO"],
)
def test_means_that_include_the_padding_are_not_logged(project, config, ranks):
    theirs, ours = both(project, config, ranks)
    assert_same_from_fewer_tokens(theirs, ours, ("logits/chosen", "logits/rejected"))
    assert "are not logged" in ours[0].lines[-1]


@pytest.mark.parametrize(("config", "ranks"), [(PACKING, 1), (LORA | UNFUSED, 2)])
def test_a_checkpoint_is_resumed_with_or_without_the_plug_in(project, config, ranks):
    config = config | {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    theirs, ours = both(project, config, ranks)

    def resume(run, config):
        checkpoint = {"resume_from_checkpoint": str(run[0].directory / "checkpoint-2")}
        return train(project, config | checkpoint, ranks)

    resumed = resume(theirs, with_plugin(COMMON | config))
    assert_same_from_fewer_tokens(resume(ours, COMMON | config), resumed)
    assert has_only_packed_steps(resumed)
    assert 0 < torch.tensor(resumed[0].update).norm() < torch.tensor(ours[0].update).norm()


def test_samples_that_axolotl_would_let_see_each_other_are_kept_apart(project):
    config = COMMON | PACKING
    ours = train(project, with_plugin(config | {"attn_implementation": None}))
    assert_same_from_fewer_tokens(train(project, config), ours)
    assert "kept apart" in ours[0].lines[0]


def test_the_config_in_the_manual(project):
    blocks = read_blocks((ROOT / "docs/axolotl.md").read_text())
    config = yaml.safe_load(next(block.text for block in blocks if "base_model" in block.text))
    assert config["plugins"] == [PLUGIN]
    # Adam would turn the rounding errors of a gradient near zero into whole steps.
    config |= {"base_model": "model", "sequence_len": 64, "optimizer": "sgd", "learning_rate": 0.1}
    ours = train(project, config)
    assert_same_from_fewer_tokens(train(project, config | {"plugins": []}), ours)
    assert has_only_packed_steps(ours)
    assert (ours[0].directory / "model.safetensors").is_file()


def test_lockstep_memory_limits_the_batches(project):
    (run,) = train(project, with_plugin(COMMON | {"lockstep_memory": "2MiB"}))
    assert re.search(r"batches of up to [\d,]+ tokens in 2(\.0)? MiB", "\n".join(run.lines))


def test_cut_cross_entropy_is_replaced_although_its_plug_in_turns_it_on(project):
    """Its plug-in would otherwise ask for half precision, and for a package that is missing."""
    plugins = ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin", PLUGIN]
    assert has_only_packed_steps(train(project, COMMON | {"plugins": plugins}))


REFUSED = {
    "tiled_mlp": {"tiled_mlp": True, "tiled_mlp_use_original_mlp": True},
    "layer_offloading and full_determinism": {"layer_offloading": True, "full_determinism": True},
    "tensor_parallel_size": {"tensor_parallel_size": 2},
    "lockstep_memory": DPO | {"lockstep_memory": "1GiB"},
    "axolotl_rank.WithATrainer": {"plugins": ["axolotl_rank.WithATrainer", PLUGIN]},
    "axolotl.integrations.mixlora.MixLoraPlugin": LORA
    | {"adapter": "mixlora", "plugins": [PLUGIN, "axolotl.integrations.mixlora.MixLoraPlugin"]},
}


@pytest.mark.parametrize("names", REFUSED)
def test_a_conflict_is_refused_by_name(project, names):
    with pytest.raises(AssertionError) as failure:
        train(project, COMMON | {"plugins": [PLUGIN]} | REFUSED[names])
    assert f"ValueError: Lockstep cannot work with {names.split()[0]}: " in str(failure.value)
    assert f"hint: remove either {names} or {PLUGIN} from the config" in str(failure.value)


def test_a_script_that_loads_its_own_datasets_is_refused_too():
    """axolotl accepts most of these settings only on a machine with several GPUs."""
    config = {"fp8": True, "diffusion_lm": {"from_causal_lm": True}, "rl": "ebft"}
    config |= {"context_parallel_size": 2, "expert_parallel_size": 2, "tensor_parallel_size": 1}
    names = "fp8 and diffusion_lm and context_parallel_size and expert_parallel_size and rl: ebft"
    with pytest.raises(AssertionError, match=f"hint: remove either {names} or {PLUGIN}"):
        fork(1, on_a_rank, "announce_a_trainer", config)


def test_a_trainer_cls_that_is_packed_already_is_kept(project):
    config = COMMON | {"trainer_cls": "axolotl_rank.PackedAlready"}
    (run,) = train(project, with_plugin(config))
    assert f"{OWN_BATCHES}, since AxolotlTrainer.compute_loss is" in run.lines[0]


def test_neither_trainer_hides_an_attribute_of_the_other():
    assert fork(1, on_a_rank, "names_in_both_trainers") == [set()]
