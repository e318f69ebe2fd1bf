"""Settings and fixtures for all tests."""

import gc
import importlib.util
import os

import pytest
import torch

pytest_plugins = ["tests.untrained"]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when the kernels are first imported.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Tests of threading set their own count.

if importlib.util.find_spec("hypothesis"):  # Without it, `make gpu` still runs the other test files.
    from hypothesis import HealthCheck, Phase, settings

    _common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=10, derandomize=True, **_common)
    settings.register_profile("standard", max_examples=100, derandomize=True, **_common)
    settings.register_profile("thorough", max_examples=3000, **_common)
    settings.register_profile(
        "first-failure", settings.get_profile("standard"), phases=[Phase.explicit, Phase.generate]
    )

    def pytest_configure(config):
        settings.load_profile(config.getoption("hypothesis_profile") or "standard")


def pytest_collection_finish():
    gc.freeze()  # A test that collects garbage then skips all that has been imported.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def dense_copies(monkeypatch):
    """A list that gains an entry whenever anything is scattered or gathered."""
    from sparsetensor.tensor.ops.products import ProductPlan
    from sparsetensor.tensor.pattern import Pattern

    calls = []

    def counting(method, name):
        def counted(*args):
            calls.append(name)
            return method(*args)

        return counted

    for name in ("scatter", "gather"):
        monkeypatch.setattr(Pattern, name, counting(getattr(Pattern, name), name))
    monkeypatch.setattr(ProductPlan, "_dense", counting(ProductPlan._dense, "dense route"))
    return calls
