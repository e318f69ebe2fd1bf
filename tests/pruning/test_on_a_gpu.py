"""What `st.prune` does for a GPU's sake, tested without one."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparsetensor.pruning.blockwise import entry, memory
from tests.reference import assert_same_state

from .models import tiny
from .test_prune import mlp, plans, prune, rows  # noqa: F401


@pytest.mark.parametrize("is_training", [False, True])
def test_hub_kernels_are_off_during_the_call_and_come_back(is_training):
    pytest.importorskip("kernels")
    model = tiny("llama").train(is_training)
    model.set_use_kernels(True)
    mode, norm = model.kernels_mode, model.model.layers[0].input_layernorm
    norm.forward = lambda x: pytest.fail("a kernel has run")  # This is how a kernel is installed.
    prune(model, 0.5, [torch.randint(1, 60, (4, 8))], tune=1)
    assert model.use_kernels and model.kernels_mode == mode and model.training == is_training


def test_an_offloaded_language_model_is_planned_on_a_few_tokens(monkeypatch):
    model, batches, lengths = tiny("llama"), [torch.randint(1, 60, (2, 40))], []
    expected = prune(copy.deepcopy(model), 0.5, batches, tune=0)
    monkeypatch.setattr(entry, "usable_device", lambda device: device and torch.device("cpu", 0))
    layer = model.model.layers[1].mlp.down_proj
    with layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        entry.PruneOptions(0.5, "admm", 0, "uniform", None, None, "elsewhere").weights_to_prune(
            model, batches
        )
    assert set(lengths) == {16}
    assert_same_state(prune(model, 0.5, batches, tune=0, device="elsewhere"), expected)


class Peak(TorchDispatchMode):
    """Finds the most bytes that the results of ops hold at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("method", ["admm", "sparsegpt"])
def test_the_estimate_of_a_blocks_memory_is_a_close_lower_bound(method, plans):  # noqa: F811
    model, batches = mlp((512, 64, 4)).float(), [rows(32, 512).float()]
    with Peak() as peak:
        prune(model, 0.5, batches, method=method, tune=0)
    (block,) = plans[0].blocks
    estimate = memory.working_bytes(plans[0], block, entry.METHODS[method].needs, epochs=0)
    assert 0.8 * peak.bytes < estimate <= peak.bytes


def test_a_gpu_that_is_too_small_is_refused_first_with_the_figure(monkeypatch):
    model = mlp((512, 64, 4))
    before = copy.deepcopy(model)
    monkeypatch.setattr(memory, "free_bytes", lambda gpu: 10**6)
    monkeypatch.setattr(entry, "usable_device", lambda device: torch.device("cuda:0"))
    with pytest.raises(ValueError, match=r"'0' takes at least 6\.\d MB on cuda:0, which has 1\.0 MB free"):
        prune(model, 0.5, [rows(32, 512)], device="cuda")
    assert_same_state(model, before)
