"""Private names and patches of verl, and a patch of the Ray that verl starts.

Tested with verl 0.9.1 and Ray 2.61. This module is imported in the middle of ``import verl``.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch

from lockstep._upstream import changed, require
from lockstep._upstream.attributes import temporarily

_TESTED_SERIES = "0.9."
_VARIABLE = "VERL_USE_EXTERNAL_MODULES"


def require_tested_release() -> None:
    """Refuse another series of verl, whose engine may do things that the plug-in would skip."""
    release = importlib.metadata.version("verl")
    if not release.startswith(_TESTED_SERIES):
        raise changed("verl", f"verl {release} may not have the FSDP engine of {_TESTED_SERIES}x")


def replace_engines(replacement: Callable[[type, str], type]) -> None:
    """Pass each engine class that verl chooses, and its strategy, through a function.

    verl's registry refuses a second class for a strategy, unless that class is for a vendor of its
    own. It also could not tell a plug-in that the user has chosen another strategy.
    """

    def patch(module: ModuleType) -> None:
        choose = module.EngineRegistry.get_engine_cls

        def get_engine_cls(model_type: str, backend: str) -> type:
            return replacement(choose(model_type, backend), backend)

        module.EngineRegistry.get_engine_cls = staticmethod(get_engine_cls)

    # Importing the engines now would fix verl's platform before other plug-ins have registered
    # theirs, and would import Megatron and its like in every process.
    _after_import("verl.workers.engine.base", patch)


def load_in_ray_workers(plugin: str) -> None:
    """Make the workers of the Ray job that this process starts import a plug-in too.

    Workers inherit the driver's environment only if the driver has started the cluster. On any
    other cluster they would run stock verl silently, since verl does not forward its variable.
    """
    import ray

    init = ray.init

    @functools.wraps(init)
    def init_with_plugin(*args: Any, runtime_env: Any = None, **kwargs: Any) -> Any:
        # Ray refuses a variable that both "ray job submit" and the driver set.
        job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
        if _VARIABLE in _variables(job.get("runtime_env")):
            _require_listed(plugin, job["runtime_env"], "the runtime_env of the submitted Ray job")
        else:
            # Ray lets this argument replace the runtime_env of a job_config.
            runtime_env = runtime_env or getattr(kwargs.get("job_config"), "runtime_env", None)
            variables = _variables(runtime_env)
            listed = variables.get(_VARIABLE, os.environ.get(_VARIABLE, "")).split(",")
            variables[_VARIABLE] = ",".join(dict.fromkeys(filter(None, [*listed, plugin])))
            runtime_env = {**(runtime_env or {}), "env_vars": variables}
        return init(*args, runtime_env=runtime_env, **kwargs)

    ray.init = init_with_plugin
    # Ray gives RAY_JOB_ID to its workers, and so to any programs that those start.
    if ray.is_initialized() and "RAY_JOB_ID" not in os.environ:
        context = ray.get_runtime_context()
        if context.worker.mode == ray.SCRIPT_MODE:
            where = "the runtime_env of ray.init, which ran before verl was imported"
            _require_listed(plugin, context.runtime_env, where)


def _variables(runtime_env: Mapping[str, Any] | None) -> dict[str, str]:
    return dict((runtime_env or {}).get("env_vars") or {})


def _require_listed(plugin: str, runtime_env: Mapping[str, Any], where: str) -> None:
    if plugin not in _variables(runtime_env).get(_VARIABLE, "").split(","):
        raise RuntimeError(
            f"Ray's workers may not load {plugin}, since it is missing from {where}\n"
            f"hint: list {plugin} in {_VARIABLE}, among the env_vars of that runtime_env"
        )


@contextlib.contextmanager
def without_model_patches() -> Iterator[None]:
    """Within a block, make verl's FSDP engine load a model as transformers defines it.

    verl replaces forward methods to keep packed samples apart, to split samples across ranks and to
    fuse the head. Those methods would drop the layout of Lockstep's calls, or return no logits.
    """
    from verl.workers.engine.fsdp import transformer_impl

    with temporarily(transformer_impl, apply_monkey_patch=lambda *_, **__: None):
        yield


def autocast(engine: Any, device_type: str) -> AbstractContextManager[Any]:
    """Return the autocast under which an engine runs its model and its loss."""
    require(engine, "_autocast_dtype")
    if engine._autocast_dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(device_type, engine._autocast_dtype)


def gradient_sync(engine: Any, is_last: bool) -> AbstractContextManager[Any]:
    """Return the context for one batch's passes, which may put off the reduction of gradients."""
    require(engine, "_gradient_sync_context")
    context: AbstractContextManager[Any] = engine._gradient_sync_context(
        is_last_micro_batch=is_last
    )
    return context


def _after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _PatchingFinder(name, patch))


class _PatchingFinder(importlib.abc.MetaPathFinder):
    """Finds one module as Python would, and patches the module as soon as its code has run."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(
        self, fullname: str, path: Any, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path, target)
        if spec is None or spec.loader is None:
            raise changed("verl", f"there is no module {fullname}")
        run = spec.loader.exec_module

        def run_and_patch(module: ModuleType) -> None:
            run(module)
            self._patch(module)

        spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec
