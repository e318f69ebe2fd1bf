"""Hugging Face's Trainer: train a pruned model, resume it, generate, and export it.

    python examples/with_trainer.py FOLDER

The lines that use sparsetensor are marked with arrows.
"""

import sys
from pathlib import Path

import torch
from byte_gpt import read_text, sample
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import sparsetensor as st

if len(sys.argv) != 2:
    sys.exit(__doc__)
folder = Path(sys.argv[1])

rows = sample(read_text(), rows=480, context=63, generator=torch.Generator())
data = [{"input_ids": row, "labels": row} for row in rows]
config = GPT2Config(
    vocab_size=256, n_positions=64, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
)
options = TrainingArguments(folder, num_train_epochs=1, learning_rate=5e-3, save_steps=40)

model = GPT2LMHeadModel(config)
model = st.sparsify(model, st.pruning.magnitude(model, 0.8, budget="uniform"))  # <--
Trainer(model, options, train_dataset=data).train()

# Resume as after a crash at step 40. The checkpoint is an ordinary dense file, whose zeros are the mask.
model = st.sparsify(GPT2LMHeadModel.from_pretrained(folder / "checkpoint-40"))  # <--
trainer = Trainer(model, options, train_dataset=data)
trainer.train(resume_from_checkpoint=str(folder / "checkpoint-40"))

prompt = torch.tensor([list(b"The class ")], device=model.device)
print(bytes(model.generate(prompt, max_new_tokens=40, do_sample=True)[0].tolist()))
model.save_pretrained(folder / "dense")  # This loads with or without sparsetensor.
st.save(model, folder / "packed.safetensors")  # <--
print(st.summary(model, trainer.optimizer))  # <--
