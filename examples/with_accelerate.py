"""accelerate: train a pruned model. Run it again with the same folder, and it resumes.

    python examples/with_accelerate.py FOLDER

The lines that use sparsetensor are marked with arrows.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from byte_gpt import GPT, read_text, sample

import sparsetensor as st

if len(sys.argv) != 2:
    sys.exit(__doc__)
folder = Path(sys.argv[1])

torch.manual_seed(0)  # Every run and every rank gets the same mask.
model = GPT(blocks=2, width=128, heads=4, context=64)
model = st.sparsify(model, st.pruning.magnitude(model, 0.8, budget="uniform"))  # <-- Before prepare().

accelerator = Accelerator()
data = sample(read_text(), rows=480, context=64, generator=torch.Generator())
loader = torch.utils.data.DataLoader(data, batch_size=8)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if (folder / "optimizer.bin").exists():
    accelerator.load_state(folder)
for step, batch in enumerate(loader):
    loss = model(batch)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        accelerator.print(f"step {step}: loss {loss.item():.3f}")
accelerator.save_state(folder)
accelerator.print(st.summary(model, optimizer))  # <--
