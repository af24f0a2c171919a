"""The trainers without max_tokens, beside the libraries' own: the same weights, logs and state."""

import itertools
import re
from functools import partial

import peft
import pytest
import torch
import transformers
import trl

import lockstep
from calls import counting
from forked import fork, join_as_launched
from recipes import assert_same, both, logs_of, new_trainer, train
from support import make_model, weights

EVALUATED = {"eval_strategy": "steps", "eval_steps": 3, "system": 14}
ROUTER = {"family": "mixtral", "router_aux_loss_coef": 0.5, "system": 14}
SMALL = {"ours": {"max_tokens": 64}}
OWN_BATCHES = "the trainer's own batches run over pack_model"


def case_of(cases, name):
    return {"method": name.partition(",")[0].removeprefix("Trainer"), **cases[name]}


def squaring_its_scores(kind):
    class Squaring(kind):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, fused_lm_head=True).log_probs.square().mean() / 10

    return Squaring


def labelling_first_tokens(kind):
    """Make rows of several samples, each of which predicts the next one's first token."""

    def collate(rows):
        samples = [torch.tensor(row["input_ids"]) for row in rows]
        samples.insert(1, samples[0][:1])
        tokens, positions = torch.cat(samples), torch.cat([torch.arange(len(s)) for s in samples])
        tokens = torch.stack([tokens, tokens.flip(0)])
        return {"input_ids": tokens, "labels": tokens, "position_ids": positions.expand(2, -1)}

    return lambda **given: kind(**given | {"data_collator": collate})


PACKED = {
    "Trainer": EVALUATED | {"gradient_checkpointing": True},
    "Trainer, labels across samples": {"extend": labelling_first_tokens, "system": 14},
    "Trainer, recurrent": {"family": "lfm2", "model": {"layer_types": ["conv", "full_attention"]}},
    "SFT": EVALUATED | {"max_steps": 4, "max_length": 24},  # The third step ends an epoch.
    "SFT, LoRA": {"lora": True, "gradient_checkpointing": True, "system": 14, "bf16": False},
    "SFT, DFT": {"loss_type": "dft", "learning_rate": 1.0} | SMALL,
    "SFT, a loss of your own": {"extend": squaring_its_scores} | SMALL,
    "SFT, TRL's packing": {"packing": True, "max_length": 32, "per_device_train_batch_size": 2},
    "SFT, capped logits": {"family": "gemma2", "model": {"final_logit_softcapping": 1.5}},
    "SFT, router": ROUTER | EVALUATED,
    "SFT, divided router loss": ROUTER | SMALL,
    "DPO": EVALUATED | {"lora": True},
    "KTO": EVALUATED | SMALL | {"learning_rate": 0.5},
    "Reward": EVALUATED | SMALL | {"center_rewards_coefficient": 0.1},
    "Reward, LoRA": {"lora": True},
    "GRPO": EVALUATED,
    "RLOO": {"system": 14, "beta": 0.1},
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_steps(caplog, name):
    assert_same(both(**case_of(PACKED, name)))
    assert OWN_BATCHES not in caplog.text


@pytest.mark.parametrize("case", [{"precompute_ref_log_probs": True}, ROUTER | SMALL])
def test_dpo_whose_reference_is_computed_on_other_batches(case):
    results = both("DPO", **case)
    for _, logs in results:  # All margins of the first step are zero, but for rounding.
        del logs[0]["rewards/accuracies"]
    assert_same(results)


@pytest.mark.parametrize("name", ["SFT, router", "DPO", "KTO"])
def test_with_trls_own_head_as_on_a_gpu(monkeypatch, name):
    monkeypatch.setattr("lockstep._upstream.trl.losses.has_fused_kernel", lambda _: True)
    monkeypatch.setattr("lockstep._integrations.steps.heads.score_targets", None)
    assert_same(both(**case_of(PACKED, name)))


def evaluating_first(kind):
    def make(**given):
        trainer = kind(**given)
        trainer.evaluate()
        return trainer

    return make


ON_RANKS = {name: PACKED[name] for name in ("SFT", "SFT, divided router loss", "KTO", "Reward")}
ON_RANKS |= {
    "Trainer": {"average_tokens_across_devices": False},
    "SFT, evaluated first": EVALUATED | {"extend": evaluating_first},
    "SFT, spread": ROUTER | {"ours": {"max_tokens": 24}},
    "SFT, one sample a rank": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1},
}


