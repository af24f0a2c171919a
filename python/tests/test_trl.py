"""The DPO and GRPO trainers with max_tokens: their own settings, references and refusals."""

import contextlib
from functools import partial

import pytest
import torch
import trl
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    AutoModelForSequenceClassification,
    Trainer,
    TrainerCallback,
)
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import dpo_trainer
from trl.trainer.utils import add_fused_lm_head

import lockstep
import recipes
from calls import counting, forked_rows, labelled, padded
from forked import fork, join_as_launched
from recipes import COMMON, assert_same, reward, texts, tokenizer
from support import VOCABULARY, gradients, make_model, weights

CUT = {"max_tokens": 24, "packing_kwargs": {"context_parallel": True}}


def with_a_budget(case):
    return case | {"ours": {"max_tokens": 48, **case.get("ours", {})}}


def train(method, packed, directory, **case):
    return recipes.train(method, packed, directory, **with_a_budget(case))


def both(method, **case):
    return recipes.both(method, **with_a_budget(case))


def with_sampling_masks(kind):
    """Add what vLLM reports with top-k sampling: the tokens that each one was chosen among."""

    class Masked(kind):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            tokens = batch["completion_ids"]
            others = (
                (tokens + 1) % VOCABULARY,
                torch.where(tokens % 2 == 0, -1, (tokens + 7) % VOCABULARY),
            )
            return batch | {"sampling_mask": torch.stack([tokens, *others], dim=-1)}

    return Masked


CASES = {
    "DPO": {},
    "DPO, mixed losses": {
        "loss_type": ["ipo", "sft", "apo_zero"],
        "ld_alpha": 0.5,
        "learning_rate": 1e-3,
    },
    "DPO, weighted and truncated": {"use_weighting": True, "max_length": 12, "learning_rate": 1e3},
    "DPO, LoRA": {"lora": True, "gradient_checkpointing": True},
    "DPO, offloaded": {"ours": {"ref_model": "offloaded"}},
    "DPO, padded": {"family": "bloom", "ours": {"max_tokens": 64}},
    "GRPO": {},
    "GRPO, by sequence": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "beta": 0.1,
    },
    "GRPO, reused": {"loss_type": "bnpo", "num_iterations": 2, "steps_per_generation": 3},
    "GRPO, LoRA": {
        "lora": True,
        "beta": 0.1,
        "loss_type": "dr_grpo",
        "gradient_checkpointing": True,
    },
    "GRPO, offloaded": {"beta": 0.1, "ours": {"ref_model": "offloaded"}},
    "GRPO, top-k": {"extend": with_sampling_masks},
    "GRPO, entropy": {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0},
    "GRPO, masked": {"mask_truncated_completions": True, "max_completion_length": 28},
}
ON_RANKS = {name: CASES[name] for name in CASES if name.endswith(("LoRA", "offloaded", "reused"))}
ON_RANKS |= {
    "DPO, cut": {"ours": CUT | {"ref_model": "offloaded"}},
    "GRPO, cut": {"ours": CUT | {"max_tokens": 12}, "beta": 0.1, "extend": with_sampling_masks},
}


@pytest.mark.parametrize("name", CASES)
def test_one_rank(name):
    assert_same(both(name.partition(",")[0], **CASES[name]))


class Steps(TrainerCallback):
    """Records, for each step, the calls of one of a trainer's models and the bytes it loads."""

    def __init__(self, attribute):
        self.attribute, self.calls, self.bytes_read = attribute, [], []

    def extend(self, kind):
        def make(**given):
            trainer = kind(**given, callbacks=[self])
            self.model = getattr(trainer, self.attribute)
            return trainer

        return make

    def on_step_begin(self, *_, **__):
        self.hooks = contextlib.ExitStack()
        self.tokens = self.hooks.enter_context(counting(self.model))
        self.read_before = self.read_so_far()

    def on_step_end(self, *_, **__):
        self.hooks.close()
        self.calls.append(len(self.tokens))
        self.bytes_read.append(self.read_so_far() - self.read_before)

    def read_so_far(self):
        return self.model.offload_stats.bytes_read if self.attribute == "ref_model" else 0


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_an_offloaded_reference_is_loaded_once_for_a_steps_batches(method, tmp_path):
    steps, case = Steps("ref_model"), CASES[f"{method}, offloaded"]
    ours = case["ours"] | {"packing_kwargs": {"check_isolation": False}}  # which calls it too
    train(method, True, str(tmp_path), extend=steps.extend, **case | {"ours": ours})
    assert 2 <= steps.calls[-1] <= 8
    assert 0 < steps.bytes_read[-1] < sum(weight.nbytes for weight in steps.model.parameters())


