"""Numba's threads beside torch's. Each test needs an interpreter in which Numba has not started."""

import os
import textwrap

import pytest

from tests.processes import run_python

SETUP = """
import numba, torch, sparsetensor as st
from sparsetensor.backends.cpu import launch
torch.set_num_threads(2)
dense, mask = torch.randn(1000, 1000), torch.rand(1000, 1000) < 0.2
expected = (dense * mask).numpy()
def round_trip():
    return (st.SparseTensor.from_dense(dense, mask).numpy() == expected).all()
"""


def run(source, **environment):
    return run_python(SETUP + textwrap.dedent(source), **environment)


def test_kernels_follow_torchs_thread_count_and_change_no_ones():
    source = """
        assert round_trip()
        print(torch.get_num_threads(), numba.get_num_threads(), launch.thread_count(10**7))
        torch.set_num_threads(1)
        assert round_trip()
        print(torch.get_num_threads(), launch.thread_count(10**7))
    """
    assert run(source, NUMBA_NUM_THREADS="3").split() == ["2", "3", "2", "1", "1"]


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


def test_two_python_threads_share_the_workqueue_pool():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as pool:
            print(all(pool.map(lambda _: round_trip(), range(30))), numba.threading_layer())
    """
    assert run(source, NUMBA_THREADING_LAYER="workqueue").split() == ["True", "workqueue"]


def test_a_second_process_loads_kernels_from_disk(tmp_path):
    source = """
        import numpy as np
        from sparsetensor.backends.cpu.scatter import _scatter_kernel
        assert round_trip()
        print(_scatter_kernel(np.int32, np.int32).cache_hits, len(launch._all_parts.stats.cache_hits))
    """
    cold, warm = (run(source, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (cold.split(), warm.split()) == (["0", "0"], ["1", "1"])
