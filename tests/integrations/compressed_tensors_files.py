"""Has compressed-tensors 0.14 write the folders in `tests/fixtures/compressed_tensors`.

pip install --no-deps --target /tmp/old compressed-tensors==0.14.0.1 && pip install pydantic loguru
PYTHONPATH=/tmp/old python -m tests.integrations.compressed_tensors_files FOLDER
"""

import sys
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor, SparsityCompressionConfig
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import sparsetensor as st

# Rows of 12 and 20 entries end inside a byte of the bitmask, and those of 16 do not.
_SHAPE = {"hidden_size": 12, "intermediate_size": 20, "head_dim": 8, "num_attention_heads": 2}


def write(folder, name, sparsity, structure):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **_SHAPE)).bfloat16()
    st.densify(st.sparsify(model, st.pruning.magnitude(model, sparsity, include="*_proj")))
    (folder / name).mkdir(parents=True)
    save_file(model.state_dict(), folder / f"{name}.dense.safetensors")
    config = SparsityCompressionConfig.load_from_registry(
        name, targets=["Linear"], ignore=["lm_head"], sparsity_structure=structure
    )
    compressor = ModelCompressor(sparsity_config=config)
    compressor.compress_model(model)
    model.save_pretrained(folder / name)
    compressor.update_config(folder / name)


if __name__ == "__main__":
    write(Path(sys.argv[1]), "sparse-bitmask", 0.6, "unstructured")
    write(Path(sys.argv[1]), "sparse-24-bitmask", "2:4", "2:4")
