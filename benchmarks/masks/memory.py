"""How far `st.prune` raises the peak memory above the loaded model, against the number of blocks."""

from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import sparsetensor as st

from ..memory import in_new_process, peak_bytes_so_far
from ..run import Run, command_line
from ..table import Row, Table, formatted

BLOCKS = (4, 40)
# At 1/32 a packed float32 weight is as large as the dense one, so no saving can hide a growth.
SPARSITIES = {"50%": 0.5, "3%, where packing saves nothing": 1 / 32}


def _llama(blocks: int, width: int) -> LlamaForCausalLM:
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": blocks}
    return LlamaForCausalLM(LlamaConfig(vocab_size=512, num_attention_heads=4, **shape))


def _megabytes_more(blocks: int, sparsity: float) -> float:
    torch.manual_seed(0)
    rows = torch.randint(512, (32, 256))
    st.prune(_llama(1, 16), sparsity, [rows[:1, :8]], progress=False)  # This loads the libraries and kernels.
    model = _llama(blocks, 256)
    before = peak_bytes_so_far()
    st.prune(model, sparsity, [rows], progress=False)
    return (peak_bytes_so_far() - before) / 1e6


def main() -> None:
    parser = command_line("benchmarks.masks.memory", __doc__)
    run = Run("masks_memory", parser, parser.parse_args())
    heading, rows = "Peak above the model (MB), at a sparsity of", list[Row]()
    for label, sparsity in SPARSITIES.items():
        peaks = {f"{n} blocks": in_new_process(partial(_megabytes_more, n, sparsity)) for n in BLOCKS}
        rows.append({heading: label, **{column: formatted("{:.0f}", peak) for column, peak in peaks.items()}})
    run.add("masks.memory", [Table("peak", "Peak memory of st.prune", rows)])


if __name__ == "__main__":
    main()
