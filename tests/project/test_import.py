"""Importing the library leaves PyTorch as it was. `tests/pipeline/p2p/test_exits.py` checks the process."""

from tests.processes import run_python


def test_kernels_and_hooks_wait_for_the_first_packed_tensor():
    source = """
        import gc, sys, warnings
        import torch
        from torch.optim.optimizer import _foreach_supported_types, _global_optimizer_pre_hooks

        def torch_state():
            kernels = torch._C._dispatch_get_registrations_for_dispatch_key
            module_hooks = [one for key, one in vars(torch.nn.modules.module).items() if "_global_" in key]
            return {
                "kernels": set(kernels("PythonTLSSnapshot")),
                "impls": {name for name in torch.library._impls if not name.startswith("sparsetensor/")},
                "foreach": list(_foreach_supported_types),
                "module_hooks": repr(module_hooks),
                "step_hooks": len(_global_optimizer_pre_hooks),
                "python": [list(one) for one in (warnings.filters, sys.meta_path, gc.callbacks)],
            }

        def changed():
            return sorted(name for name, now in torch_state().items() if now != before[name])

        before = torch_state()
        import sparsetensor as st
        assert changed() == [], changed()
        with st.backend("torch"):
            packed = st.SparseTensor.from_dense(torch.ones(2), [True, False])
            assert changed() == ["foreach", "impls", "kernels"], changed()
            try:
                torch.ones(2).data = packed
            except RuntimeError as error:
                print(error)
    """
    assert "cannot take a SparseTensor" in run_python(source)
