"""`sparsetensor check` fails on a fault in any kernel, and names it."""

import ast
import importlib
import importlib.util
import inspect
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsetensor.backends import Backend, Matrix, Positions, backend_for, triton_costs
from sparsetensor.selfcheck import products
from sparsetensor.selfcheck.cases import PRODUCT_DTYPES
from sparsetensor.selfcheck.target import Target
from tests.processes import ROOT
from tests.reference import DEVICE
from tests.selfcheck.faults import NUMBA_FAULTS, TRITON_FAULTS, check, is_noticed, rows_with

PACKAGE = ROOT / "sparsetensor"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def functions_in(folder):
    """Return the folder's top-level functions that have a decorator, by their file and name."""
    return {
        (f"{folder}/{path.name}", node.name): node
        for path in (PACKAGE / folder).glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.decorator_list
    }


def module_of(path):
    return importlib.import_module(f"sparsetensor.{path.removesuffix('.py').replace('/', '.')}")


def triton_kernels():
    """Return the file and name of each Triton function that no other one calls, and so must be launched."""
    import triton

    jitted = {
        (path, name): node
        for (path, name), node in functions_in("triton_kernels").items()
        if isinstance(getattr(module_of(path), name), triton.KernelInterface)
    }
    used = {name.id for node in jitted.values() for name in ast.walk(node) if isinstance(name, ast.Name)}
    return {(path, name) for path, name in jitted if name not in used}


@needs_triton
def test_the_check_passes_on_triton_and_launches_every_kernel(monkeypatch):
    kernels, launched = triton_kernels(), set()
    for path, name in kernels:
        kernel = getattr(module_of(path), name)
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, key=(path, name), **__: launched.add(key)])
    rows = ["scatter", "gather", "threshold_select", "mark", "count", "compress", "expand"]
    status, report = check("--backend", "triton", "--only", *rows, "training", "embedding")
    assert status == 0, report
    # The interpreter is slow, so it gets just enough products. The next test covers the choice among them.
    for variant in ("ragged, at 50%, 1 ", "ragged, at 99%, 1 ", "ragged, at 50%, 40 "):
        status, report = check("--backend", "triton", "--only", "product", variant=variant)
        assert status == 0, report
    assert launched == kernels
    assert report["ranks"][0]["interpreted"] != torch.cuda.is_available()


@pytest.mark.parametrize("dtype", PRODUCT_DTYPES)
@pytest.mark.parametrize("interpreted", [False, True])
def test_the_products_reach_every_tiling_in_every_dtype(dtype, interpreted):
    target, reached = Target(DEVICE, "triton", interpreted=interpreted, note=""), set()
    for case in products.cases():
        if case.name == "product" and dtype in case.dtypes:
            given = SimpleNamespace(**case.run.keywords)
            rows, columns = given.layout.shape(target)
            nnz, nothing = round(rows * columns * (1 - given.sparsity)), torch.empty(0, dtype=dtype)
            matrix = Matrix(
                Positions(nothing, rows * columns, nnz, is_bitmask=True), nothing, 0, rows, columns
            )
            transposed = given.orientation is products.Orientation.MATMUL
            reached.add(triton_costs.cheapest_plan(matrix, dtype, given.tokens, transposed=transposed).tiling)
    assert reached == set(triton_costs.TILINGS[dtype.itemsize])


@needs_triton
def test_every_triton_kernel_has_a_fault():
    assert {(fault.path, fault.kernel) for fault in TRITON_FAULTS} == triton_kernels()


def test_every_numba_kernel_has_a_fault_that_still_applies():
    functions = functions_in("backends/cpu").items()
    kernels = {
        key for key, node in functions if any(ast.unparse(d).endswith("kernel") for d in node.decorator_list)
    }
    assert {(fault.path, fault.kernel) for fault in NUMBA_FAULTS} == kernels
    assert not [fault for fault in NUMBA_FAULTS if fault.text not in (PACKAGE / fault.path).read_text()]


@needs_triton
@pytest.mark.parametrize("fault", TRITON_FAULTS, ids=lambda fault: f"{fault.row}-{fault.kernel}")
def test_a_fault_in_a_triton_kernel_is_named(fault, tmp_path, monkeypatch):
    source, copy = (PACKAGE / fault.path).read_text(), tmp_path / "faulty.py"
    assert fault.text in source
    copy.write_text(source.replace(fault.text, fault.faulty))
    spec = importlib.util.spec_from_file_location("sparsetensor.triton_kernels.faulty", copy)
    spec.loader.exec_module(faulty := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(module_of(fault.path), fault.kernel, getattr(faulty, fault.kernel))
    assert is_noticed(fault, "triton")


def spoil(monkeypatch, owner, name, output):
    """Make a function change the last entry of the tensor that `output` picks from its arguments."""
    function = getattr(owner, name)

    @wraps(function)
    def spoiled(*args, **kwargs):
        result = function(*args, **kwargs)
        if (tensor := output(inspect.signature(function).bind(*args, **kwargs).arguments)) is not None:
            tensor.view(-1)[-1] += 1
        return result

    monkeypatch.setattr(owner, name, spoiled)


# Each function of the CPU backend, the argument that it writes to, and the row that must fail.
OUTPUTS = [
    ("scatter", "out", "scatter"),
    ("gather", "values", "gather"),
    ("threshold_select", "residual", "threshold_select"),
    ("mark", "bitmask", "mark"),
    ("count", "counts", "count"),
    ("compress", "values", "compress"),
    ("expand", "dense", "expand"),
    ("multiply", "out", "product"),
    ("multiply", "out", "gradients"),
    ("look_up", "out", "embedding"),
]


@pytest.fixture
def cpu():
    pytest.importorskip("numba")
    return backend_for(torch.device("cpu"))


def test_every_function_of_a_backend_is_spoiled():
    assert {name for name in vars(Backend) if not name.startswith("_")} <= {name for name, _, _ in OUTPUTS}


@pytest.mark.parametrize(("function", "argument", "row"), OUTPUTS)
def test_one_wrong_entry_from_a_cpu_kernel_is_named(function, argument, row, cpu, monkeypatch):
    spoil(monkeypatch, cpu, function, lambda arguments: arguments.get("options", arguments).get(argument))
    if row == "product":  # A product of a few tokens is prepared, and does not pass through `multiply`.
        spoil(monkeypatch, cpu.few_tokens.FewTokens, "__call__", lambda arguments: arguments["out"])
    status, report = check("--device", "cpu", "--only", row, variant="50%" * (row == "product"))
    assert status == 1 and rows_with("wrong", report) == {row} and not rows_with("ok", report)


def test_a_product_that_leaves_its_output_unwritten_shows_the_poison(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "multiply", lambda *args, **kwargs: True)
    status, report = check("--device", "cpu", "--only", "product", variant="99%, 4 ")
    assert status == 1 and all(" is nan, not " in one["detail"] for one in report["ranks"][0]["results"])
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_that_are_a_tenth_too_large_fail_the_training(dtype, monkeypatch):
    def enlarge(optimizer, args, kwargs):
        for parameter in optimizer.param_groups[0]["params"]:
            if type(parameter) is not torch.nn.Parameter:
                parameter.grad.mul_(1.1)

    with register_optimizer_step_pre_hook(enlarge):
        status, report = check("--backend", "torch", "--only", "training", variant="SGD", dtype=dtype)
    assert status == 1 and "0.weight is" in report["ranks"][0]["results"][0]["detail"]