def every_case(rank, method):
    join_as_launched(rank, 2)
    return {name: both(method, **case) for name, case in ON_RANKS.items() if method in name}


@pytest.fixture(scope="module")
def on_two_ranks():
    return {method: fork(2, every_case, method) for method in ("DPO", "GRPO")}


@pytest.mark.parametrize("name", ON_RANKS)
def test_two_ranks(on_two_ranks, name):
    for results in on_two_ranks[name.partition(",")[0]]:
        assert_same(results[name])


def changing_the_loss(change):
    def extend(kind):
        class Changed(kind):
            def compute_loss(self, *args, **kwargs):
                return change(super().compute_loss(*args, **kwargs), self.model)

        return Changed

    return extend


SQUARED = changing_the_loss(lambda loss, _: loss**2)
DECAYING = changing_the_loss(lambda loss, model: loss + model.lm_head.weight.norm())


@pytest.mark.parametrize(
    ("method", "case", "message"),
    [
        ("DPO", {"loss_type": "aot"}, "cannot honour loss_type='aot'"),
        ("DPO", {"neftune_noise_alpha": 5.0}, "cannot honour neftune_noise_alpha"),
        ("DPO", {"extend": SQUARED}, "depends on the scores of other samples"),
        (
            "DPO",
            {"ours": {"max_tokens": 31}, "max_steps": 1, "per_device_train_batch_size": 1},
            "^a pair of .* exceeds the 31 that fit in max_tokens=31\nhint: .* max_length",
        ),
        ("GRPO", {"extend": DECAYING}, "trains weights in another way"),
        ("GRPO", {"top_entropy_quantile": 0.2}, "cannot honour top_entropy_quantile"),
        ("GRPO", {"ours": {"ref_model": "offloaded"}}, "only with a beta above 0"),
    ],
)
def test_refusals(tmp_path, method, case, message):
    with pytest.raises(ValueError, match=message):
        train(method, True, str(tmp_path), **case)


def test_a_packing_argument_that_does_not_apply_is_named(tmp_path):
    with pytest.raises(TypeError, match=r"cannot have 'too_long'.*\nhint: .* context_parallel"):
        train("DPO", True, str(tmp_path), ours={"packing_kwargs": {"too_long": "drop"}})


def test_a_rollout_over_the_budget_does_not_end_the_run():
    with pytest.warns(UserWarning, match="fit in max_tokens=8, so one batch exceeds"):
        assert_same(both("GRPO", ours={"max_tokens": 8}))


@pytest.mark.parametrize("check_isolation", [True, False])
def test_dpo_checks_its_layout_in_the_first_step_only(tmp_path, check_isolation):
    """Each step fits in one batch, so any further call of the model belongs to the check."""
    steps = Steps("model")
    ours = {"max_tokens": 4096, "packing_kwargs": {"check_isolation": check_isolation}}
    train("DPO", True, str(tmp_path), ours=ours, extend=steps.extend, max_steps=6)
    first, *others = steps.calls
    assert (first > 2) == check_isolation  # One call asks the head which scores it returns.
    assert others == [1] * 5


@pytest.mark.parametrize(
    ("owner", "name", "case"),
    [
        (trl.GRPOTrainer, "_get_per_token_logps_and_entropies", "GRPO"),
        (Trainer, "_prepare_inputs", "DPO"),
        (dpo_trainer, "prepare_fsdp", "DPO, offloaded"),
        (trl.trainer.utils, "use_adapter", "DPO, LoRA"),
        (trl.trainer.utils, "add_fused_lm_head", "GRPO, offloaded"),
    ],
)
def test_a_name_that_a_library_has_lost_is_an_error(tmp_path, monkeypatch, owner, name, case):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"has no {name}, which Lockstep depends on"):
        train(case.partition(",")[0], True, str(tmp_path), **CASES[case])


@pytest.fixture
def with_a_server(tmp_path, monkeypatch):
    """Return a function that makes a GRPO trainer whose vLLM client connects to nothing."""
    monkeypatch.setattr(VLLMClient, "__init__", lambda *_, **__: None)
    server = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": "http://vllm.invalid",
    }
    args = trl.GRPOConfig(tmp_path, vllm_importance_sampling_correction=False, **COMMON | server)
    given = {"train_dataset": texts("prompt"), "processing_class": tokenizer(), "max_tokens": 48}
    return lambda: lockstep.PackedGRPOTrainer(make_model(), reward, args, **given)


