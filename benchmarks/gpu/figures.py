"""The GPU benchmarks: the figures that have targets, and the fused route against the dense one.

Kernels are replayed from CUDA graphs, over inputs that outgrow the cache. Steps are timed by device events,
without a graph. On a CPU the same code runs on tiny sizes, as a rehearsal.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch

import sparsetensor as st
from sparsetensor.backends import Matrix
from sparsetensor.backends.interface import ProductKind
from sparsetensor.backends.routes import product_kernels
from sparsetensor.backends.selection import BackendName
from sparsetensor.files.atomic import replacing
from sparsetensor.selfcheck import stopwatch
from sparsetensor.selfcheck.cases import dtype_name
from sparsetensor.selfcheck.products import Orientation, kernels_route
from sparsetensor.selfcheck.stopwatch import Calls
from sparsetensor.selfcheck.target import Target, choose_device, targeting
from sparsetensor.selfcheck.timings import TINY, Sizes, Weights, sizes_for
from sparsetensor.tensor import raw

from .. import workloads
from ..table import Row, Table, formatted, ratio
from ..timing import Timing

# By sparsity, how many times as fast as the vendor's one token's product should be.
PRODUCT_TARGETS = {0.5: 1.2, 0.7: 1.7, 0.9: 3.0}
# The least share of a copy's bandwidth for a scatter, and the most time for a step over dense's.
SCATTER_TARGET, STEP_TARGET = 0.8, 1.05
TOKENS = (1, 2, 4, 8, 16, 32, 64)
TITLES = {
    "product": "One token's product by the fused kernel, against the vendor's",
    "scatter": "Scatter, against a copy of the dense weight",
    "step": "A training step under bfloat16 autocast, against dense",
    "over-dense-route": "Speed of the fused route over the dense route, by tokens; the default is bold",
    "over-vendor": "Speed of the fused route over the vendor's product with a dense weight, by tokens",
}

# The name of a table, and its next row.
NamedRow = tuple[str, Row]


def _compare(variants: dict[str, Calls], target: Target, sizes: Sizes, *, in_graphs: bool) -> list[Timing]:
    samples = stopwatch.compare(variants, target.device, rounds=sizes.rounds, in_graphs=in_graphs)
    return [Timing(seconds) for seconds in samples.values()]


def _weight_name(sizes: Sizes, dtype: torch.dtype) -> str:
    return "{} x {}, {}".format(*sizes.shape, dtype_name(dtype))


def _met(condition: bool) -> str:
    return "yes" if condition else "**no**"


@torch.no_grad()
def _one_token(target: Target, sizes: Sizes) -> Iterator[NamedRow]:
    for sparsity, wanted in PRODUCT_TARGETS.items():
        calls = Weights(sizes, sparsity, torch.bfloat16, target.device).products(Orientation.LINEAR, tokens=1)
        with kernels_route(target):
            ours, vendors = _compare(calls, target, sizes, in_graphs=True)
        in_a_row = {name: [*each] * 8 for name, each in calls.items()}
        eager_ours, eager_vendors = _compare(in_a_row, target, sizes, in_graphs=False)
        row: Row = {
            "Weight": _weight_name(sizes, torch.bfloat16),
            "Sparsity": f"{sparsity:.0%}",
            "Fused": ours,
            "Vendor's": vendors,
            "Speed-up": ratio(vendors.over(ours)),
            "Target": ratio(wanted),
            "Met": _met(vendors.over(ours) >= wanted),
            "By the default route, without a graph": ratio(eager_vendors.over(eager_ours)),
        }
        yield "product", row


def _scatters(target: Target, sizes: Sizes) -> Iterator[NamedRow]:
    for dtype, sparsity in product((torch.bfloat16, torch.float32), (0.5, 0.9, 0.99)):
        weights = Weights(sizes, sparsity, dtype, target.device)
        scatter, copy = _compare(weights.scatters_and_copies(), target, sizes, in_graphs=True)
        share = weights.scatter_over_copy_bytes * copy.over(scatter)
        row: Row = {
            "Weight": _weight_name(sizes, dtype),
            "Sparsity": f"{sparsity:.0%}",
            "Scatter": scatter,
            "Copy": copy,
            "Of its bandwidth": formatted("{:.0%}", share),
            "Target": formatted("{:.0%}", SCATTER_TARGET),
            "Met": _met(share >= SCATTER_TARGET),
        }
        yield "scatter", row


def _steps(target: Target, sizes: Sizes) -> Iterator[NamedRow]:
    """Time GPTs of growing width. In a narrow one the host's time counts most."""
    for width, sparsity in product((64,) if sizes is TINY else (768, 2048, 4096), (0.5, 0.9)):
        blocks = 1 if sizes is TINY else 4
        workload = workloads.gpt(blocks=blocks, width=width, heads=width // 64)
        steps: dict[str, Calls] = {
            weights.name: [workloads.Step(workload, weights, sparsity, autocast=True)] * 4
            for weights in (workloads.Weights.PACKED, workloads.Weights.DENSE)
        }
        ours, dense = _compare(steps, target, sizes, in_graphs=False)
        del steps, workload
        row: Row = {
            "Model": f"GPT, depth {blocks}, width {width}, {128 * workloads.SEQUENCES:,} tokens",
            "Sparsity": f"{sparsity:.0%}",
            "Packed": ours,
            "Dense": dense,
            "Time over dense": ratio(ours.over(dense)),
            "Target": formatted("at most {:.2f}", STEP_TARGET),
            "Met": _met(ours.over(dense) <= STEP_TARGET),
        }
        yield "step", row


def targets(target: Target, sizes: Sizes) -> Iterator[NamedRow]:
    for rows in (_one_token, _scatters, _steps):
        yield from rows(target, sizes)


def _by_default_fused(weight: st.SparseTensor, orientation: Orientation, tokens: int) -> bool:
    kernels = product_kernels(weight.device)
    matrix = Matrix(raw.pattern(weight), raw.values(weight), 0, *weight.shape)
    return kernels is not None and kernels.sparse_pays(
        matrix, weight.dtype, tokens, ProductKind.PLAIN, transposed=orientation is Orientation.MATMUL
    )


def _by_dense_route(call: Callable[[], object]) -> None:
    with st.route("dense"):
        call()


@torch.no_grad()
def routes(target: Target, sizes: Sizes) -> Iterator[NamedRow]:
    """Time both routes and the vendor's product: on the large weight, a square one, and in float32."""
    square = sizes._replace(shape=(min(sizes.shape),) * 2)
    kinds = (sizes, torch.bfloat16), (square, torch.bfloat16), (sizes, torch.float32)
    for (size, dtype), sparsity in product(kinds, (0.5, 0.7, 0.9, 0.95, 0.99)):
        weights = Weights(size, sparsity, dtype, target.device)
        for orientation in Orientation:
            case: Row = {
                "Weight": _weight_name(size, dtype),
                "Sparsity": f"{sparsity:.0%}",
                "Product": f"`{orientation}`",
            }
            over_route, over_vendor = dict(case), dict(case)
            for tokens in TOKENS:
                calls = weights.products(orientation, tokens)
                calls["dense route"] = [partial(_by_dense_route, call) for call in calls["packed"]]
                with kernels_route(target):
                    fused, vendors, scattered = _compare(calls, target, size, in_graphs=True)
                template = (
                    "**{:.2f}**" if _by_default_fused(weights.packed[0], orientation, tokens) else "{:.2f}"
                )
                over_route[str(tokens)] = formatted(template, scattered.over(fused))
                over_vendor[str(tokens)] = ratio(vendors.over(fused))
            yield "over-dense-route", over_route
            yield "over-vendor", over_vendor


BENCHMARKS = {"targets": targets, "routes": routes}


def measure(benchmark: str, path: Path) -> None:
    """Run a benchmark, and write its tables to `path` after every row, so that a cut run keeps them."""
    tables: dict[str, Table] = {}
    torch.manual_seed(0)
    with targeting(choose_device(None, None), None) as target:
        on_gpu = target.device.type == "cuda"
        if on_gpu and (target.backend is not BackendName.TRITON or target.interpreted):
            raise SystemExit(f"These figures are of the compiled Triton kernels. {target.note}")
        for name, row in BENCHMARKS[benchmark](target, sizes_for(target) if on_gpu else TINY):
            tables.setdefault(name, Table(name, TITLES[name])).rows.append(row)
            with replacing(path) as draft:
                draft.write_text(json.dumps({name: table.stored() for name, table in tables.items()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("path", type=Path)
    measure(**vars(parser.parse_args()))
