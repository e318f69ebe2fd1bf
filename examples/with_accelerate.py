"""accelerate: train a pruned model. Run it again with the same folder, and it resumes.

python examples/with_accelerate.py FOLDER
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from byte_gpt import GPT, read_text, sample

import sparsetensor as st

folder = Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
torch.manual_seed(0)  # The same mask in every run, and on every rank.
model = GPT(blocks=2, width=128, heads=4, context=64)
model = st.sparsify(model, st.pruning.magnitude(model, 0.8, budget="uniform"))  # <-- before prepare

accelerator = Accelerator()
loader = torch.utils.data.DataLoader(sample(read_text(), 480, 64, torch.Generator()), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 5e-3), loader)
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
accelerator.print(st.summary(model, optimizer))
