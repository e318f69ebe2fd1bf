"""The folders are the layers: a module imports only from its own layer and from those below it."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.processes import ROOT

PACKAGE = ROOT / "sparsetensor"
# From the lowest to the highest.
LAYERS = [
    "triton_kernels",
    "errors",
    "base",
    "compat",
    "backends",
    "tensor",
    "tensor.ops",
    "tensor.rules",
    "tensor.interop",
    "files",
    "masks",
    "model",
    "checkpoint",
    "pruning",
    "optim",
    "distributed",
    "distillation",
    "pipeline.p2p",
    "pipeline",
    "planning",
    "integrations",
    "deltas",
    "selfcheck",
    "cli",
]
# These gather what lies inside them, so they stand above it.
FRONT_DOORS = {"sparsetensor", "sparsetensor.__main__", "sparsetensor.tensor"}


def source_files():
    # `rglob` does not follow the link to the Triton kernels.
    return sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "triton_kernels").glob("*.py")})


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in source_files()}


def imports_of(module):
    """The package's modules that this one imports anywhere, in functions and for type checks too."""
    path, found = MODULES[module], set()
    folder = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = folder[: len(folder) - node.level + 1] if node.level else ()
            source = ".".join([*parents, *filter(None, [node.module])])
            names = (f"{source}.{alias.name}" for alias in node.names)
            found.update(name if name in MODULES else source for name in names)
    return found & MODULES.keys()


def height(module):
    layers = [layer for layer in LAYERS if f"{module}.".startswith(f"sparsetensor.{layer}.")]
    return LAYERS.index(max(layers, key=len))


def test_only_three_modules_lie_loose():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "errors.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    modules = [module for module in MODULES.keys() - FRONT_DOORS if LAYERS[height(module)] == layer]
    upward = [(m, used) for m in modules for used in imports_of(m) if height(used) > height(m)]
    assert modules and not upward


def test_only_the_tensor_package_touches_a_tensors_storage():
    private = {"_packed", "_order", "_in_module", "_receives_checkpoint", "_over", "_over_part"}
    for module, path in MODULES.items():
        if not module.startswith("sparsetensor.tensor"):
            nodes = ast.walk(ast.parse(path.read_text()))
            assert not {node.attr for node in nodes if isinstance(node, ast.Attribute)} & private, module
            hidden = {"sparsetensor.tensor.storage", "sparsetensor.tensor.parameter_info"}
            assert not hidden & imports_of(module), module


def test_the_data_structures_stand_alone():
    names = ("encodings", "geometry", "packing", "parameter_info", "pattern", "storage", "view")
    structures = {f"sparsetensor.tensor.{name}" for name in names}
    for module in structures:
        assert {used for used in imports_of(module) if used.startswith("sparsetensor.tensor")} <= structures


def test_there_is_no_import_cycle():
    order = TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def test_the_tests_mirror_the_package():
    def folders(root):
        return {path.parent.relative_to(root) for path in root.rglob("__init__.py")}

    extra = folders(ROOT / "tests") - {path.parent.relative_to(PACKAGE) for path in source_files()}
    assert {path.parts[0] for path in extra} <= {"project", "benchmarks", "compatibility"}
    assert {path.name for path in (ROOT / "tests").glob("test_*.py")} == set()
