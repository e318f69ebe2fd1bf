"""PEFT: train LoRA adapters on a frozen packed base, then merge them.

    python examples/with_peft.py [MODEL]    # by default, distilbert/distilgpt2

The lines that use sparsetensor are marked with arrows.
"""

import sys

import torch
from byte_gpt import read_text, sample
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsetensor as st
from sparsetensor.integrations.peft import keep_sparse

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
text = read_text()[:100_000].numpy().tobytes().decode(errors="ignore")
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])

base = AutoModelForCausalLM.from_pretrained(name)
mask = st.pruning.magnitude(base, 0.6, budget="uniform")  # <--
base = st.sparsify(base, {key: keep for key, keep in mask.items() if ".mlp." in key})  # <--
model = get_peft_model(
    base, keep_sparse(LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
)  # <--

optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
generator = torch.Generator()
for step in range(20):
    batch = sample(tokens, rows=2, context=63, generator=generator)
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
print(st.summary(model, optimizer))  # <--

merged = model.merge_and_unload()  # It is exact, and stays packed.
