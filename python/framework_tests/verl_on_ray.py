"""Starts Ray as verl's PPO trainer does, and prints which engine a training worker has.

The arguments are a model's folder, and the trainer's overrides as JSON.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import hydra
import ray
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer import main_ppo
from verl.utils.config import validate_config
from verl.workers.engine_workers import TrainingWorker

from lockstep._upstream.verl import load_in_ray_workers
from verl_workers import Rollout, nested_data, with_options, worker_config


class Worker(TrainingWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def engine_name(self):
        return type(self.engine).__name__


class TaskRunner:
    """Stands in for verl's actor of this name, which needs an inference engine."""

    @classmethod
    def remote(cls):
        return cls

    class run:
        @staticmethod
        def remote(config):
            return ray.put(use_a_worker(Path(config.actor_rollout_ref.model.path)))


def use_a_worker(path):
    worker = RayClassWithInitArgs(ray.remote(Worker), config=worker_config(path))
    group = RayWorkerGroup(RayResourcePool([1], max_colocate_count=1), worker)
    group.reset()
    print("engine of the worker:", *group.engine_name())
    data = nested_data(
        [Rollout([1, 2, 3], [4, 5]), Rollout([1, 2], [6])], response_mask=[[1, 1], [1]]
    )
    options = {"temperature": 1.0, "compute_loss": False, "max_token_len_per_gpu": 64}
    log_probs = group.infer_batch(with_options(data, **options)).get()["log_probs"]
    print(
        "computed log-probabilities:", log_probs.values().nonzero().flatten().tolist() == [2, 3, 6]
    )


def main(path, overrides, scratch):
    # The workers of a cluster that was started elsewhere would not have the driver's variable.
    os.environ["VERL_USE_EXTERNAL_MODULES"] = "verl_on_cpu"
    options = {"num_gpus": 1, "include_dashboard": False, "address": "local", "_temp_dir": scratch}
    options |= {"_node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    overrides += [f"+ray_kwargs.ray_init.{name}={value}" for name, value in options.items()]
    overrides += ["ray_kwargs.ray_init.num_cpus=1", f"actor_rollout_ref.model.path={path}"]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    validate_config(config, use_reference_policy=True, use_critic=False)
    try:
        main_ppo.run_ppo(config, TaskRunner)
        try:
            load_in_ray_workers("late_plugin")
        except RuntimeError as error:
            print("refused:", error)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], json.loads(sys.argv[2]), scratch)
