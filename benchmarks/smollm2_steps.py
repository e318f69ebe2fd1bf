"""A training step of SmolLM2-135M, with its real weights and vocabulary: its time and its bytes of state."""

import copy

import torch
from transformers import AutoModelForCausalLM

import sparsetensor as st

from .run import Run, command_line
from .table import Table, formatted, ratio
from .timing import DEVICE, compare
from .workloads import SEQUENCES, Step, Weights, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each column's sparsity, and the modules that it leaves dense.
COLUMNS = {
    "50%": (0.5, "embed_tokens"),
    "80%": (0.8, "embed_tokens"),
    "90%": (0.9, "embed_tokens"),
    "90%, embedding pruned too": (0.9, None),
}


def measure(model: torch.nn.Module) -> Table:
    ids = torch.randint(model.config.vocab_size, (SEQUENCES, 128), device=DEVICE)
    workload = Workload(model, lambda trained: trained(ids, labels=ids).loss)
    steps = {"Dense": Step(workload, Weights.DENSE)}
    for column, (sparsity, exclude) in COLUMNS.items():
        mask = st.pruning.magnitude(model, sparsity, budget="uniform", exclude=exclude)
        packed = st.sparsify(copy.deepcopy(model), mask)
        steps[column] = Step(workload._replace(model=packed), Weights.AS_GIVEN, in_place=True)
    timings = compare(steps, rounds=7)
    megabytes = {
        name: st.summary(step.model, step.optimizer).packed_bytes / 1e6 for name, step in steps.items()
    }
    rows = {
        "Training state (MB)": {name: formatted("{:,.0f}", size) for name, size in megabytes.items()},
        "Time per step": timings,
        "Speed relative to dense": {name: ratio(timings["Dense"].over(one)) for name, one in timings.items()},
    }
    return Table(
        "steps", "A training step of SmolLM2", [{"SmolLM2-135M": name, **row} for name, row in rows.items()]
    )


def main() -> None:
    parser = command_line("benchmarks.smollm2_steps", __doc__)
    run = Run("smollm2_steps", parser, parser.parse_args())
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    run.add("smollm2_steps", [measure(model.to(DEVICE).train())])


if __name__ == "__main__":
    main()
