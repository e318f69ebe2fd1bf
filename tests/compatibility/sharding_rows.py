"""FSDP, tensor parallelism, distributed checkpoints and stock pipelining, on two ranks."""

import copy
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import sparsetensor as st
from tests.reference import (
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    assert_same_state,
    step,
    through_a_file,
    twins,
)

from .ranks import assert_still_trains, batch, calling, on_ranks, train
from .row import Row, Verdict, network

OUR_FSDP = Verdict.REFUSED, "sparsetensor.distributed.fully_shard"
WHOLE = StateDictOptions(full_state_dict=True)
FROM_RANK_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def mesh():
    return init_device_mesh("cpu", (2,))


def sharded(model):
    return st.distributed.fully_shard(model, mesh=mesh())


def stock_fsdp(model, reference, row):
    """Only the last layer is packed, so a refusal that came late would find the first one sharded."""
    model, reference = twins(network(), {"2.weight": model[2].weight.mask()})
    for shard in (
        partial(fully_shard, mesh=mesh()),
        partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
    ):
        with row.attempt(model):
            shard(model)
    assert_still_trains(model, reference)


def parallel_styles(model, reference, row):
    for style in (ColwiseParallel, RowwiseParallel, SequenceParallel):
        for source in (0, None):
            with row.attempt(model):
                parallelize_module(model, mesh(), {"0": style()}, src_data_rank=source)
    assert_still_trains(model, reference)


def replicated_module(model, reference, row):
    with row.attempt(model):
        distribute_module(model, mesh())
    assert_still_trains(model, reference)


def distributed_copy(model, reference, row):
    for placement in (Shard(0), Shard(1), Replicate()):
        for source in (0, None):
            spread = distribute_tensor(model[0].weight, mesh(), [placement], src_data_rank=source)
            assert_equal(spread.full_tensor(), reference.model[0].weight)
            with pytest.raises(RuntimeError, match="without its mask"):
                model[0].weight = torch.nn.Parameter(spread)
    assert_still_trains(model, reference)


def collectives_over_lists(model, reference, row):
    rank, results = dist.get_rank(), []
    for weight in (model[0].weight.detach(), reference.model[0].weight.detach()):
        gathered, scattered = [torch.zeros_like(weight) for _ in range(2)], torch.zeros_like(weight)
        dist.all_gather(gathered, weight + rank)
        dist.scatter(scattered, None if rank else [weight, -weight])
        rows, summed = torch.zeros(2, 8, 16, dtype=weight.dtype)
        dist.scatter(rows, None if rank else list(weight.chunk(2)))  # Only the list is packed.
        dist.reduce_scatter(summed, list(weight.chunk(2)))
        filled = [weight.clone() for _ in range(4)]
        dist.all_gather(filled[:2], weight.to_dense() * (rank + 2))
        dist.gather(weight.to_dense() * (rank + 4), None if rank else filled[2:])
        results.append(torch.cat([*gathered, scattered, rows, summed, *filled]))
    assert_equal(*results)


def save_pretrained(model, reference, row):
    from tests.integrations.language_models import language_model

    model, reference = twins(language_model("gpt2"))
    sharded(model)
    for offload in (False, True):
        state = get_model_state_dict(
            model, options=StateDictOptions(full_state_dict=True, cpu_offload=offload)
        )
        if state:  # With `cpu_offload`, only rank 0 has one.
            with pytest.raises(RuntimeError, match=row.way_out):
                model.save_pretrained("refused", state_dict=state)
    assert not list(Path("refused").glob("*.safetensors"))

    st.save(model, "packed")
    st.load(language_model("gpt2"), "packed").save_pretrained("dense")
    dist.barrier()
    assert_same_state(type(reference.model).from_pretrained("dense").cpu(), reference.model)


def assert_gathers_as(model, reference):
    st.save(model, "gathered")
    for ours, theirs in zip(st.load(network(), "gathered").parameters(), reference.model.parameters()):
        assert_close(ours, theirs, ulps=1024)
    dist.barrier()


def resume(model, reference, row, *, wrap, compare):
    """Train, resume from each kind of state dict in another model, and train on."""
    blank = copy.deepcopy(model)
    ddp, theirs = DDP(reference.model), reference.optimizer(adamw)
    train(ddp, theirs)
    step(ddp, theirs, batch(9))
    optimizer = adamw((model := wrap(model)).parameters())
    train(model, optimizer)
    for options in (WHOLE, FROM_RANK_0):
        weights, state = through_a_file(get_state_dict(model, optimizer, options=WHOLE))
        if options is FROM_RANK_0 and dist.get_rank():
            weights, state = {}, {}
        resumed = wrap(copy.deepcopy(blank))
        ours = adamw(resumed.parameters())
        # `set_state_dict` would skip a rank with empty dicts, and leave rank 0 waiting, in any model.
        set_model_state_dict(resumed, weights, options=options)
        set_optimizer_state_dict(resumed, ours, state, options=options)
        step(resumed, ours, batch(9))
        compare(resumed, reference)


