"""A tiny Llama that starts from its config in any parallel mode, with one interface for training it."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import sparsetensor as st
from sparsetensor.integrations.huggingface import parallelize, pipeline
from sparsetensor.pruning import EarlyBird, Gradual, RigL
from tests.reference import DEVICE

PRUNERS = {
    "gradual": lambda model: Gradual(model, 0.8, start=2, end=5, every=2, include="*"),
    "global": lambda model: Gradual(model, 0.8, end=5, every=3, budget="global", exclude="layers.0"),
    # At this sparsity and fraction, every pruned weight is among RigL's candidates, so nothing is truncated.
    "rigl": lambda model: RigL(model, 0.5, end=99, every=2, fraction=0.6, budget="uniform", include="*"),
    "set": lambda model: RigL(model, 0.8, end=6, every=2, regrow="random", include="*"),
    "early bird": lambda model: EarlyBird(
        model, 0.8, every=1, start=2, window=3, tolerance=0.9, average=0.5, include="*"
    ),
}


def config(**options):
    sizes = {"vocab_size": 23, "hidden_size": 12, "intermediate_size": 17, "num_hidden_layers": 2}
    return LlamaConfig(**sizes | {"num_attention_heads": 2, "tie_word_embeddings": True} | options)


def blank_model(dtype=torch.float64, **options):
    with torch.device("meta"):
        return LlamaForCausalLM(config(**options)).to(dtype)


class Job:
    """A model, its pruner and its optimizer on this rank.

    `mode` gives the sizes of a mesh's dimensions, among "hsdp", "fsdp", "ddp", "dp", "pp" and "tp". An empty
    mode means one process.
    """

    def __init__(
        self, mode, make_pruner=None, *, prunes_first=False, fsdp_options=None, dtype=torch.float64, **options
    ):
        torch.manual_seed(0)
        mesh = (
            init_device_mesh(DEVICE.type, tuple(mode.values()), mesh_dim_names=tuple(mode)) if mode else None
        )
        self.mode, self.pruner, self._options = mode, None, options | {"dtype": dtype}
        if "pp" in mode:
            self.model = pipeline(
                config(**options), dtype=dtype, mesh=mesh, microbatches=2, device=DEVICE.type
            )
        else:
            self.model = blank_model(**self._options)
            if prunes_first:
                self.pruner = make_pruner(st.distributed.materialize(self.model, device=DEVICE))
            if "tp" in mode:
                parallelize(self.model, mesh["tp"])
            if "fsdp" in mode:
                data_mesh = mesh[tuple(name for name in mode if name != "tp")]
                for module in (*self.model.model.layers, self.model):
                    st.distributed.fully_shard(module, mesh=data_mesh, **fsdp_options or {})
            st.distributed.materialize(self.model, device=DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-3)
        self.pruner = self.pruner or (make_pruner and make_pruner(self.model))
        self.wrapped = DistributedDataParallel(self.model) if "ddp" in mode else self.model
        if "ddp" in mode:
            st.distributed.register_comm_hook(self.wrapped)
        # This rank takes one of several equal parts of each batch.
        self.part, self.parts = 0, 1
        for name in mode.keys() & {"hsdp", "fsdp", "ddp"}:
            self.part, self.parts = (
                self.part * mode[name] + mesh.get_local_rank(name),
                self.parts * mode[name],
            )

    def backward(self, number):
        batch = torch.randint(23, (12, 6), generator=torch.Generator().manual_seed(number)).to(DEVICE)
        batch = batch.chunk(self.parts)[self.part]
        self.optimizer.zero_grad()
        if "pp" in self.mode:
            self.model.step(batch, batch)
        else:
            self.wrapped(batch, labels=batch).loss.backward()

    def train(self, steps):
        """Take the steps with these numbers, and return those after which the masks changed."""
        updates = []
        for number in steps:
            self.backward(number)
            self.optimizer.step()
            if self.pruner and self.pruner.step(self.optimizer):
                updates.append(number)
        return updates

    def whole(self, path):
        """Return the whole model's parameters, by way of a file."""
        if not self.mode:
            return dict(self.model.named_parameters())
        if "ddp" not in self.mode or dist.get_rank() == 0:
            st.save(self.model, path)
        dist.barrier()
        blank = st.distributed.materialize(blank_model(**self._options))
        parameters = dict(st.load(blank, path).named_parameters())
        dist.barrier()
        return parameters

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        st.save(self.model, folder / "model.safetensors")
        if "pp" in self.mode:
            self.model.save_optimizer(self.optimizer, folder / "optimizer.safetensors")
        dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder):
        st.load(self.model, folder / "model.safetensors")
        dcp.load(state := self._state(), checkpoint_id=folder)
        if "pp" in self.mode:
            self.model.load_optimizer(self.optimizer, folder / "optimizer.safetensors")
        else:
            set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"])
        self.pruner.load_state_dict(state["pruner"])

    def close(self):
        if "pp" in self.mode:
            self.model.close()

    def _state(self):
        state = {"pruner": self.pruner.state_dict()}
        if "pp" not in self.mode:
            state["optimizer"] = get_optimizer_state_dict(self.model, self.optimizer)
        return state


def masks(parameters):
    """Return the masks that prune anything. A sharded weight stays plain until it is pruned."""
    packed = {name: p for name, p in parameters.items() if isinstance(p, st.SparseTensor)}
    return {name: p.mask().tolist() for name, p in packed.items() if p.nnz < p.numel()}


def assert_same_model(ours, theirs, tolerance):
    """Assert equal masks, and weights within `tolerance`. A step moves a weight by about 0.005."""
    assert masks(ours) == masks(theirs)
    for name, parameter in theirs.items():
        difference = (ours[name].detach().to_dense().cpu() - parameter.detach().to_dense().cpu()).abs().max()
        assert difference <= tolerance, (name, difference)
