"""Which backend serves a device, by default and inside a `backend` block."""

import threading

import pytest
import torch

import sparsetensor as st
from sparsetensor.backends import backend_for, cpu, torch_backend
from tests.processes import run_python

CPU = torch.device("cpu")


def test_the_default_follows_the_device():
    assert backend_for(CPU) is cpu
    assert backend_for(torch.device("mps")) is torch_backend


def test_a_forced_backend_nests_stays_in_its_thread_and_ends_with_its_block():
    seen = []
    with pytest.raises(KeyError), st.backend("torch"):
        with st.backend("cpu"):
            assert backend_for(CPU) is cpu
        thread = threading.Thread(target=lambda: seen.append(backend_for(CPU)))
        thread.start()
        thread.join()
        assert backend_for(CPU) is torch_backend
        raise KeyError
    assert seen == [cpu]
    assert backend_for(CPU) is cpu


def test_a_wrong_backend_is_explained():
    with pytest.raises(ValueError, match="unknown backend 'cuda'"), st.backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="cannot run on cuda"), st.backend("cpu"):
        backend_for(torch.device("cuda"))


def test_triton_on_cpu_tensors_names_the_interpreter():
    pytest.importorskip("triton")
    source = """
        import torch, sparsetensor as st
        with st.backend("triton"):
            try:
                st.SparseTensor.from_dense(torch.ones(4), torch.arange(4) > 1)
            except RuntimeError as error:
                print(error)
    """
    assert "TRITON_INTERPRET=1" in run_python(source, TRITON_INTERPRET=None)


def test_without_a_c_compiler_a_gpu_gets_plain_torch_and_one_warning(tmp_path):
    pytest.importorskip("triton")
    source = """
        import warnings, torch, triton, sparsetensor as st
        from triton.backends.nvidia import driver
        from sparsetensor.backends import backend_for, selection, torch_backend

        # NVIDIA's real driver builds its C module before it asks for a GPU.
        driver.CudaDriver.is_active = staticmethod(lambda: True)
        driver.library_dirs = lambda: []
        selection._DEFAULTS["cpu"] = selection.BackendName.TRITON
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                print(st.SparseTensor.from_dense(torch.ones(4), torch.arange(4) > 1).tolist())
        assert backend_for(torch.device("cpu")) is torch_backend
        (warning,) = caught
        print(warning.message)
    """
    empty = str(tmp_path)
    printed = run_python(source, TRITON_INTERPRET=None, CC=None, PATH=empty, TRITON_CACHE_DIR=empty)
    assert "[0.0, 0.0, 1.0, 1.0]" in printed
    assert "'torch' backend" in printed and "Failed to find C compiler" in printed


def test_plain_torch_serves_where_triton_and_numba_are_missing():
    source = """
        import sys
        sys.modules["triton"] = sys.modules["numba"] = None
        import torch, sparsetensor as st
        from sparsetensor.backends import backend_for, torch_backend
        assert backend_for(torch.device("cuda")) is backend_for(torch.device("cpu")) is torch_backend
        print(st.SparseTensor.from_dense(torch.ones(4), torch.arange(4) > 1).tolist())
        try:
            st.backend("triton").__enter__()
        except RuntimeError as error:
            print(error)
    """
    printed = run_python(source)
    assert "[0.0, 0.0, 1.0, 1.0]" in printed
    assert "needs triton" in printed
