"""A pytest plugin that shows that each equivalence test fails on a model that never trained.

With `--untrained`, every optimizer step of a packed model is undone at once, while the dense reference trains
as usual. The verdicts are then turned round: a test passes only if one of its assertions fails.
"""

import gc
import os
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import sparsetensor as st
from sparsetensor.model.sharded import local_part
from sparsetensor.optim import trial

# It is set in the environment, which is how the ranks of tests/processes.py learn of the option.
ENVIRONMENT_VARIABLE = "SPARSETENSOR_TESTS_UNTRAINED"
_weights_before_step = weakref.WeakKeyDictionary()
_belongs_to_packed_model = weakref.WeakKeyDictionary()


def pytest_addoption(parser):
    parser.addoption(
        "--untrained", action="store_true", help="undo packed models' steps, and expect failures"
    )


def pytest_collection_finish(session):
    if session.config.getoption("untrained"):
        os.environ[ENVIRONMENT_VARIABLE] = "1"
        undo_packed_steps()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if not item.config.getoption("untrained") or call.when != "call" or report.skipped:
        return report
    if report.passed:
        report.outcome, report.longrepr = "failed", "it passes on a model that never trained"
    elif is_failed_assertion(call.excinfo.value):
        report.outcome, report.longrepr = "passed", None
    return report


def is_failed_assertion(error):
    """Say whether an error is a failed assertion, here or on a rank, and not a crash."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_failed_assertion, error.exceptions))
    if isinstance(error, torch.multiprocessing.ProcessRaisedException | ChildProcessError):
        return "AssertionError" in str(error)
    return isinstance(error, AssertionError | pytest.fail.Exception)


def undo_packed_steps():
    """From now on, put a packed model's weights back after each step of its optimizer, in this process."""
    gc.freeze()  # The search for a parameter's model then skips all that has been imported.
    register_optimizer_step_pre_hook(torch.compiler.disable(_remember_weights))
    register_optimizer_step_post_hook(torch.compiler.disable(_restore_weights))


def _remember_weights(optimizer, args, kwargs):
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not trial._is_running.get() and _trains_packed_model(optimizer, parameters):
        _weights_before_step[optimizer] = {parameter: parameter.detach().clone() for parameter in parameters}


@torch.no_grad()
def _restore_weights(optimizer, args, kwargs):
    for parameter, before in _weights_before_step.pop(optimizer, {}).items():
        parameter.copy_(before)
        if isinstance(optimizer, st.optim.HostOffload) and "master" in optimizer.state.get(parameter, {}):
            optimizer.state[parameter]["master"].copy_(before)


def _trains_packed_model(optimizer, parameters):
    if any(map(_is_packed_weight, parameters)):
        return True
    if not isinstance(parameters[0], nn.Parameter):  # HostOffload's inner optimizer steps plain tensors.
        return False
    # An optimizer of adapters, or of FSDP2's bare values, holds nothing packed. Its model tells.
    if optimizer not in _belongs_to_packed_model:
        modules = (found for found in gc.get_objects() if issubclass(type(found), nn.Module))
        _belongs_to_packed_model[optimizer] = any(
            any(parameter is parameters[0] for parameter in module.parameters()) and _is_packed(module)
            for module in modules
            if "_modules" in vars(module)  # One whose constructor raised may have none.
        )
    return _belongs_to_packed_model[optimizer]


def _is_packed(model):
    has_bare_values = any(name.endswith("_mask_digest") for name, _ in model.named_buffers())
    return has_bare_values or any(map(_is_packed_weight, model.parameters()))


def _is_packed_weight(parameter):
    return isinstance(local_part(parameter), st.SparseTensor)