def broadcast_under_a_narrower_mask(model, reference, row):
    """Rank 0 alone reads the checkpoint's masks. If it took them, the ranks would drift apart."""
    masks = {f"{index}.weight": model[index].weight.mask() for index in (0, 2)}
    pruned = st.sparsify(copy.deepcopy(model), {name: keep.triu() for name, keep in masks.items()})
    train(DDP(pruned), optimizer := adamw(pruned.parameters()))
    saved = through_a_file(get_state_dict(pruned, optimizer, options=WHOLE))
    weights, state = ({}, {}) if dist.get_rank() else saved
    ours = adamw(model.parameters())
    with row.attempt(model):
        set_model_state_dict(model, weights, options=FROM_RANK_0)
        set_optimizer_state_dict(model, ours, state, options=FROM_RANK_0)
        assert_equal(model[0].weight, pruned[0].weight)
        train(DDP(model), ours)
    for name, keep in masks.items():
        weight = model.get_parameter(name)
        dist.broadcast(first := weight.detach().to_dense(), 0)
        assert_equal(weight, first)
        assert torch.equal(weight.mask(), keep)


def whole_weights_into_shards(model, reference, row):
    doubled = {key: 2 * value for key, value in reference.model.state_dict().items()}
    packed = copy.deepcopy(model).state_dict()
    sharded(model)
    for state in (doubled, packed):
        with pytest.raises(st.MaskError, match=row.way_out):
            set_model_state_dict(model, dict(state), options=WHOLE)
    assert_gathers_as(model, reference)


def in_place_under_another_mask(model, reference, row):
    flipped = {f"{index}.weight": model[index].weight.mask().flip(0) for index in (0, 2)}
    other = sharded(st.sparsify(network(), flipped))
    dcp.async_save(sharded(model).state_dict(), checkpoint_id="state").result()
    dcp.load(model.state_dict(), checkpoint_id="state")
    assert_gathers_as(model, reference)
    with pytest.raises(dcp.CheckpointException, match=row.way_out):
        dcp.load(other.state_dict(), checkpoint_id="state")


def converted_formats(model, reference, row):
    rank = dist.get_rank()
    dcp.save(model.state_dict(), checkpoint_id="state")
    format_utils.dcp_to_torch_save("state", f"file{rank}")
    (loaded := network()).load_state_dict(torch.load(f"file{rank}"))
    assert_same_state(loaded, reference.model)

    torch.save(model.state_dict(), f"packed{rank}")
    format_utils.torch_save_to_dcp(f"packed{rank}", f"folder{rank}")
    dcp.load((loaded := twins(network())[0]).state_dict(), checkpoint_id=f"folder{rank}", no_dist=True)
    assert_same_state(loaded, model)


def pipelining(rank):
    import_module("tests.pipeline.stock_pipelining").train(rank)


def entry(action, check, *result, **options):
    return Row("torch.distributed", action, check, *result, **options)


ROWS = [
    entry("stock `fully_shard` and `FullyShardedDataParallel`", on_ranks(stock_fsdp), *OUR_FSDP),
    entry(
        "`parallelize_module` with PyTorch's styles, by column, row or sequence",
        on_ranks(parallel_styles),
        *OUR_FSDP,
        note="Or use [our styles](distributed.md#tensor-parallelism). Dense layers that come earlier in the "
        "plan are sharded by then",
    ),
    entry("`distribute_module`", on_ranks(replicated_module), *OUR_FSDP),
    entry(
        "`distribute_tensor`",
        on_ranks(distributed_copy),
        note="The result has the values and no mask, and assigning it in the parameter's place is refused",
    ),
    entry("`scatter`, `gather`, `all_gather` and `reduce_scatter`", on_ranks(collectives_over_lists)),
    entry("`pipelining`, with GPipe and 1F1B", calling(pipelining)),
    entry(
        "resuming DDP and its optimizer from full state dicts",
        on_ranks(resume, wrap=DDP, compare=assert_matches),
    ),
    entry(
        "resuming our `fully_shard` and its optimizer from full state dicts",
        on_ranks(resume, wrap=sharded, compare=assert_gathers_as),
    ),
    entry(
        "`broadcast_from_rank0` of a checkpoint that has narrower masks",
        on_ranks(broadcast_under_a_narrower_mask),
        Verdict.WARNS,
        "regrow",
        note="Masks do not travel, so every rank keeps its own. To take the checkpoint's, load it on each",
    ),
    entry(
        "`save_pretrained` of a full state dict after our `fully_shard`",
        on_ranks(save_pretrained),
        Verdict.REFUSED,
        "sparsetensor.save",
        slow=True,
    ),
    entry(
        "`set_model_state_dict` of whole weights after our `fully_shard`",
        on_ranks(whole_weights_into_shards),
        Verdict.REFUSED,
        "Load the checkpoint with sparsetensor.load",
    ),
    entry(
        "`checkpoint.load` of shards that were saved under another mask",
        on_ranks(in_place_under_another_mask),
        Verdict.REFUSED,
        "sparsetensor.load first",
        note="It loads in place, so some shards are overwritten by then",
    ),
    entry("`dcp_to_torch_save` and `torch_save_to_dcp`", on_ranks(converted_formats)),
]
