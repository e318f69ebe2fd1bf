"""FSDP2 over packed values, on real ranks, against one process on the joined batch."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp import fully_shard as stock_fully_shard

import sparsetensor as st
from examples.byte_gpt import GPT
from sparsetensor.distributed import fully_shard
from tests import architectures
from tests.processes import run_ranks, tcp_bytes_received
from tests.reference import DEVICE, Reference, assert_close, masks_of, random_mask, step, twins


def can_shard(world):
    """Return whether this many ranks can shard a model. They use NCCL on GPUs, so each needs its own."""
    return DEVICE.type != "cuda" or torch.cuda.device_count() >= world


def run_sharded(function, *args, world=2):
    if not can_shard(world):
        pytest.skip(f"needs {world} GPUs, or none")
    run_ranks(function, *args, world=world)


def by_ndim(parameters):
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "weight_decay": decays}
        for decays in (1, 0)
    ]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)


def clip(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.01)


def train(model, optimizer, make_inputs, steps, sharded=True, world=None):
    world = world or dist.get_world_size()
    for number in steps:
        torch.manual_seed(number)
        batch = torch.cat([make_inputs() for _ in range(12)])
        step(model, optimizer, batch.chunk(world)[dist.get_rank()] if sharded else batch, clip)


def assert_saves_as(model, reference, path, blank):
    """Assert that the sharded model's file, loaded into `blank`, has the reference's masks and weights."""
    st.save(model, path)
    loaded = st.load(blank, path)
    assert list(masks_of(loaded).values()) == [
        reference.masks[p].tolist() for p in reference.model.parameters() if p in reference.masks
    ]
    for ours, theirs in zip(loaded.parameters(), reference.model.parameters(), strict=True):
        assert_close(ours, theirs, ulps=1024)
    dist.barrier()


def _matches(rank, folder):
    for name in ("linear", "conv", "attention", "tied", "experts"):
        torch.manual_seed(0)
        model, make_inputs = architectures.build(name)
        blank, mask = copy.deepcopy(model), random_mask(model)
        if name == "linear":  # So few that some shards are empty.
            mask["2.weight"] = torch.arange(21).view(3, 7) == 4
        if name == "conv":
            mask |= {"2.weight": torch.zeros(4, 4, 1, 1), "3.weight": torch.ones(4, 1, 2, 2)}
            model[2].requires_grad_(False)
        model, reference = twins(model, mask)
        names = [(key, p.ndim) for key, p in model.named_parameters()]
        for child in [model.mix] if name == "tied" else list(model.children())[::2]:
            fully_shard(child)
        assert fully_shard(model) is model and [(key, p.ndim) for key, p in model.named_parameters()] == names
        train(model, by_ndim(model.parameters()), make_inputs, range(3))
        train(reference.model, reference.optimizer(by_ndim), make_inputs, range(3), sharded=False)
        assert_saves_as(model, reference, folder / "model.safetensors", blank)


@pytest.mark.equivalence
@pytest.mark.parametrize("world", [2, 3, 4] if can_shard(2) else [1])
def test_ranks_match_one_process(world, tmp_path):
    run_sharded(_matches, tmp_path, world=world)


def _options(rank, folder):
    """Shard a list of modules, on a 2-D mesh, with an activation checkpoint, accumulation and bfloat16."""
    model, make_inputs = architectures.build("tied")
    blank = copy.deepcopy(model)
    model, reference = twins(model)
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    model.mix = fully_shard(checkpoint_wrapper(model.mix), mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    train(model, by_ndim(model.parameters()), make_inputs, range(2))
    train(reference.model, reference.optimizer(by_ndim), make_inputs, range(2), sharded=False)
    assert_saves_as(model, reference, folder / "model.safetensors", blank)

    model, make_inputs = architectures.build("linear", dtype=torch.float32)
    model, reference = twins(model)
    fully_shard(
        [model[0], model[2]], mp_policy=(policy := MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    )
    fully_shard(model, mp_policy=policy)
    batches = [[make_inputs() for _ in range(4)] for _ in range(2)]
    for number, shards in enumerate(batches):
        model.set_requires_gradient_sync(number == 1)
        output = model(shards[rank])
        output.sum().backward()
    reference.model.bfloat16()(torch.cat([s for shards in batches for s in shards]).bfloat16()).sum().div(
        4
    ).backward()
    grad, expected = model[0].weight.grad.full_tensor(), reference.model[0].weight
    assert (output.dtype, grad.dtype) == (torch.bfloat16, torch.float32) and grad[-1] == 0
    assert_close(grad[:-1, 0].bfloat16(), expected.grad[reference.masks[expected]], ulps=2)


@pytest.mark.equivalence
def test_options(tmp_path):
    run_sharded(_options, tmp_path, world=4)


def _resume(rank, folder, first):
    torch.manual_seed(0)
    blank, make_inputs = architectures.build("tied")
    model, reference = twins(copy.deepcopy(blank))
    if not first:
        with torch.device("meta"):
            model = architectures.build("tied", device="meta")[0]
        st.load(model, folder / "model.safetensors", device=DEVICE)
    optimizer = by_ndim(fully_shard(model).parameters())
    if first:
        train(model, optimizer, make_inputs, range(2))
        st.save(model, folder / "model.safetensors")
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder / "state")
        return

    def restore(model, optimizer):
        state = dict(zip("mo", get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder / "state")
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])

    restore(model, optimizer)
    train(model, optimizer, make_inputs, range(2, 4))
    train(reference.model, reference.optimizer(by_ndim), make_inputs, range(4), sharded=False)
    assert_saves_as(model, reference, folder / "end.safetensors", copy.deepcopy(blank))
    flipped = {name: keep.flip(0) for name, keep in zip(("embed", "mix"), reference.masks.values())}
    other = fully_shard(st.sparsify(blank, flipped))
    with pytest.raises(dcp.CheckpointException, match=r"'embed\.weight' under another mask"):
        restore(other, by_ndim(other.parameters()))


@pytest.mark.equivalence
def test_a_checkpoint_resumes_from_the_meta_device_on_other_rank_counts(tmp_path):
    for world in (2, 3, 1):
        run_sharded(_resume, tmp_path, world == 2, world=world)


def _layer_by_layer(rank, folder):
    """Build from the meta device with no checkpoint, so that only one layer is ever dense."""
    whole, make_inputs = architectures.build("linear")
    reference = Reference(whole, mask := random_mask(whole))
    with torch.device("meta"):
        model = architectures.build("linear", device="meta")[0]
    for index in (0, 2):
        model[index].to_empty(device=DEVICE).load_state_dict(whole[index].state_dict())
        fully_shard(st.sparsify(model[index], {"weight": mask[f"{index}.weight"]}))
    fully_shard(model)
    train(model, by_ndim(model.parameters()), make_inputs, range(2))
    train(reference.model, reference.optimizer(by_ndim), make_inputs, range(2), sharded=False)
    assert_saves_as(model, reference, folder / "model.safetensors", whole)
    nn.init.ones_(model[0].weight)
    assert model[0](torch.ones(6).to(DEVICE, torch.float64)).sum().item() == pytest.approx(
        mask["0.weight"].sum().item() + whole[0].bias.sum().item()
    )


@pytest.mark.equivalence
def test_a_model_is_built_a_layer_at_a_time(tmp_path):
    run_sharded(_layer_by_layer, tmp_path)


def _errors(rank, folder):
    layer = st.sparsify(nn.Linear(3, 3), {"weight": torch.eye(3).roll(rank, 0)})
    with pytest.raises(st.MaskError, match="'weight' has a different mask on rank 1"):
        fully_shard(layer)
    with pytest.raises(TypeError, match="resharding"):
        fully_shard(layer, resharding=True)
    with pytest.raises(NotImplementedError, match="LSTM"):
        fully_shard(twins(architectures.build("lstm")[0])[0])
    assert layer.weight.nnz == 3
    layer = fully_shard(st.sparsify(layer, {"weight": torch.ones(3, 3).tril()}))
    st.save(layer, folder / "layer")
    for attempt in (
        st.densify,
        st.distributed.register_comm_hook,
        lambda model: st.pruning.wanda(model, 0.5, [torch.ones(1, 3)]),
    ):
        with pytest.raises(RuntimeError, match="after fully_shard"):
            attempt(layer)
    with pytest.raises(RuntimeError if rank else FileNotFoundError):
        st.save(layer, folder / "absent" / "layer")


def test_misuse_is_explained_on_every_rank(tmp_path):
    run_sharded(_errors, tmp_path)


def _traffic(rank):
    received = []
    for shard in (stock_fully_shard, fully_shard):
        model = GPT(blocks=2, width=256, heads=4, context=16)
        if shard is fully_shard:
            st.sparsify(model, random_mask(model, 0.1))
        for module in (*model.blocks, model):
            shard(module, mesh=init_device_mesh("cpu", (2,)))
        for _ in range(2):
            dist.barrier()
            before = tcp_bytes_received()
            dist.barrier()
            st.fallbacks(reset=True)
            model(torch.randint(256, (2, 17))).backward()
            after = tcp_bytes_received()
        received.append(after - before)
    assert 0.1 * received[0] < received[1] <= 0.12 * received[0] and st.fallbacks().rows == ()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket counters")
def test_the_link_carries_only_kept_values():
    run_ranks(_traffic)


def _summarised_and_compiled(rank):
    layer = st.sparsify(
        nn.Linear(100, 100, bias=False), {"weight": torch.arange(10_000).view(100, 100) < 999}
    )
    optimizer = torch.optim.Adam(fully_shard(layer.to(DEVICE)).parameters())
    step(layer, optimizer, torch.randn(2, 100, device=DEVICE))
    (row,) = st.summary(layer, optimizer).rows
    assert (row.shape, row.nnz, row.dense_bytes) == ((100, 100), 999, 16 * 5000 + 4)
    assert 0 <= row.packed_bytes - (16 * 500 + 10_000 // 8) < 2000

    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    fully_shard(model[0]).compile(backend="aot_eager")
    fully_shard(model).compile(backend="aot_eager")
    train(model, by_ndim(model.parameters()), make_inputs, range(3))
    train(reference.model, reference.optimizer(by_ndim), make_inputs, range(3), sharded=False)
    inputs = make_inputs()
    assert_close(model(inputs), reference.model(inputs), ulps=1024)


@pytest.mark.equivalence
def test_summary_and_torch_compile():
    run_sharded(_summarised_and_compiled)


def _optimizers_that_sharding_has_made_wrong(rank):
    model, make_inputs = architectures.build("linear")
    model, _ = twins(model, {"0.weight": torch.rand(7, 6) < 0.5})
    early = torch.optim.SGD(model.parameters())
    fully_shard(model)
    with pytest.raises(RuntimeError, match=r"fully_shard has replaced.*make it after sharding"):
        step(model, early, make_inputs())
    optimizer = torch.optim.Adafactor([model[0].bias])
    optimizer.param_groups[0]["params"][0].grad = None
    optimizer.step()  # It holds nothing packed yet.
    optimizer.add_param_group({"params": [dict(model.named_parameters())["0.weight"]]})
    with pytest.raises(ValueError, match=r"Adafactor.*fully_shard would change its results"):
        optimizer.step()

    class Scaled(torch.optim.SGD):
        def __init__(self, parameters, factor):
            super().__init__(parameters, lr=factor / 10)

    with pytest.raises(ValueError, match="OnValues"):
        step(model, Scaled(model.parameters(), 1), make_inputs())
    before = model[2].weight.full_tensor()
    step(model, st.optim.OnValues(model.parameters(), Scaled, factor=1), make_inputs())
    assert not torch.equal(model[2].weight.full_tensor(), before)


def test_an_optimizer_that_sharding_has_made_wrong_is_refused():
    run_sharded(_optimizers_that_sharding_has_made_wrong)
