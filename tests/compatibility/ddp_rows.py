"""Stock DDP, its options and hooks, and the optimizers of `torch.distributed`, on two ranks."""

from functools import partial
from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.reference import assert_matches, sgd, step

from .ranks import assert_still_trains, batch, calling, on_ranks, train
from .row import Row, Verdict, inputs


def both(model, reference, row, *, run):
    """Call `run(model, masking)` for both. `masking` makes the reference's optimizer mask its weights."""
    with row.attempt(model):
        run(model, lambda optimizer: optimizer)
    run(reference.model, partial(_masking, reference))
    assert_matches(model, reference)


def _masking(reference, optimizer):
    optimizer.register_step_post_hook(lambda *_: reference.mask_weights())
    return optimizer


def with_options(model, masking):
    for options in ("gradient_as_bucket_view", "static_graph", "find_unused_parameters"):
        train(DDP(model, **{options: True}), masking(sgd(model.parameters())))


def delayed_all_reduce(model, reference, row):
    """DDP's buffer for these gradients is always float32."""
    delayed = [("2.weight", model.float()[2].weight)]
    ddp = DDP(model, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=model[0].bias)
    with row.attempt(model):
        ddp(batch(0, torch.float32))


def with_16_bit_hooks(model, masking):
    ddp = DDP(model)
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(ddp, masking(sgd(model.parameters())))


def with_power_sgd(model, masking, **options):
    ddp = DDP(model, **options)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = masking(sgd(model.parameters()))
    for weight in (model[0].weight, model[2].weight):
        if type(weight) is torch.nn.Parameter:  # The hook's result is a gradient that arrives, so is masked.
            optimizer.register_step_pre_hook(partial(_mask_gradient, weight, weight != 0))
    train(ddp, optimizer)


def _mask_gradient(weight, keep, *_):
    weight.grad.mul_(keep)


def with_local_sgd(model, masking):
    from torch.distributed.optim import PostLocalSGDOptimizer

    ddp = DDP(model)
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1)
    ddp.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = PeriodicModelAverager(period=2, warmup_steps=1)
    train(ddp, PostLocalSGDOptimizer(masking(sgd(model.parameters())), averager), steps=5)


def with_averaging(model, masking):
    optimizer, averager = masking(sgd(model.parameters())), PeriodicModelAverager(period=1)
    for number in range(4):
        # At first the ranks agree, so the average changes no value.
        step(model, optimizer, batch(number) if number else inputs())
        averager.average_parameters(model.parameters())


def with_fused_optimizer(model, masking):
    ddp = DDP(model)
    ddp._register_fused_optim(torch.optim.Adam, 0.01, eps=1e-3)
    _backward_only(ddp)


def with_optimizer_in_backward(model, masking):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {"lr": 0.01, "eps": 1e-3})
    _backward_only(model)


def _backward_only(ddp):
    for number in range(4):
        ddp.zero_grad()
        ddp(batch(number)).square().mean().backward()


def with_replicate(model, masking):
    from torch.distributed._composable import replicate

    train(replicate(model), masking(sgd(model.parameters())))


def zero(model, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01, eps=1e-3, **options)


def with_zero(model, masking):
    train(DDP(model), masking(zero(model)))


def with_join(model, masking):
    ddp, optimizer = DDP(model), zero(model)
    with Join([ddp, optimizer]):
        train(ddp, optimizer, steps=2 + 2 * dist.get_rank())


def zero_with_bucket_views(model, reference, row):
    with row.attempt(model):
        zero(model, parameters_as_bucket_view=True)
    assert_still_trains(model, reference)


def resume_zero(rank):
    import_module("tests.tensor.guards.test_resuming").resume_sharded_state(rank)


def works(action, run, note=""):
    return Row("torch.distributed", action, on_ranks(both, run=run), note=note)


def averages(action, run):
    check, note = on_ranks(both, run=run), "The copy is all that averaging needs, so the result is right"
    return Row("torch.distributed", action, check, Verdict.WARNS, "It took a copy", note)


ROWS = [
    works("DDP's `gradient_as_bucket_view`, `static_graph` and `find_unused_parameters`", with_options),
    Row(
        "torch.distributed",
        "a packed weight in DDP's `delay_all_reduce_named_params`",
        on_ranks(delayed_all_reduce),
        Verdict.REFUSED,
        "Turn off the option",
    ),
    works("DDP's `fp16_compress_hook`", with_16_bit_hooks),
    works("DDP's PowerSGD hook", with_power_sgd, "Its approximate gradient is masked"),
    works(
        "DDP's PowerSGD hook with `gradient_as_bucket_view`",
        partial(with_power_sgd, gradient_as_bucket_view=True),
    ),
    averages("post-local SGD", with_local_sgd),
    averages("`PeriodicModelAverager`", with_averaging),
    works("DDP's `_register_fused_optim`", with_fused_optimizer),
    works("`_apply_optimizer_in_backward`", with_optimizer_in_backward),
    works("the composable `replicate`", with_replicate),
    works("`ZeroRedundancyOptimizer`", with_zero),
    works("`Join` over DDP and `ZeroRedundancyOptimizer`", with_join),
    Row("torch.distributed", "resuming a `ZeroRedundancyOptimizer`", calling(resume_zero)),
    Row(
        "torch.distributed",
        "`ZeroRedundancyOptimizer(parameters_as_bucket_view=True)`",
        on_ranks(zero_with_bucket_views),
        Verdict.REFUSED,
        "Turn off the option",
    ),
]
