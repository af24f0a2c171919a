"""The parts of the Python package import each other in one direction only."""

import ast
import graphlib
from pathlib import Path

import pytest

import lockstep

PACKAGE = Path(lockstep.__file__).parent

# Any part may import these, and each of these may import only the ones before it.
FOUNDATIONS = ["_errors", "_interrupts", "_upstream", "_planner", "_distributed"]
MAY_ALSO_IMPORT = {
    "_model": set(),
    "_data": {"_model"},
    "_pack_model": {"_model", "_data"},
    "_memory": {"_model", "_offload"},
    "_offload": {"_model"},
    "_weightsync": {"collective"},
    "_tasks": set(),
    "collective": {"_tasks"},
    "layouts": {"_weightsync"},
}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imported_by(module):
    """Yield the package's modules that a module imports anywhere, also inside functions."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "lockstep":
            parent = node.module.removeprefix("lockstep").lstrip(".")
            for alias in node.names:
                child = f"{parent}.{alias.name}".lstrip(".")
                yield from [name for name in (child, parent) if name in FILES][:1]


def part_of(module):
    return module.partition(".")[0]


def test_each_part_imports_only_the_parts_below_it():
    allowed = {part: others | {*FOUNDATIONS} for part, others in MAY_ALSO_IMPORT.items()}
    allowed |= {part: set(FOUNDATIONS[:number]) for number, part in enumerate(FOUNDATIONS)}
    strays = {
        (module, other)
        for module in FILES
        if (part := part_of(module)) in allowed
        for other in imported_by(module)
        if part_of(other) not in allowed[part] | {part}
    }
    assert not strays
    assert {part_of(module) for module in FILES} - allowed.keys() == {
        *("__init__", "__main__", "_integrations", "axolotl", "verl")
    }


def test_no_modules_import_each_other_in_a_cycle():
    imports = {module: set(imported_by(module)) - {module} for module in FILES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


@pytest.mark.parametrize(("part", "patches"), [("axolotl", set()), ("verl", {"_upstream.verl"})])
def test_a_plug_in_imports_only_public_names_and_the_patches_of_its_framework(part, patches):
    modules = [module for module in FILES if part_of(module) == part]
    others = {other for module in modules for other in imported_by(module)}
    assert others
    assert {other for other in others if part_of(other) != part} == patches
