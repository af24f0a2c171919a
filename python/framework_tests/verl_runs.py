"""Runs verl's training workers on tiny models, with or without the plug-in.

A process that has imported the plug-in keeps it, and stock verl patches the classes of
transformers. So each of the two runs in processes of its own, which test_verl.py forks.
"""

import copy
import importlib
import random
from functools import cache, partial
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf

import verl_on_cpu  # noqa: F401

# isort: split
from tensordict import NonTensorData, NonTensorStack
from torch.distributed.fsdp import FullyShardedDataParallel, sharded_grad_scaler
from torch.distributed.tensor import DTensor
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils import tensordict_utils
from verl.utils.metric import reduce_metrics
from verl.workers.config import CriticConfig, QATEngineConfig
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import sft_loss, value_loss
from verl.workers.utils.padding import no_padding_2_padding

from forked import error_of, join_as_launched
from lockstep._model.check.conditions import is_checking
from lockstep._model.head import hooks as head_hooks
from verl_workers import (
    Rollout,
    actor_loss,
    make_worker,
    nested,
    nested_data,
    padded_data,
    with_options,
)

VOCABULARY, PROMPTS, ROLLOUTS = 96, 4, 4
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"initializer_range": 0.1}
BUDGET = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 300}
FIXED = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
LORA = {"lora_rank": 4}
SDPA = {"override_config": {"attn_implementation": "sdpa"}}


