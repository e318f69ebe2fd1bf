"""Only an optimizer's update may drop nonzeros without a word."""

import sys
import threading

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.tensor.guards.optimizer_steps import in_optimizer_update
from tests.processes import run_python
from tests.reference import DEVICE, adamw, assert_matches, assert_state_packed, step, twins


class Scripted(torch.optim.Optimizer):
    """Its step runs any closure, and then the function that it was given."""

    def __init__(self, parameters, update):
        super().__init__(parameters, {})
        self.update = update

    def step(self, closure=None):
        loss = closure and closure()
        with torch.no_grad():
            self.update()
        return loss


@pytest.fixture
def weight():
    return st.sparsify(nn.Linear(4, 4), {"weight": torch.eye(4)}).weight


@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_update_is_silent_and_the_closure_is_not(weight, by_keyword):
    optimizer, before = Scripted([weight], lambda: weight.add_(1)), weight.values()

    def closure():
        with pytest.warns(st.SparsityWarning, match="dropped"):
            weight.data.add_(1)
        return 7

    assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == 7
    torch.testing.assert_close(weight.values(), before + 2)
    assert not in_optimizer_update()


@pytest.mark.parametrize("where", ["update", "closure"])
def test_a_step_that_raised_is_over(weight, where, monkeypatch):
    optimizer = Scripted([weight], lambda: 1 / 0)
    try:
        optimizer.step((lambda: 1 / 0) if where == "closure" else None)
    except ZeroDivisionError as error:
        assert not in_optimizer_update()
        monkeypatch.setattr(sys, "last_traceback", error.__traceback__, raising=False)  # As a notebook does.
    assert not in_optimizer_update()
    del sys.last_traceback
    assert not in_optimizer_update()
    sys.last_traceback = None


def test_a_step_whose_frame_is_kept_is_over(weight):
    frames = []
    Scripted([weight], lambda: frames.append(sys._getframe())).step()
    assert frames[0].f_back.f_back.f_code.co_name == "wrapper" and not in_optimizer_update()


def test_inner_steps_users_hooks_and_other_threads(weight):
    seen = []

    def look(*_):
        seen.append(in_optimizer_update())

    def update():
        Scripted([weight], look).step()
        look()
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()

    optimizer = Scripted([torch.ones(1)], update)
    optimizer.register_step_pre_hook(lambda optimizer, args, kwargs: (args, {}))
    optimizer.register_step_post_hook(look)
    optimizer.step()
    look()
    assert seen == [True, True, False, False, False]


def test_an_optimizer_of_dense_parameters_gets_its_own_closure(weight):
    class Returning(torch.optim.Optimizer):
        def step(self, closure):
            return closure

    assert Returning([torch.ones(1)], {}).step(print) is print


def test_no_global_hook_exists_before_the_first_packed_parameter():
    source = """
        import sys, torch, sparsetensor as st
        steps, modules = sys.modules["torch.optim.optimizer"], torch.nn.modules.module
        hooks = steps._global_optimizer_pre_hooks, modules._global_parameter_registration_hooks
        print(sum(map(len, hooks)))
        with st.backend("torch"):
            st.sparsify(torch.nn.Linear(2, 2), {"weight": torch.eye(2)})
        print(sum(map(len, hooks)))
    """
    assert run_python(source).split() == ["0", "3"]


@pytest.mark.equivalence
def test_state_follows_a_change_of_memory_format():
    model, reference = twins(nn.Conv2d(3, 4, 2).to(DEVICE, torch.float64))
    runs = (model, adamw(model.parameters())), (reference.model, reference.optimizer(adamw))
    for memory_format in (torch.contiguous_format, torch.channels_last, torch.contiguous_format):
        images = torch.randn(2, 3, 4, 4).to(model.bias)
        for module, optimizer in runs:
            step(module.to(memory_format=memory_format), optimizer, images)
        assert_matches(model, reference)
        assert assert_state_packed(runs[0][1]) == 1
