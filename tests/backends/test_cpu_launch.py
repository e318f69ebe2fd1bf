"""Running kernels on torch's threads, and caching them. Each test needs a new interpreter."""

import os
import textwrap

import pytest

from tests.processes import run_python

SETUP = """
import torch, sparsetensor as st
from sparsetensor.backends.cpu import launch
torch.set_num_threads(2)
dense, mask = torch.randn(1000, 1000), torch.rand(1000, 1000) < 0.2
expected = (dense * mask).numpy()
def round_trip():
    return (st.SparseTensor.from_dense(dense, mask).numpy() == expected).all()
"""


def run(source, **environment):
    return run_python(SETUP + textwrap.dedent(source), **environment)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux's list of threads")
def test_kernels_follow_torchs_thread_count_and_start_no_threads_of_their_own():
    source = """
        import os
        before = set(os.listdir("/proc/self/task"))
        assert round_trip()
        started = set(os.listdir("/proc/self/task")) - before
        print(torch.get_num_threads(), launch.thread_count(10**7), not started)
        torch.set_num_threads(1)
        assert round_trip()
        print(torch.get_num_threads(), launch.thread_count(10**7))
    """
    assert run(source).split() == ["2", "2", "True", "1", "1"]


def test_every_part_runs_if_torch_has_fewer_threads_than_parts():
    source = """
        launch.torch = type("Torch", (), {"get_num_threads": lambda: 7})
        print(launch.thread_count(10**6), round_trip())
    """
    assert run(source).split() == ["7", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_kernels():
    source = """
        import os
        tensor = st.SparseTensor.from_dense(dense, mask)
        tensor.to_dense()
        if (child := os.fork()) == 0:
            os._exit(0 if (tensor.numpy() == expected).all() else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run(source).strip() == "0"


def test_two_python_threads_run_kernels_at_once():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as pool:
            print(all(pool.map(lambda _: round_trip(), range(30))))
    """
    assert run(source).strip() == "True"


def cache_hits(folder, before=""):
    """Run the kernels with this cache, and return whether it held the scatter and the loop over parts."""
    source = f"""
        {before}
        import numpy as np
        from sparsetensor.backends.cpu.scatter import _scatter_kernel
        assert round_trip()
        print(_scatter_kernel(np.int32, np.int32).cache_hits, launch._run_parts().cache_hits)
    """
    return [int(hits) for hits in run(source, NUMBA_CACHE_DIR=str(folder)).split()]


@pytest.mark.slow
def test_cut_files_are_replaced_and_the_next_process_loads_kernels_from_disk(tmp_path):
    assert cache_hits(tmp_path) == [0, 0]
    (index,), (code,) = tmp_path.rglob("*_run_parts*.nbi"), tmp_path.rglob("*_scatter_kernel*.nbc")
    os.truncate(index, 0)
    os.truncate(code, code.stat().st_size // 2)
    assert cache_hits(tmp_path) == [0, 0]
    assert cache_hits(tmp_path) == [1, 1]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_kernels_run_when_the_cache_has_no_room(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert cache_hits(tmp_path, f"import sys; sys.dont_write_bytecode = True; {no_room}") == [0, 0]
    assert not list(tmp_path.rglob("*.nb*"))
