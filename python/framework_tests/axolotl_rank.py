"""One rank of ``axolotl train`` on a CPU, and a plug-in that records what the rank does."""

import inspect
import logging
import os
import re
from functools import partialmethod
from types import SimpleNamespace

# The command imports some of these only when it needs them, which would be in every run.
import axolotl.common.datasets
import axolotl.core.builders
import axolotl.kernels.swiglu
import axolotl.train
import datasets
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from accelerate.state import DistributedType, PartialState
from axolotl.cli.args import TrainerCliArgs
from axolotl.cli.config import load_cfg
from axolotl.cli.train import do_train
from axolotl.core.trainers import AxolotlTrainer
from axolotl.integrations.base import BasePlugin, load_plugin
from axolotl.utils.dict import DictDefault
from transformers import Trainer, TrainerCallback

import lockstep
from forked import join_as_launched
from recipes import logs_of


class Observer(BasePlugin, TrainerCallback):
    """Fills in ``run``, because axolotl's command returns nothing.

    Attributes of ``run``:
        update: The change in the weights.
        logs: The trainer's logs.
        tokens: The tokens that the first layer computed in the last step, by the name of the model,
            and in the last evaluation. The first step would also count Lockstep's checks.
        wrapper: The class of the model as it was trained.
        lines: What Lockstep logged.
        directory: The ``output_dir``.
    """

    run = SimpleNamespace(lines=[])

    def post_trainer_create(self, cfg, trainer):
        self.trainer, self.tokens = trainer, {}
        trainer.add_callback(self)
        for name in "model", "ref_model":
            if (model := getattr(trainer, name, None)) is not None:
                first = next(m for n, m in model.named_modules() if n.endswith("input_layernorm"))
                first.register_forward_pre_hook(lambda _, args, name=name: self.count(name, *args))

    def count(self, name, states):
        self.tokens[name] = self.tokens.get(name, 0) + states.shape[:-1].numel()

    def weights(self):
        state = self.trainer.model.state_dict().values()
        whole = [getattr(t, "full_tensor", t.detach)().flatten() for t in state]
        return torch.cat(whole).nan_to_num()  # Weights of four bits are stored as any floats.

    def on_train_begin(self, *_, **__):
        self.before = self.weights()

    def on_step_begin(self, *_, **__):
        self.tokens = {}

    def on_step_end(self, *_, **__):
        self.run.tokens, self.tokens = self.tokens, {}

    def on_evaluate(self, args, state, *_, **__):
        if state.global_step:
            self.run.tokens["evaluation"] = self.tokens["model"]

    def on_train_end(self, *_, **__):
        self.run.update = (self.weights() - self.before).tolist()
        self.run.logs = logs_of(self.trainer)
        self.run.wrapper = type(self.trainer.model_wrapped).__name__


class WithATrainer(BasePlugin):
    def get_trainer_cls(self, cfg):
        return AxolotlTrainer


class WithAFurtherTerm(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + (output.logits.logsumexp(-1) * inputs["attention_mask"]).square().mean() / 50


class PackedAlready(lockstep.PackedTrainer, AxolotlTrainer):
    pass


def announce_a_trainer(rank, config):
    load_plugin("lockstep.axolotl.Plugin").post_trainer_create(DictDefault(config), None)


def names_in_both_trainers(rank):
    """Return the names that axolotl's trainer and Lockstep's each add to those of Trainer."""

    def added_by(trainer):
        classes = [base for base in trainer.__mro__ if base not in Trainer.__mro__]
        source = "".join(map(inspect.getsource, classes))
        names = {*dir(trainer), *re.findall(r"self\.(\w+)(?=[\w:,.| ]* = )", source)}
        return names - {*dir(Trainer), *re.findall(r"self\.(\w+)", inspect.getsource(Trainer))}

    return added_by(AxolotlTrainer) & added_by(lockstep.PackedTrainer)


def in_one_process(method):
    """Keep a method of ``Dataset`` from starting workers, some of which import torch anew."""
    return partialmethod(lambda *args, **kwargs: method(*args, **kwargs | {"num_proc": None}))


def empty_on_cpu(size, dtype, device):
    return torch.empty(size, dtype=dtype)


def train(rank, project, directory):
    os.chdir(project)
    datasets.config.HF_DATASETS_CACHE = project / "cache"
    for name in "map", "filter", "save_to_disk":
        setattr(datasets.Dataset, name, in_one_process(getattr(datasets.Dataset, name)))
    # The fused MLP of LoRA runs in Triton's interpreter, but allocates its output on a GPU.
    axolotl.kernels.swiglu.torch = SimpleNamespace(**vars(torch) | {"empty": empty_on_cpu})
    if dist.get_world_size() > 1:
        join_as_launched(rank, dist.get_world_size())
        torch.cuda.can_device_access_peer = lambda *_: True  # axolotl asks even without a GPU.
        if "fsdp_config" in (directory / "config.yml").read_text():
            # accelerate shards a model only if it takes the ranks for GPUs.
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
            PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
            build_mesh = ParallelismConfig.build_device_mesh
            ParallelismConfig.build_device_mesh = lambda config, _: build_mesh(config, "cpu")
        else:
            os.environ["ACCELERATE_USE_CPU"] = "true"
    else:
        dist.destroy_process_group()

    run = Observer.run
    run.directory = directory
    logging.getLogger("lockstep").addFilter(lambda record: run.lines.append(record.getMessage()))
    config = load_cfg(str(directory / "config.yml"))
    config.device_map = None  # On several ranks, axolotl's map names a GPU.
    do_train(config, TrainerCliArgs())
    return run
