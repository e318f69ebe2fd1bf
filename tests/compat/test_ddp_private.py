"""Each private name of DDP and GradScaler still does what the library needs of it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as DDP

from sparsetensor.compat import ddp_private
from tests.processes import LOOPBACK, run_python


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_every_listed_name_is_there(one_rank):
    assert ddp_private.why_buckets_stay_dense(DDP(nn.Linear(2, 2))) is None


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_each_option_that_bypasses_the_reducer_is_noticed(one_rank):
    reason = ddp_private.why_buckets_stay_dense
    layer = nn.Linear(2, 2)
    delayed = {
        "delay_all_reduce_named_params": [("bias", layer.bias)],
        "param_to_hook_all_reduce": layer.bias,
    }
    assert "delay_all_reduce" in reason(DDP(layer, **delayed))
    assert "skip_all_reduce" in reason(DDP(nn.Linear(2, 2), skip_all_reduce_unused_params=True))
    layer = nn.Linear(2, 2)
    _apply_optimizer_in_backward(torch.optim.SGD, layer.parameters(), {"lr": 0.1})
    assert "optimizer in backward" in reason(DDP(layer))


def test_a_communication_hook_is_noticed(one_rank):
    ddp = DDP(nn.Linear(2, 2))
    assert not ddp_private.has_comm_hook(ddp)
    ddp.register_comm_hook(None, allreduce_hook)
    assert ddp_private.has_comm_hook(ddp)
    assert not ddp_private.has_comm_hook(copy.deepcopy(ddp))  # A copy has a new reducer, which runs none.


def test_a_model_finds_its_wrapper_only_during_the_forward_pass(one_rank):
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_pre_hook(lambda *_: seen.append(ddp_private.running_ddp()))
    ddp = DDP(layer)
    ddp(torch.ones(2))
    layer(torch.ones(2))
    assert seen == [ddp, None]


def test_frozen_parameters_are_not_reduced(one_rank):
    layer = nn.Linear(2, 2)
    layer.bias.requires_grad = False
    (reduced,) = ddp_private.reduced_parameters(DDP(layer))
    assert reduced is layer.weight


def buckets_after_regrouping(ddp):
    """Replace the reducer of a wrapper that has trained, and count the buckets of its second step."""
    for _ in range(2):
        ddp(torch.ones(512)).sum().backward()
    ddp_private.scale_default_bucket_size(ddp, 0.01)
    ddp_private.replace_reducer(ddp, ddp_private.reduced_parameters(ddp))
    indices = set()

    def count(state, bucket):
        indices.add(bucket.index())
        return allreduce_hook(state, bucket)

    ddp.register_comm_hook(None, count)
    for _ in range(2):
        ddp(torch.ones(512)).sum().backward()
    return len(indices)


@pytest.mark.parametrize(("options", "expected"), [({}, 4), ({"bucket_cap_mb": 25}, 1)])
def test_a_new_reducer_regroups_into_smaller_buckets_unless_the_user_chose_a_size(
    one_rank, options, expected
):
    """Each layer has 1 MiB. By default DDP's first bucket takes one layer, and a shrunken one takes two."""
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(7)))
    assert buckets_after_regrouping(DDP(model, **options)) == expected


def test_a_new_reducer_learns_a_static_graph_again(one_rank):
    ddp = DDP(nn.Linear(2, 2), static_graph=True)
    ddp(torch.ones(2)).sum().backward()
    assert ddp._static_graph_delay_allreduce_enqueued
    ddp_private.replace_reducer(ddp, ddp_private.reduced_parameters(ddp))
    ddp.register_comm_hook(None, add_ten)
    ddp.zero_grad()
    ddp(torch.ones(2)).sum().backward()
    assert ddp.module.bias.grad.tolist() == [11, 11]


def add_ten(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer() + 10)
    return future


def test_a_tensor_outside_the_graph_is_reduced_before_the_last_callback(one_rank):
    layer, outside, seen = nn.Linear(2, 2, bias=False), torch.zeros(3, requires_grad=True), []
    ddp = DDP(layer)
    reducer = ddp_private.replace_reducer(ddp, [outside])
    ddp_private.repeat_forward_preparation(ddp)

    def hook(state, bucket):
        ddp_private.after_reduction(lambda: seen.append(outside.grad.tolist()))
        return add_ten(state, bucket)

    def hand_over(weight):
        outside.grad = torch.arange(3.0)
        ddp_private.mark_gradient_ready(reducer, 0)

    ddp.register_comm_hook(None, hook)
    layer.weight.register_post_accumulate_grad_hook(hand_over)
    ddp(torch.ones(2)).sum().backward()
    assert seen == [[10, 11, 12]]


@pytest.mark.slow
def test_the_compiler_is_kept_out_of_a_function_without_being_loaded():
    source = """
        import sys, torch
        from sparsetensor.compat import ddp_private

        def is_compiled():
            return torch.compiler.is_compiling()

        kept_out = ddp_private.outside_compiled_code(is_compiled)
        print("torch._dynamo" in sys.modules)
        for function in (is_compiled, kept_out):
            print(torch.compile(lambda x: x + function(), backend="eager")(torch.tensor(0)).item())
    """
    assert run_python(source).split() == ["False", "1", "0"]


@pytest.mark.parametrize(("gradient", "overflowed"), [(1.0, False), (torch.inf, True)])
def test_grad_scaler_leaves_the_unscaling_to_the_optimizer(gradient, overflowed):
    seen = []

    class Recorder(ddp_private.UnscalingOptimizer):
        def step(self):
            seen.append((self._loss_scale(), self._scaler_found_overflow()))

    weight = nn.Parameter(torch.ones((), dtype=torch.float16))
    optimizer, scaler = Recorder([weight], {}), torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(weight.float() * gradient).backward()
    scaler.step(optimizer)
    optimizer.step()
    assert seen == [(8, overflowed), (1, False)] and weight.grad == 8 * gradient