def save_models(directory):
    """Save each tiny model in a folder of its own."""
    hybrid = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    hybrid |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
    hybrid |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    hybrid["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    dynamic = {"max_position_embeddings": 32}
    dynamic["rope_parameters"] = {"rope_type": "dynamic", "factor": 2.0}
    for name, (kind, config) in {
        "qwen3": (hf.Qwen3ForCausalLM, hf.Qwen3Config(**SIZES)),
        "tied": (hf.LlamaForCausalLM, hf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
        "experts": (hf.Qwen3MoeForCausalLM, hf.Qwen3MoeConfig(**SIZES, **experts)),
        "dynamic": (hf.LlamaForCausalLM, hf.LlamaConfig(**SIZES, **dynamic)),
        "qwen3.5": (
            hf.Qwen3_5ForConditionalGeneration,
            hf.Qwen3_5Config(
                text_config=SIZES | hybrid, vision_config=tower | {"out_hidden_size": 32}
            ),
        ),
    }.items():
        torch.manual_seed(0)
        kind(config).save_pretrained(directory / name)


def all_rollouts():
    draw = random.Random(0)

    def tokens(fewest, most):
        return [draw.randrange(1, VOCABULARY) for _ in range(draw.randint(fewest, most))]

    prompts = [tokens(64, 100) for _ in range(PROMPTS)]
    return [Rollout(prompt, tokens(1, 14)) for prompt in prompts for _ in range(ROLLOUTS)]


def own_rollouts():
    """Return this rank's rollouts. As under verl's trainer, those of a prompt are on all ranks."""
    return all_rollouts()[dist.get_rank() :: dist.get_world_size()]


def rl_data(layout=nested_data):
    """Return rollouts whose responses have masked tokens. One response is masked entirely."""
    rollouts, generator = own_rollouts(), torch.Generator().manual_seed(dist.get_rank())

    def normal(mean=0.0, spread=1.0):
        return [mean + spread * torch.randn(len(r), generator=generator) for _, r in rollouts]

    masks = [(each > -1).long() * (row != 1) for row, each in enumerate(normal())]
    columns = {name: normal() for name in ("advantages", "values", "returns")}
    columns |= {name: normal(-4.7, 0.3) for name in ("old_log_probs", "ref_log_prob")}
    return with_options(layout(rollouts, response_mask=masks, **columns), temperature=0.7)


def sft_data(is_label=lambda row, index: index % 40 >= 30):
    """Return each turn of two conversations as a sample, which repeats the earlier turns."""
    conversations = torch.randint(VOCABULARY, (2, 160), generator=torch.Generator().manual_seed(0))
    rows = [each[:stop] for each in conversations for stop in (45, 80, 120, 160)]
    rows = list(enumerate(rows))[dist.get_rank() :: dist.get_world_size()]
    masks = [[int(is_label(row, index)) for index in range(len(ids))] for row, ids in rows]
    columns = {"input_ids": nested([ids for _, ids in rows]), "loss_mask": nested(masks)}
    columns["position_ids"] = nested([torch.arange(len(ids)) for _, ids in rows])
    return with_options(tensordict_utils.get_tensordict(columns), temperature=1.0)


class Trial:
    """One worker, and what it has returned.

    Attributes:
        results: Tensors by name, which must be the same with and without the plug-in.
        tokens: How many tokens the model has embedded in each call of the worker.
    """

    def __init__(self, path, **settings):
        self.worker, self.results, self.tokens = make_worker(path, **settings), {}, []
        self.worker.engine.module.get_input_embeddings().register_forward_pre_hook(self._count)

    def again(self, weights):
        """Start anew with the same worker, which saves loading and checking its model."""
        self.results, self.tokens, engine = {}, [], self.worker.engine
        engine.module.reshard()
        engine.module.load_state_dict(weights)
        engine._loss_is_coupled = False
        return self

    def _count(self, module, args):
        self.tokens[-1] += 0 if is_checking() else args[0].numel()

    def _note(self, **results):
        self.results |= {f"{name} of call {len(self.tokens)}": v for name, v in results.items()}

    def _note_metrics(self, output):
        metrics = tensordict_utils.get(output, "metrics")
        kept = {name: v for name, v in metrics.items() if not name.startswith(("perf/", "mfu"))}
        self._note(**{name: torch.tensor(v) for name, v in reduce_metrics(kept).items()})

    def _weights(self):
        module = self.worker.engine.module
        with FullyShardedDataParallel.summon_full_params(module, writeback=False):
            whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in module.parameters())
            return torch.cat([weight.detach().flatten() for weight in whole])

    def update(self, loss, data, mini_batches=1, **options):
        self.tokens.append(0)
        size, before = len(data) * dist.get_world_size() // mini_batches, self._weights()
        options = BUDGET | {"global_batch_size": size, "mini_batch_size": size} | options
        self.worker.set_loss_fn(loss)
        torch.manual_seed(0)
        self._note_metrics(self.worker.train_mini_batch(with_options(data, **options)))
        self._note(update=self._weights() - before)
        return self

    def infer(self, data, loss=None, **options):
        self.tokens.append(0)
        self.worker.set_loss_fn(loss)
        options = BUDGET | {"compute_loss": loss is not None} | options
        output = self.worker.infer_batch(with_options(data, **options))
        self._note_metrics(output)
        for name in () if loss else {*output.keys()} - {"metrics"}:
            if "responses" in data:
                self._note(**{name: no_padding_2_padding(output[name], data)})
            else:
                self._note(**{name: output[name].values()})
        return self


def rl_step(directory, name="qwen3", layout=nested_data, options=BUDGET, **settings):
    """Compute the old log-probabilities, update twice, and compute them again."""
    trial = Trial(directory / name, **settings) if settings else plain_trial(directory / name)
    data = rl_data(layout)
    loss = actor_loss(entropy_coeff=0.1, use_kl_loss=True, kl_loss_coef=0.1)
    trial.infer(data, calculate_entropy=True, **options)
    trial.update(loss, data, mini_batches=2, calculate_entropy=True, **options)
    if "lora_rank" in settings.get("model", {}):
        trial.infer(data, no_lora_adapter=True, **options)
    return trial.infer(data, **options)


@cache
def reusable_trial(path):
    trial = Trial(path)
    return trial, copy.deepcopy(trial.worker.engine.module.state_dict())


def plain_trial(path):
    return Trial.again(*reusable_trial(path))


def updates(directory, layout=nested_data, **settings):
    """Update twice, because the first update shows whether the loss is coupled."""
    trial, loss = plain_trial(directory / "qwen3"), actor_loss(**settings)
    return trial.update(loss, rl_data(layout)).update(loss, rl_data(layout))


def reference(directory, **settings):
    trial = Trial(directory / "qwen3", forward_only=True, **settings)
    return trial.infer(rl_data()).infer(rl_data(), calculate_sum_pi_squared=True)


def critic(directory, layout=nested_data, **settings):
    trial, data = Trial(directory / "qwen3", model_type="value_model", **settings), rl_data(layout)
    loss = partial(value_loss, config=CriticConfig(strategy="fsdp2", use_dynamic_bsz=True))
    return trial.infer(data).update(loss, data, mini_batches=2).infer(data)


def sft(directory, **labels):
    trial, data, loss = plain_trial(directory / "tied"), sft_data(**labels), partial(sft_loss, None)
    return trial.update(loss, data).infer(data, loss).infer(data)


def sft_updates(directory, **options):
    trial, loss = plain_trial(directory / "tied"), partial(sft_loss, None)
    return trial.update(loss, sft_data(), **options).update(loss, sft_data(), **options)


def in_float16(directory):
    scaler = partial(sharded_grad_scaler.ShardedGradScaler, "cpu", init_scale=256)
    with mock.patch.object(sharded_grad_scaler, "ShardedGradScaler", scaler):
        return rl_step(directory, strategy="fsdp", mixed_precision={"param_dtype": "fp16"})


def with_few_states(directory):
    """A batch could hold all of these rollouts, but for the limit on their hidden states."""
    prompt, trial = all_rollouts()[0].prompt[:64], Trial(directory / "qwen3")
    rollouts = [Rollout(prompt, [1 + row % 3]) for row in range(80 // dist.get_world_size())]
    data, widths = nested_data(rollouts, response_mask=[[1]] * len(rollouts)), []
    trial.worker.engine.module.model.register_forward_hook(
        lambda _, __, output: widths.append(0 if is_checking() else output[0].shape[1])
    )
    trial.infer(with_options(data, temperature=1.0), max_token_len_per_gpu=130)
    assert max(widths) <= 16 * 130
    return trial


def text_under_a_vision_model(directory):
    """verl gives such a model positions with four axes. Stock verl can only pad it on a CPU."""
    trial, data = Trial(directory / "qwen3.5", model=SDPA), rl_data()
    rows = [each.expand(4, -1) for each in data["position_ids"].unbind()]
    data["position_ids"] = tensordict_utils.nested_tensor_from_tensor_list(rows, ragged_idx=2)
    data["multi_modal_inputs"] = NonTensorStack(*[NonTensorData({})] * len(data))
    return trial.infer(data, use_remove_padding=False).update(
        actor_loss(), data, use_remove_padding=False
    )


POLICY_SETTINGS = {
    "dro": {"dro_beta": 0.1},
    "kl_cov": {"kl_cov_ratio": 0.2},
    "clip_cov": {"clip_cov_ratio": 0.2, "clip_cov_lb": 0.0},
    # This loss has an all-reduce of its own.
    "bypass_mode": {
        "rollout_correction": {
            "loss_type": "reinforce",
            "rollout_is": "token",
            "rollout_is_batch_normalize": True,
        }
    },
}
AGGREGATIONS = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean"]
NORM = "seq-mean-token-sum-norm"
BF16 = {"mixed_precision": None}
CASES = {
    "FSDP2": rl_step,
    "FSDP1": partial(rl_step, strategy="fsdp"),
    "FSDP2 with LoRA": partial(rl_step, model=LORA),
    "FSDP1 with LoRA": partial(rl_step, strategy="fsdp", model=LORA),
    "tied weights, FSDP1": partial(rl_step, name="tied", strategy="fsdp", forward_prefetch=True),
    "FSDP1, offloaded": partial(rl_step, strategy="fsdp", param_offload=True),
    "reducing each batch": partial(rl_step, use_no_sync_for_gradient_accumulation=False),
    "experts": partial(rl_step, name="experts"),
    "older trainer": partial(rl_step, layout=padded_data),
    "fixed micro-batches": partial(rl_step, options=FIXED),
    "padded, sdpa": partial(rl_step, model=SDPA | {"use_remove_padding": False}),
    "no checkpointing": partial(rl_step, model={"enable_gradient_checkpointing": False}),
    "many short responses": with_few_states,
    "reference, FSDP2": reference,
    "reference, FSDP1": partial(reference, strategy="fsdp"),
    "critic, FSDP2": critic,
    "critic, FSDP1, older trainer": partial(critic, layout=padded_data, strategy="fsdp"),
    "SFT": sft,
    "SFT with a label on the first token": partial(sft, is_label=lambda _, index: index % 40 < 9),
    "SFT with one labelled sample": partial(sft, is_label=lambda row, index: row == 3 < index),
    "SFT with forced groups": partial(sft_updates, force_group_size=2, max_token_len_per_gpu=400),
    **{mode: partial(updates, loss_agg_mode=mode) for mode in [*AGGREGATIONS, NORM]},
    f"{NORM}, with a factor": partial(updates, loss_agg_mode=NORM, loss_scale_factor=16),
    f"{NORM}, older trainer": partial(updates, loss_agg_mode=NORM, layout=padded_data),
    **{
        mode: partial(updates, policy_loss={"loss_mode": mode, **POLICY_SETTINGS.get(mode, {})})
        for mode in POLICY_LOSS_REGISTRY
        if mode != "vanilla"
    },
    "fp16": in_float16,
    "bf16, FSDP2": partial(rl_step, **BF16),
    "bf16, FSDP1 with LoRA": partial(rl_step, strategy="fsdp", model=LORA, **BF16),
    "bf16, critic": partial(critic, strategy="fsdp", **BF16),
    # Stock verl patches the classes of these two models for good, so no later case may use them.
    "Qwen3.5": text_under_a_vision_model,
    "fused kernels": partial(
        rl_step,
        name="tied",
        model={"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}},
    ),
}
COUPLED = {NORM, "geo_mean", "kl_cov", "clip_cov", "bypass_mode", "SFT with forced groups"}


def start(rank, with_plugin):
    join_as_launched(rank, dist.get_world_size())
    if with_plugin:
        importlib.import_module("lockstep.verl")
        head_hooks._FEWEST_ON_CPU = 0  # The head then runs in tiles, as that of a real model does.


def run_cases(rank, directory, with_plugin, names):
    """Return each case's results and tokens."""
    start(rank, with_plugin)
    trials = ((name, CASES[name](directory)) for name in names)
    return {
        name: ({key: v.double().numpy() for key, v in trial.results.items()}, trial.tokens)
        for name, trial in trials
    }


def refusals(rank, directory):
    """Return the error of each thing that the plug-in must refuse. Only rank 1 has bad data."""
    path, data = directory / "qwen3", rl_data()
    trial = Trial(path)

    def infer_with(**columns):
        changed = data.copy()
        changed.update(columns if rank == 1 else {})
        trial.infer(changed)

    def reads_prompts(model_output, data, dp_group):
        return model_output["log_probs"].values().sum(), {}

    def weighs_by_prompts(model_output, data, dp_group):
        weight = 1 + model_output["log_probs"].values()[0].detach()
        return no_padding_2_padding(model_output["log_probs"], data).sum() * weight, {}

    def with_leak():
        leaking = Trial(path)
        leaking.worker.engine.module.model.norm.register_forward_hook(lambda _, __, x: x + x.mean())
        leaking.infer(data)

    image = NonTensorData({"pixel_values": torch.ones(1, 3)})
    qat = QATEngineConfig(enable=True, mode="w4a4")
    attempts = {
        "strategy": lambda: EngineRegistry.get_engine_cls("language_model", "fsdp_turbo"),
        "ulysses": lambda: Trial(path, ulysses_sequence_parallel_size=2),
        "offload": lambda: Trial(path, model={"enable_activation_offload": True}),
        "qat": lambda: Trial(path, qat=qat),
        "top k": lambda: trial.update(actor_loss(), data, distillation_use_topk=True),
        "temperature": lambda: infer_with(temperature=torch.ones(len(data))),
        "images": lambda: infer_with(multi_modal_inputs=NonTensorStack(*[image] * len(data))),
        "positions": lambda: infer_with(position_ids=data["position_ids"] + 1),
        "prompts": lambda: trial.update(reads_prompts, data),
        "weights": lambda: trial.update(weighs_by_prompts, data),
        "rope": lambda: Trial(directory / "dynamic").infer(data),
        "leak": with_leak,
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


def traffic(directory):
    """Return the tokens of this rank's samples, and the tokens that arrive."""
    trial, data = Trial(directory / "qwen3"), rl_data()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        trial.infer(data)
    arrived = [call.args[0] for call in exchange.call_args_list]
    received = sum(len(each) for each in arrived if not each.is_floating_point())
    return len(data["input_ids"].values()), received


def with_dropout(directory):
    """Return the updates of a loss that is not coupled, by each of the two ways to compute it."""
    model = {"override_config": {"attention_dropout": 0.3}}
    trials = [Trial(directory / "qwen3", model=model) for _ in range(2)]
    trials[1].worker.engine._loss_is_coupled = True
    updates = (each.update(actor_loss(), rl_data()).results["update of call 1"] for each in trials)
    return [update.numpy() for update in updates]


def without_labels(directory):
    """Return the update of a mini-batch in which no rank has a label."""
    data = sft_data(is_label=lambda row, index: False)

    def loss(model_output, data, dp_group):
        return (model_output["log_probs"].values() * data["loss_mask"].values()).sum(), {}

    return Trial(directory / "qwen3").update(loss, data).results["update of call 1"].numpy()


def observe_plugin(rank, directory):
    """Return what the tests need to know of the plug-in alone."""
    start(rank, with_plugin=True)
    return {
        "traffic": traffic(directory),
        "dropout": with_dropout(directory),
        "without labels": without_labels(directory),
        "refusals": refusals(rank, directory),
    }
