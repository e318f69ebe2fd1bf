"""Starting from a config or from the meta device, and saving, while no rank ever holds the whole model."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import GPT2Config, GPT2LMHeadModel

import sparsetensor as st
from sparsetensor.integrations.huggingface import pipeline, save_pretrained
from sparsetensor.pruning import RigL
from tests.distributed.modes import PRUNERS, Job, assert_same_model, blank_model
from tests.distributed.test_fsdp import run_sharded
from tests.distributed.test_mask_changes import label, run_in
from tests.processes import peak_increase
from tests.reference import DEVICE


def on_meta(build):
    with torch.device("meta"):
        return build()


def test_each_module_gets_its_own_initializer_and_keeps_its_parameters():
    model = on_meta(lambda: nn.Sequential(nn.Embedding(900, 64), nn.BatchNorm1d(64), nn.Linear(64, 900)))
    model[1].bias.requires_grad_(False)
    before = list(model.parameters())
    st.distributed.materialize(model)
    assert list(map(id, model.parameters())) == list(map(id, before)) and not model[1].bias.requires_grad
    assert model[0].weight.std().item() == pytest.approx(1, rel=0.05)
    assert model[2].weight.abs().max().item() == pytest.approx(1 / 8, rel=0.01)
    assert model[1].running_var.eq(1).all() and model[1].num_batches_tracked == 0


def test_a_transformers_model_is_initialized_as_its_constructor_does_it():
    """GPT-2 scales some layers from their parent module, and ties its head."""
    config = GPT2Config(vocab_size=300, n_embd=64, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=0)
    ours, theirs = (
        st.distributed.materialize(on_meta(lambda: GPT2LMHeadModel(config))),
        GPT2LMHeadModel(config),
    )
    assert ours.lm_head.weight is ours.transformer.wte.weight
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert one.norm().item() == pytest.approx(other.norm().item(), rel=0.1)
    assert not torch.equal(*(block.mlp.c_fc.weight for block in ours.transformer.h[:2]))
    llama = st.distributed.materialize(blank_model())
    assert torch.equal(
        llama.model.rotary_emb.inv_freq.float(), type(llama)(llama.config).model.rotary_emb.inv_freq
    )


def test_what_has_values_already_is_left_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    before = model[0].weight.clone()
    assert torch.equal(st.distributed.materialize(model)[0].weight, before) and model[1].weight.is_cpu


def test_a_tensor_that_nothing_initializes_is_named_and_init_can_fill_it():
    model = on_meta(lambda: nn.ParameterDict({"table": torch.empty(3, 3)}))
    with pytest.raises(ValueError, match="nothing initialized 'table'"):
        st.distributed.materialize(model)
    assert st.distributed.materialize(model, lambda module: module["table"].fill_(2))["table"].eq(2).all()


def _never_whole(rank, mode, folder):
    small = Job(mode, PRUNERS["set"])  # This loads the libraries and kernels.
    save_pretrained(small.model, folder / "small")
    small.close()
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 12}
    dense_bytes = 8 * blank_model(**sizes).num_parameters()
    starting = peak_increase(
        lambda: Job(mode, lambda model: RigL(model, 0.9, end=9, every=2), **sizes).close()
    )
    assert 0.45 * dense_bytes < starting < 0.75 * dense_bytes  # A rank's own part is half of the model.

    job = Job(mode, **sizes)
    assert peak_increase(lambda: st.save(job.model, folder / "dense.safetensors")) < 0.1 * dense_bytes
    assert peak_increase(lambda: save_pretrained(job.model, folder / "dense")) < 0.1 * dense_bytes
    alone = Job({}, **sizes).whole(None)
    loaded = st.load(st.distributed.materialize(blank_model(**sizes)), folder / "dense")
    assert_same_model(dict(loaded.named_parameters()), alone, 0)
    job.close()

    if "pp" in mode:
        torch.manual_seed(0)
        with_meta = pipeline(blank_model(**sizes))
        alone["lm_head.weight"] = alone["model.embed_tokens.weight"]
        assert all(torch.equal(p.cpu(), alone[name].cpu()) for name, p in with_meta.named_parameters())
        with_meta.close()


@pytest.mark.parametrize(
    "mode",
    [{"fsdp": 2}, *(pytest.param({name: 2}, marks=pytest.mark.slow) for name in ("pp", "tp"))],
    ids=label,
)
def test_no_rank_holds_the_whole_model_while_it_starts_or_saves(mode, tmp_path):
    run_in(mode, _never_whole, tmp_path)


def _seeded_differently(rank, folder):
    """The first layer is not tensor-parallel, so its own mesh reaches only half of the ranks."""

    def build():
        return on_meta(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))

    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(build(), mesh["tp"], {"1": st.distributed.ColwiseParallel()})
    torch.manual_seed(rank)
    st.distributed.materialize(st.distributed.fully_shard(model, mesh=mesh["dp"]))
    torch.manual_seed(0)
    for ours, theirs in zip(
        model.parameters(), st.distributed.materialize(build(), device=DEVICE).parameters()
    ):
        assert torch.equal(ours.full_tensor(), theirs)

    stock = parallelize_module(build().to_empty(device=DEVICE), mesh["tp"], {"1": ColwiseParallel()})
    for parameter in fully_shard(stock, mesh=mesh["dp"]).parameters():
        nn.init.constant_(parameter, 1 + mesh["dp"].get_local_rank())
    st.save(stock, folder / "stock")
    assert torch.equal(st.load(build(), folder / "stock")[1].weight, stock[1].weight.full_tensor().cpu())


def test_layers_on_different_meshes_start_from_one_seed_and_save(tmp_path):
    run_sharded(_seeded_differently, tmp_path, world=4)
