"""Every kind of CPU gets right results from its own instructions."""

import json

import pytest

from tests.backends.vector_paths import CPUS, can_run, environment
from tests.processes import run_python


@pytest.mark.slow
@pytest.mark.parametrize("cpu", CPUS)
def test_an_older_x86_cpu(cpu):
    if not can_run(cpu):
        pytest.skip(f"this CPU lacks instructions of {cpu}")
    source = """
        from sparsetensor.backends.cpu.features import PATH
        from tests.backends.vector_paths import check_kernels
        check_kernels()
        print(PATH.name)
    """
    assert run_python(source, **environment(cpu)).strip() == CPUS[cpu].path


@pytest.mark.slow
@pytest.mark.skipif(not can_run("haswell"), reason="on Arm, the other tests run this path")
def test_the_neon_path_compiles_to_vector_instructions(tmp_path):
    source = """
        import json
        from tests.backends.vector_paths import neon_assembly
        print(json.dumps(neon_assembly()))
    """
    kernels = json.loads(run_python(source, **environment("haswell"), NUMBA_CACHE_DIR=str(tmp_path)))
    assert len(kernels) == 6
    for name, assembly in kernels.items():
        assert name == "tiles" or "\ttbl\tv" in assembly, name
        assert name in ("scatter", "gather") or "\tfmla\tv" in assembly, name