def every_case(rank):
    join_as_launched(rank, 2)
    return {name: both(**case_of(ON_RANKS, name)) for name in ON_RANKS}


@pytest.fixture(scope="module")
def on_two_ranks():
    return fork(2, every_case)


@pytest.mark.parametrize("name", ON_RANKS)
def test_two_ranks(on_two_ranks, name):
    for results in on_two_ranks:
        assert_same(results[name])


def logging_its_calls(kind):
    """Return a trainer whose loss reads the logits, and logs something in each call."""

    class Mine(kind):
        def compute_loss(self, model, inputs, **options):
            self.log({"rows": len(inputs["input_ids"])})
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
            by_sample = (logits.logsumexp(-1) * inputs["attention_mask"]).mean(1)
            return super().compute_loss(model, inputs, **options) + by_sample.square().mean() / 50

    return Mine


def padding_on_the_left(kind):
    def make(**given):
        given["data_collator"].tokenizer.padding_side = "left"
        return kind(**given)

    return make


def with_a_learned_prompt(kind):
    torch.manual_seed(0)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return partial(kind, peft_config=prompt)


def with_a_warm_up_by_calls(kind):
    """Return a trainer that overrides the private method in which TRL has most of its losses."""

    class WarmingUp(kind):
        calls = 0

        def _compute_loss(self, *args):
            self.calls += 1
            return super()._compute_loss(*args) * self.calls / 6

    return WarmingUp


class NeedsItsMask(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids, attention_mask, labels=labels)


def with_a_model_that_needs_its_mask(kind):
    def make(model, **given):
        model.__class__ = NeedsItsMask
        return kind(model, **given)

    return make


NOT_PACKED = {
    "left padding changes the positions that": {
        "method": "GRPO",
        "family": "gpt2",
        "num_iterations": 2,
        "steps_per_generation": 1,
        "per_device_train_batch_size": 8,
        "entropy_coef": 0.1,
        "use_adaptive_entropy": True,
        "entropy_target": 9.0,
    },
    "the model fails on tokens and labels alone": {
        "method": "",
        "extend": with_a_model_that_needs_its_mask,
    },
    "WarmingUp._compute_loss is a loss": {"method": "DPO", "extend": with_a_warm_up_by_calls},
    "the run uses prompt learning": {
        "method": "SFT",
        "loss_type": "dft",
        "completion_only_loss": False,
        "learning_rate": 50.0,
        "extend": with_a_learned_prompt,
    },
    "Mine.compute_loss is a loss of your own": {"method": "SFT", "extend": logging_its_calls},
    "the run uses label_smoothing_factor": {"method": "", "label_smoothing_factor": 0.1},
    "the run uses neftune_noise_alpha": {"method": "SFT", "neftune_noise_alpha": 5.0},
    "the run uses loss_type='aot'": {"method": "DPO", "loss_type": "aot"},
    "the model adds an auxiliary loss": {
        "method": "",
        "family": "mixtral",
        "model": {"output_router_logits": True},
    },
    "left padding changes the positions": {
        "method": "",
        "family": "gpt2",
        "extend": padding_on_the_left,
    },
}


@pytest.mark.parametrize("reason", NOT_PACKED)
def test_what_cannot_be_packed_takes_the_trainers_own_batches(caplog, reason):
    assert_same(both(**NOT_PACKED[reason]))
    assert caplog.text.count(f"{OWN_BATCHES}, since {reason}") == 1


