"""DeepSpeed's engine at each ZeRO stage, on two ranks."""

import copy
import os

import torch

from tests.reference import adamw, assert_matches, assert_same_state, assert_state_packed, twins

from .ranks import batch, on_own_ranks
from .row import Row, Verdict, network


def engine_for(model, optimizer, stage, **options):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # The ranks use gloo, so nothing need be compiled.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"train_micro_batch_size_per_gpu": 5, "zero_optimization": {"stage": stage}, **options}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine):
    for number in range(4):
        engine.backward((engine(batch(number, engine.module[0].weight.dtype)) - 0.5).square().mean())
        engine.step()


def without_zero(model, reference, row):
    for dtype in (torch.float32, torch.bfloat16):
        options = {"gradient_clipping": 0.1, "gradient_accumulation_steps": 2}
        options["bf16"] = {"enabled": dtype is torch.bfloat16}
        model, reference = twins(network().to(dtype))
        blank = copy.deepcopy(model)
        engine = engine_for(model, optimizer := adamw(model.parameters()), 0, **options)
        train(engine)
        train(engine_for(reference.model, reference.optimizer(adamw), 0, **options))
        assert_matches(model, reference, ulps=16)
        assert assert_state_packed(optimizer) == 2

        engine.save_checkpoint(str(dtype))
        resumed = engine_for(blank, adamw(blank.parameters()), 0, **options)
        resumed.load_checkpoint(str(dtype))
        train(engine)
        train(resumed)
        assert_same_state(blank, model)


def flat_stages(model, reference, row):
    """Only the last layer is packed, so DeepSpeed has moved the first one by the time of the refusal."""
    for stage in (1, 2):
        model = twins(network().float(), {"2.weight": model[2].weight.mask()})[0]
        with row.attempt(model):
            engine_for(model, adamw(model.parameters()), stage)


def partitioning_stage(model, reference, row):
    model.float()
    with row.attempt(model):
        engine_for(model, adamw(model.parameters()), 3)


def entry(action, check, *result, **options):
    return Row("DeepSpeed", action, on_own_ranks(check), *result, needs="deepspeed", **options)


OUR_FSDP = Verdict.REFUSED, "sparsetensor.distributed.fully_shard"
ROWS = [
    entry("no ZeRO, in float32 or bfloat16, with clipping, accumulation and a resume", without_zero),
    entry(
        "ZeRO stages 1 and 2",
        flat_stages,
        *OUR_FSDP,
        note="DeepSpeed has hooked the model by then, so build it again",
    ),
    entry(
        "ZeRO stage 3",
        partitioning_stage,
        *OUR_FSDP,
        note="Dense parameters that come earlier are partitioned by then, so build the model again",
    ),
]
