"""Lightning: fit a pruned model, resume it from its packed checkpoint, and validate it.

python examples/with_lightning.py FOLDER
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
        return torch.optim.AdamW(self.parameters(), 5e-3)


folder = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
training, validation = (
    torch.utils.data.DataLoader(sample(text, rows, 64, torch.Generator()), batch_size=8)
    for text, rows in zip(read_text().tensor_split([-20_000]), (240, 64))
)
first = lightning.Trainer(default_root_dir=folder, max_epochs=1, devices=1)
first.fit(LanguageModel(), training, validation)

model = LanguageModel()  # With another mask, which the checkpoint's replaces.
trainer = lightning.Trainer(default_root_dir=folder, max_epochs=2, devices=1)
trainer.fit(model, training, validation, ckpt_path=first.checkpoint_callback.best_model_path)
trainer.validate(model, validation)
print(st.summary(model, trainer.optimizers[0]))
