"""Each caller that is recognised on the stack is still where the library looks, and nowhere else."""

import ast
import importlib
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import sparsetensor as st
from sparsetensor.compat import callers
from tests.processes import ROOT
from tests.reference import pair

CASES = [
    "is_fsdp_setup",
    "inputs_of_func_grad",
    "optimizer_that_loads",
    "is_safetensors_writer",
    "is_async_save",
]
PLACES = {name: place for name, place in vars(callers).items() if isinstance(place, callers.Caller)}


@pytest.fixture
def recognised(monkeypatch):
    """The names of the places that have been found on the stack."""
    found, frames_of = set(), callers._frames_of

    def watching(place):
        # This adds two frames: its own, and that of the case, which the search otherwise skips.
        frames = search(place._replace(within=place.within and place.within + 2))
        found.update(name for name, known in PLACES.items() if known is place and frames)
        return frames

    def search(place):
        return frames_of(place)

    monkeypatch.setattr(callers, "_frames_of", watching)
    return found


@pytest.fixture
def layer():
    return st.sparsify(nn.Linear(4, 4), {"weight": torch.eye(4)})


@pytest.mark.parametrize("name", PLACES)
def test_the_modules_and_functions_exist(name):
    for module in map(importlib.import_module, PLACES[name].modules):
        tree = ast.parse(module.__loader__.get_source(module.__name__))
        defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        assert set(PLACES[name].functions) <= defined


def test_ordinary_use_recognises_no_caller(layer, recognised):
    layer.weight.to(layer.weight.device).data_ptr()
    layer.weight.new_empty(1)
    assert not recognised and not any(getattr(callers, case)() for case in CASES)


def test_an_optimizer_that_loads(layer, recognised):
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert recognised == {"OPTIMIZER_CAST", "OPTIMIZER_LOAD"}


def test_safetensors(recognised):
    safetensors.torch.save({"x": pair((2, 2), device="cpu")[0]})
    assert recognised == {"SAFETENSORS_WRITER"}


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_async_save(layer, recognised, tmp_path):
    dcp.async_save(layer.state_dict(), checkpoint_id=tmp_path).result()
    assert recognised == {"ASYNC_SAVE"}


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_func_grad_gives_its_inputs_and_its_frame_is_left_alone(transform, layer):
    def loss(weight):
        total = weight.sum()
        (inputs,) = callers.inputs_of_func_grad()
        assert any(leaf is weight for leaf in torch.utils._pytree.tree_leaves(inputs))
        for frame in callers._stack(sys._getframe()):
            if frame.f_globals["__name__"] in callers.FUNC_GRAD.modules:
                code = frame.f_code
                assert set(frame.f_locals) <= {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        return total

    assert torch.equal(transform(loss)(layer.weight), torch.eye(4))


def test_there_are_five_cases_and_one_walk():
    functions = [
        name for name, thing in vars(callers).items() if getattr(thing, "__module__", "") == callers.__name__
    ]
    assert [name for name in functions if name.islower() and name[0] != "_"] == [*CASES, "users_line"]
    sources = {path.name: path.read_text() for path in ROOT.glob("sparsetensor/**/*.py")}
    words = ("_getframe", "currentframe", "inspect.stack", "extract_stack", "f_locals", "f_back")
    assert [name for name, source in sources.items() if any(word in source for word in words)] == [
        "callers.py"
    ]
    assert sources["callers.py"].count("f_back") == 1