def test_grpo_sends_its_weights_to_a_server_through_one_weight_sync(with_a_server, monkeypatch):
    calls = []
    monkeypatch.setattr(lockstep.WeightSync, "__init__", lambda _, **given: calls.append(given))
    monkeypatch.setattr(lockstep.WeightSync, "run", lambda _: calls.append("run"))
    trainer = with_a_server()
    for _ in range(2):
        trainer.vllm_generation.sync_weights()
    assert calls == [{"send": trainer.model, "to": "http://vllm.invalid"}, "run", "run"]


@pytest.mark.parametrize("name", ["_init_vllm", "sync_weights"])
def test_a_method_that_trls_generation_has_lost_is_an_error(with_a_server, monkeypatch, name):
    monkeypatch.delattr(VLLMGeneration, name)
    with pytest.raises(RuntimeError, match=f"has no {name}, which Lockstep depends on"):
        with_a_server()


def test_metrics_that_trl_keeps_under_another_name_are_an_error(tmp_path):
    """Otherwise the passes that only find gradients would be logged too."""

    def without_metrics(kind):
        def make(**given):
            trainer = kind(**given)
            del trainer._metrics
            return trainer

        return make

    with pytest.raises(RuntimeError, match="has no _metrics"):
        train("DPO", True, str(tmp_path), extend=without_metrics)


def test_a_rollout_that_outgrows_long_rope_takes_trls_own_step(monkeypatch, caplog):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24}
    rope.update(short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    settings = {"original_max_position_embeddings": 24, "rope_parameters": rope}
    model = make_model("phi3", initializer_range=0.2, **settings)
    monkeypatch.setattr(recipes, "make_model", lambda *_, **__: model)

    def with_a_late_long_rollout(kind):
        def roll_out(prompts, trainer):
            late = trainer.state.global_step == 1
            completions = [
                [3 + n] * (30 if late and n == 0 else 3 + n % 4) for n in range(len(prompts))
            ]
            ids, scores = (
                trainer.processing_class(prompts).input_ids,
                [[0.0] * len(a) for a in completions],
            )
            return {"prompt_ids": ids, "completion_ids": completions, "logprobs": scores}

        return partial(kind, rollout_func=roll_out)

    assert_same(both("GRPO", extend=with_a_late_long_rollout, beta=0.1))
    assert "own batches run over pack_model, since the model chooses its rotary" in caplog.text


@pytest.mark.parametrize("method", ["KTO", "Reward"])
def test_packed_trainer_in_a_trainer_that_it_does_not_know(tmp_path, caplog, method):
    rows = texts("prompt", "chosen", "rejected")
    if method == "KTO":
        rows = rows.rename_column("chosen", "completion").remove_columns("rejected")
        rows = rows.add_column("label", [n % 2 == 0 for n in range(len(rows))])
    plain, found = getattr(trl, f"{method}Trainer"), []
    for kind in plain, partial(type("Packed", (lockstep.PackedTrainer, plain), {}), max_tokens=64):
        models = [make_model(initializer_range=0.2, num_labels=1) for _ in range(2)]
        if method == "Reward":
            models = [AutoModelForSequenceClassification.from_config(models[0].config)]
        args = getattr(trl, f"{method}Config")(tmp_path, **COMMON)
        trainer = kind(*models, args=args, train_dataset=rows, processing_class=tokenizer())
        before = weights(trainer.model)
        with counting(trainer.model) as tokens:
            trainer.train()
        found.append(((weights(trainer.model) - before).tolist(), trainer.state.log_history[:-1]))
        found.append(tokens[-1])
    assert_same(found[::2])
    assert found[3] < 0.8 * found[1]
    assert "Trainer's own micro-batches run over pack_model" in caplog.text


@pytest.mark.parametrize("rows", [forked_rows(), [forked_rows()[0]]])
def test_pack_model_has_the_fused_head_score_only_labels(rows):
    batch, found = labelled(padded(rows)), []
    batch["labels"][:, :6] = -100
    for pack in lockstep.pack_model, lambda model: model:
        model = pack(make_model("mixtral", vocab_size=150, output_router_logits=True))
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        model(**batch, fused_lm_head=True)  # which runs the check
        with FlopCounterMode(display=False) as counter:
            output = model(**batch, fused_lm_head=True)
        output.loss.backward()
        flops = counter.get_flop_counts()
        in_head = sum(flops["Global"].values()) - sum(flops["MixtralForCausalLM.model"].values())
        found.append((dict(output), gradients(model), in_head))
    torch.testing.assert_close(found[0][:2], found[1][:2])
    assert found[0][2] == 2 * 32 * 150 * (batch["labels"] != -100).sum() < found[1][2]