def weighted_loss(weights_of):
    """Return a compute_loss_func that weighs each label by a function of the detached logits."""
    calls = itertools.count()

    def loss(output, labels, num_items_in_batch):
        logits, labels = output.logits[:, :-1], labels[:, 1:]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        confidence = logits.detach().softmax(-1).amax(-1)
        weights = weights_of(confidence, labels != -100, logits, next(calls))
        return (losses * weights).sum() / num_items_in_batch

    return loss


def masked_in_place(confidence, is_label, *_):
    weights = torch.zeros(confidence.shape)
    weights[:, 1:] += confidence[:, 1:]
    return weights.mul_(is_label) / weights.sum() * is_label.sum()


WEIGHTS = {
    "masked": (lambda sure, is_label, *_: sure / sure[is_label].mean(), False),
    "masked in place": (masked_in_place, False),
    "unmasked mean": (lambda sure, *_: sure / sure.mean(), True),
    "unmasked median": (lambda sure, *_: sure >= sure.quantile(0.5), True),
    "warms up": (lambda _, __, logits, call: 1 + call // 2 * logits.square().mean() / 9, True),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_loss_that_reads_padding_in_any_way_gets_the_real_outputs(caplog, name):
    def extend(kind):
        def make(train_dataset, **given):
            rows = [train_dataset[0]] * 8 + train_dataset  # The first step has no padding.
            return kind(train_dataset=rows, compute_loss_func=weighted_loss(weights_of), **given)

        return make

    weights_of, reads_padding = WEIGHTS[name]
    assert_same(both("", extend=extend, train_sampling_strategy="sequential"))
    assert ("since the loss reads its padding" in caplog.text) == reads_padding


def test_a_model_whose_loss_has_a_further_term_keeps_it(caplog):
    def with_a_penalty(kind):
        def make(model, **given):
            usual = model.loss_function
            model.loss_function = lambda *args, **named: usual(*args, **named) * 1.001
            return kind(model, **given)

        return make

    assert_same(both("", extend=with_a_penalty))
    assert "loss is not the mean cross-entropy" in caplog.text


def test_the_model_is_left_without_pack_models_hooks(tmp_path):
    trainer = new_trainer("SFT", True, str(tmp_path), extend=logging_its_calls)
    with counting(trainer.model) as tokens:
        trainer.train()
        trainer.model(torch.ones(2, 50).long(), (torch.arange(100) < 55).view(2, 50))
    assert tokens[-1] == 100
    assert tokens[-2] < 4 * 24


def test_metrics_get_the_logits_of_the_plain_model(tmp_path):
    found = []
    for packed in False, True:
        trainer = new_trainer("", packed, str(tmp_path), **EVALUATED)
        trainer.compute_metrics = lambda results: {"mean": results.predictions.mean()}
        found.append(trainer.evaluate()["eval_mean"])
    assert found[0] == found[1]


def test_a_checkpoint_of_plain_trl_is_resumed(tmp_path):
    case = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 1e-2, "max_steps": 5}
    case |= {"save_strategy": "steps", "save_steps": 2}
    plain, ours = (new_trainer("SFT", p, str(tmp_path / str(p)), **case) for p in (False, True))
    before = weights(plain.model)
    plain.train()
    ours.train(str(tmp_path / "False/checkpoint-2"))
    changes = [(weights(trainer.model) - before).tolist() for trainer in (plain, ours)]
    theirs, our_logs = logs_of(plain)[:-1], logs_of(ours)[:-1]
    for log in *theirs, *our_logs:
        del log["num_tokens"]  # TRL itself counts these from zero after resuming.
    assert_same(zip(changes, (theirs, our_logs), strict=True))
    files = [
        {p.name for p in tmp_path.glob(f"{packed}/checkpoint-4/*")} for packed in (False, True)
    ]
    assert files[0] == files[1]


def test_the_log_says_what_was_chosen_and_saved(tmp_path, caplog):
    trainer = new_trainer("SFT", True, str(tmp_path), system=60, max_steps=1)
    trainer.train()
    assert "lockstep: batches of up to" in caplog.text
    line = re.search(r"the run had (\d+) padded tokens, (\d+) real and (\d+) computed", caplog.text)
    padded, real, computed = map(int, line.groups())
    assert real == trainer.state.log_history[0]["num_tokens"]
    assert computed < real / 2 < padded / 2


@pytest.mark.parametrize("method", ["SFT", "KTO"])
def test_the_longest_row_is_refused_in_the_first_step(tmp_path, method):
    case = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    with pytest.raises(
        ValueError, match=r"^a sample of \d+ tokens exceeds .*=20\nhint: raise max_t"
    ):
        train(method, True, str(tmp_path), ours={"max_tokens": 20}, **case)


def test_packed_trainer_takes_the_steps_of_an_sft_trainer_that_it_is_combined_with(caplog):
    def combined(kind):
        bases = lockstep.PackedTrainer, trl.SFTTrainer
        return kind if kind is trl.SFTTrainer else type("Mine", bases, {})

    assert_same(both("SFT", extend=combined))
    assert "the run had" in caplog.text


def test_max_tokens_says_how_its_steps_differ_from_the_recipes(tmp_path, caplog):
    train("", True, str(tmp_path), ours={"max_tokens": 300})
    assert "21 samples where Trainer's has 8, so an epoch has 1 in place of 3 steps" in caplog.text


def test_a_subclass_that_is_listed_as_keeping_the_loss_gets_packed_steps(caplog):
    class Counting(transformers.Trainer):
        rows = 0

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.rows += len(inputs["input_ids"]) * model.training
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Logging(Counting):
        def log(self, logs, *args):
            super().log(logs | {"rows": self.rows}, *args)

    class Packed(lockstep.PackedTrainer, Logging):
        plain_loss_classes = (Logging,)

    classes = {transformers.Trainer: Logging, lockstep.PackedTrainer: Packed}
    assert_same(both("", extend=classes.get, **EVALUATED))
    assert "the run had" in caplog.text
    assert OWN_BATCHES not in caplog.text


def test_a_prediction_step_of_your_own_gets_the_logits(tmp_path):
    def scoring_its_logits(kind):
        class Scoring(kind):
            def prediction_step(self, model, inputs, *_, **__):
                _, output = self.compute_loss(model, inputs, return_outputs=True)
                return output.logits.detach().mean(), None, None

        return Scoring

    case = EVALUATED | {"extend": scoring_its_logits}
    plain, ours = (new_trainer("", packed, str(tmp_path), **case) for packed in (False, True))
    assert ours.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"]


def test_a_reference_that_a_callback_replaces_is_the_one_used():
    def with_a_new_reference(kind):
        class Replacing(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                self.trainer.ref_model = self.references.pop()

        def make(**given):
            callback = Replacing()
            callback.references = [make_model(initializer_range=0.1 * n) for n in (1, 2, 3)]
            for reference in callback.references:
                trl.trainer.utils.add_fused_lm_head(reference)
            callback.trainer = kind(**given, callbacks=[callback])
            return callback.trainer

        return make

    assert_same(both("DPO", extend=with_a_new_reference))


def test_offloading_sees_one_backward_pass_each_time_that_it_is_entered(tmp_path):
    """Otherwise TRL keeps the activations that it has fetched on the GPU."""
    passes = []

    class Offloading(torch.autograd.graph.saved_tensors_hooks):
        def __enter__(self):
            passes.append(set())
            super().__enter__()

    def fetch(tensor):
        passes[-1].add(torch._C._current_graph_task_id())
        return tensor

    trainer = new_trainer("DPO", True, str(tmp_path), max_steps=1, **SMALL)
    trainer.maybe_activation_offload_context = Offloading(torch.Tensor.detach, fetch)
    trainer.train()
    assert {len(each) for each in passes} == {0, 1}
