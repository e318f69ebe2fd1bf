"""What `torch.compile` with inductor gains for a dense model, and for one at 90% sparsity."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from ..dense_baseline import use_fastest_products
from ..language_models import generate_call
from ..table import Row, Table, ratio
from ..timing import Timed, compare
from ..workloads import Weights
from .inference import inference_call
from .models import MODELS, PRUNINGS, SMOLLM2, Published, blocks, packed
from .training import training_step


def _compile_blocks(model: nn.Module) -> None:
    """Compile each block. All of them share one compilation, where a whole model would take minutes."""
    for block in blocks(model):
        block.compile(fullgraph=True)


def _compile_decoding(model: nn.Module) -> None:
    """Make `generate` use a static cache, and compile the whole model for the tokens after the prompt."""
    from transformers import CompileConfig

    options = CompileConfig(mode="default", fullgraph=True)
    options._compile_all_devices = True  # Without this, transformers compiles only on a GPU.
    model.generation_config.update(cache_implementation="static", compile_config=options)


def _row(
    name: str,
    dense: nn.Module,
    job: Callable[[nn.Module], Timed],
    compile_model: Callable[[nn.Module], None],
) -> Row:
    torch.compiler.reset()
    calls = {}
    for kind, model in {"dense": dense, "packed": packed(dense, PRUNINGS["90%"])}.items():
        compile_model(compiled := copy.deepcopy(model))
        calls[kind], calls[f"compiled {kind}"] = job(use_fastest_products(model)), job(compiled)
    timings = compare(calls, rounds=5)
    # On AMD with AVX-512, inductor's float32 products are slower than those of the eager baseline.
    fastest = min(timings["dense"], timings["compiled dense"], key=lambda timing: timing.median)
    return {
        "Job": name,
        "Dense, compiled": timings["compiled dense"],
        "Gain from compiling, dense": ratio(timings["dense"].over(timings["compiled dense"])),
        "Gain from compiling, 90%": ratio(timings["packed"].over(timings["compiled packed"])),
        "Speed-up, both compiled": ratio(timings["compiled dense"].over(timings["compiled packed"])),
        "Speed-up over the faster dense model": ratio(fastest.over(timings["compiled packed"])),
    }


def _training_row(name: str, published: Published) -> Row:
    job = partial(training_step, published, weights=Weights.AS_GIVEN)
    return _row(f"{name}, training step", published.load(torch.float32), job, _compile_blocks)


def measure() -> Iterator[Table]:
    bert, smollm2 = MODELS["BERT-base"], MODELS[SMOLLM2]
    rows = [
        *(_training_row(name, MODELS[name]) for name in (SMOLLM2, "BERT-base")),
        _row(
            "BERT-base, inference", bert.load(torch.float32), partial(inference_call, bert), _compile_blocks
        ),
        _row(
            f"{SMOLLM2}, bfloat16 generation", smollm2.load(torch.bfloat16), generate_call, _compile_decoding
        ),
    ]
    yield Table("gains", "The gain from torch.compile, and the speed-up at 90% when both are compiled", rows)
