"""What other platforms lack: torch.distributed, POSIX calls, and float64 on Apple's GPUs."""

import tomllib

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import sparsetensor as st
from tests.processes import ROOT, run_python
from tests.reference import step


def test_training_needs_neither_torch_distributed_nor_posix(tmp_path):
    source = f"""
        import os, signal, sys, types

        class WithoutC10d:
            def find_spec(self, name, *details):
                if name == "torch.distributed":  # It looks for these names, which such a build lacks.
                    for name in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                        vars(sys.modules["torch._C"]).pop(name, None)

        sys.meta_path.insert(0, WithoutC10d())
        import torch

        assert not torch.distributed.is_available()
        # The C++ of this build looks for DTensor in every op on a subclass, and that of the other does not.
        sys.modules["torch.distributed.tensor"] = types.SimpleNamespace(DTensor=type("DTensor", (), {{}}))
        torch.optim.SGD([torch.ones(1)]).step()  # What torch imports for this is not under test.
        for name in "fork register_at_fork sched_yield sched_getaffinity getuid sysconf uname killpg".split():
            vars(os).pop(name, None)
        for name in "SIGKILL SIGHUP SIGALRM SIGPIPE alarm".split():
            vars(signal).pop(name, None)
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
        from sparsetensor import *

        with backend("torch"):
            model = torch.nn.Linear(8, 8)
            pruner = pruning.RigL(model, 0.75, end=3, every=1)
            optimizer, start = optim.HostOffload(model.parameters(), torch.optim.AdamW), model.weight.values()
            for _ in range(3):
                model(torch.randn(4, 8)).square().sum().backward()
                optimizer.step()
                pruner.step(optimizer)
            assert not torch.equal(model.weight.values(), start)
            batches = list(torch.randn(9, 4, 8))
            distill(model, torch.nn.Linear(8, 8), batches, held_out=batches, progress=False)
            save(model, path := {str(tmp_path / "model.safetensors")!r})
            print(summary(load(torch.nn.Linear(8, 8), path)).nnz)
        try:
            distributed.register_comm_hook(model)
        except ImportError as error:
            print(error)
    """
    kept, error = run_python(source).splitlines()
    assert kept == "24" and "register_comm_hook needs torch.distributed" in error


def test_triton_is_left_to_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not [name for name in project["dependencies"] if "triton" in name]


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if st.SparseTensor in types:
            with self:  # So that the ops inside a rule are seen too.
                return st.SparseTensor.__torch_dispatch__(op, types, args, kwargs)
        result = op(*args, **(kwargs or {}))
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in _pytree.tree_leaves(result)], op
        return result


def test_a_float32_model_never_needs_float64(tmp_path, monkeypatch):
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)  # The mode is no tracer.
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)), torch.randn(4, 8)
    with st.backend("torch"), WithoutFloat64():
        for score in ("magnitude", "batchnorm"):
            st.pruning.EarlyBird(model, 0.5, score=score).step()
        st.pruning.n_of_m(model)
        st.pruning.snip(model, 0.5, [x], lambda model, x: model(x).square().sum())
        st.sparsify(model, st.pruning.wanda(model, 0.25, [x]))
        optimizer = torch.optim.AdamW(model.parameters())
        for pruner in (st.pruning.Gradual(model, 0.5, end=1), st.pruning.RigL(model, end=2, every=1)):
            step(model, optimizer, x, lambda parameters: nn.utils.clip_grad_norm_(parameters, 1))
            assert pruner.step(optimizer)
        st.save(model, tmp_path / "model.safetensors")
        assert (st.load(model, tmp_path / "model.safetensors")[0].weight + 1).sum().dtype == torch.float32
