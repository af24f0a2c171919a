"""The recipes with a model that is trained offloaded, beside the libraries' trainers in memory."""

import tempfile
from functools import partial

import transformers
import trl

import lockstep
from offloaded_training import offloaded, weights
from recipes import logs_of, new_trainer

# TrainingArguments' own optimizer and clipping. The large epsilon keeps Adam from turning the
# rounding error of a tiny gradient into a whole step.
DEFAULTS = {"optim": transformers.TrainingArguments.optim, "max_grad_norm": 1.0}
DEFAULTS |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 3, "system": 14}
SMALL = {"ours": {"max_tokens": 64}}
# The loader's steps are not Trainer's, so they are compared with the same steps in memory.
LOADER = SMALL | {"packed": True, "gradient_checkpointing": True}


def trainer_for(method, directory, is_offloaded=True, packed=None, **case):
    case = DEFAULTS | ({"load": offloaded} if is_offloaded else {}) | case
    return new_trainer(method, is_offloaded if packed is None else packed, directory, **case)


def both(method, **case):
    """Return the change in the weights and the logs, in memory and offloaded."""
    results = []
    for is_offloaded in False, True:
        with tempfile.TemporaryDirectory() as directory:
            trainer = trainer_for(method, directory, is_offloaded, **case)
            before = weights(trainer.model)
            trainer.train()
            logs = logs_of(trainer)[:-1]
            logs[0].pop(
                "rewards/accuracies", None
            )  # Rounding decides the ties of DPO's first step.
            results.append(((weights(trainer.model) - before).tolist(), logs))
    return results


def with_arguments(**arguments):
    return lambda kind: partial(kind, **arguments)


def squared_logits(outputs, labels, num_items_in_batch):
    return outputs.logits[labels >= 0].square().sum() / num_items_in_batch / 100


def keeping_state(kind):
    class KeepingState(kind):
        def compute_loss(self, model, inputs, **options):
            self.weight = inputs["input_ids"].float().mean() / 30
            loss = super().compute_loss(model, inputs, **options)
            return loss * self.weight

    return KeepingState


def on_the_loaders_batches(kind):
    """Combine PackedTrainer with TRL's trainer, whose loss gathers metrics from all ranks."""
    return type("Combined", (lockstep.PackedTrainer, trl.SFTTrainer), {})


CASES = {
    "Trainer": EVALUATED,
    "Trainer, the loader's steps": LOADER,
    "Trainer, smoothed labels": {"label_smoothing_factor": 0.1},
    "Trainer, a loss function": {"extend": with_arguments(compute_loss_func=squared_logits)},
    "Trainer, a loss with state": {"extend": keeping_state},
    "SFT": EVALUATED | SMALL | {"gradient_checkpointing": True},
    "SFT, router": SMALL | {"family": "mixtral", "router_aux_loss_coef": 0.5},
    "SFT, the loader's steps": LOADER | {"extend": on_the_loaders_batches},
    "SFT, spread": {"ours": {"max_tokens": 24}, "system": 14},
    "DPO": EVALUATED | SMALL,
    "DPO, precomputed": {"precompute_ref_log_probs": True},
    "KTO": SMALL,
    "Reward": SMALL,
    "GRPO": {"beta": 0.1, "system": 14},
    "RLOO": {"beta": 0.1},
}


def case_of(name):
    return {"method": name.partition(",")[0].removeprefix("Trainer"), **CASES[name]}
