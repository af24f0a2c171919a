"""Only the package's _upstream directory may depend on what is private to other libraries."""

import ast
from pathlib import Path

import pytest
import torch

import lockstep
from lockstep._upstream import UpstreamChanged
from support import make_model

PACKAGE = Path(lockstep.__file__).parent
SOURCES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.relative_to(PACKAGE).parts[0] != "_upstream"
}

# These scan the heap or walk the stack, and so depend on how other code happens to be written.
FORBIDDEN = {
    "gc.get_objects",
    "gc.get_referents",
    "gc.get_referrers",
    "inspect.currentframe",
    "inspect.stack",
    "sys._getframe",
}
# The standard library documents these, although they begin with an underscore.
PUBLIC = {"os._exit"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports(tree):
    """Yield each import's line, the name that it binds, that name's meaning, and its full path."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.Import):
                meaning = alias.name if alias.asname else alias.name.partition(".")[0]
                yield node.lineno, alias.asname or meaning, meaning, alias.name
            else:
                path = f"{'lockstep' if node.level else node.module}.{alias.name}"
                yield node.lineno, alias.asname or alias.name, path, path


def paths_used(tree):
    """Yield the line and the full path of everything that is imported or reached from an import."""
    meanings = {}
    for line, name, meaning, path in imports(tree):
        meanings[name] = meaning
        yield line, path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in meanings and rest.replace(".", "").isidentifier():
                yield node.lineno, f"{meanings[first]}.{rest}"
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import_module", "sys.modules.get")
        ):
            yield from (
                (node.lineno, a.value) for a in node.args[:1] if isinstance(a, ast.Constant)
            )


def is_allowed(path):
    library, *names = path.split(".")
    if library == "lockstep" or path in PUBLIC:
        return True
    return not (
        library == "unittest" or path in FORBIDDEN or any(map(is_private, [library, *names]))
    )


def violations(tree):
    return sorted({(line, path) for line, path in paths_used(tree) if not is_allowed(path)})


def test_no_other_module_uses_a_private_name_of_another_library():
    found = [
        f"{file}:{line}: {path}"
        for file, tree in SOURCES.items()
        for line, path in violations(tree)
    ]
    assert len(SOURCES) > 100
    assert not found, "\n".join(["use a public name, or move these to _upstream:", *found])


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "import _thread",
        "from torch._compile import disable",
        "from torch.utils import _pytree as pytree",
        "import torch\ntorch._C.something()",
        "import torch.distributed as dist\ndist.distributed_c10d._get_default_group()",
        "from transformers import Trainer\nTrainer._save",
        "import importlib\nimportlib.import_module('torch._dynamo')",
        "from unittest import mock",
        "import unittest.mock",
        "import gc\ngc.get_objects()",
        "from gc import get_referents",
        "def f():\n    import gc as heap\n    return heap.get_referrers(f)",
        "import sys\nsys._getframe(1)",
        "import inspect\ninspect.currentframe().f_back",
        "from inspect import stack",
    ],
)
def test_a_violation_is_found(source):
    assert violations(ast.parse(source))


@pytest.mark.parametrize(
    "source",
    [
        "from __future__ import annotations",
        "from lockstep import _distributed\n_distributed.world()",
        "import torch\ntorch.__version__, torch.stack",
        "import gc, inspect, os\ngc.collect(), inspect.signature, os._exit",
    ],
)
def test_a_public_name_is_no_violation(source):
    assert not violations(ast.parse(source))


def test_a_renamed_switch_for_checkpointing_is_an_error(monkeypatch):
    from transformers.modeling_layers import GradientCheckpointingLayer

    model = make_model()
    monkeypatch.delattr(GradientCheckpointingLayer, "gradient_checkpointing")
    with pytest.raises(UpstreamChanged, match="has no gradient_checkpointing"):
        lockstep.check_isolation(model)


def test_neftune_under_another_name_is_an_error():
    def neftune_hook(module, args, output):
        return output

    model = lockstep.pack_model(make_model().train())
    model.get_input_embeddings().register_forward_hook(neftune_hook)
    with pytest.raises(UpstreamChanged, match="has no neftune_noise_alpha"):
        model(torch.tensor([[1, 2, 3]]))
