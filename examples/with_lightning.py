"""Lightning: fit a pruned model, resume it from its packed checkpoint, and validate it.

    python examples/with_lightning.py FOLDER

The lines that use sparsetensor are marked with arrows.
"""

import sys

import lightning
import torch
from byte_gpt import GPT, read_text, sample

import sparsetensor as st


class LanguageModel(lightning.LightningModule):
    def __init__(self, sparsity: float = 0.8) -> None:
        super().__init__()
        self.gpt = GPT(blocks=2, width=128, heads=4, context=64)
        st.sparsify(self, st.pruning.magnitude(self, sparsity, budget="uniform"))  # <--

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.gpt(batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("validation loss", self.gpt(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def loader(text: torch.Tensor, rows: int) -> torch.utils.data.DataLoader:
    data = sample(text, rows, context=64, generator=torch.Generator())
    return torch.utils.data.DataLoader(data, batch_size=8)


if len(sys.argv) != 2:
    sys.exit(__doc__)
folder = sys.argv[1]

text = read_text()
training = loader(text[:-20_000], rows=240)
validation = loader(text[-20_000:], rows=64)

first = lightning.Trainer(default_root_dir=folder, max_epochs=1, devices=1)
first.fit(LanguageModel(), training, validation)

model = LanguageModel()  # It has another mask, which the checkpoint's replaces.
trainer = lightning.Trainer(default_root_dir=folder, max_epochs=2, devices=1)
trainer.fit(model, training, validation, ckpt_path=first.checkpoint_callback.best_model_path)
trainer.validate(model, validation)
print(st.summary(model, trainer.optimizers[0]))  # <--
