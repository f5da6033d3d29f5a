"""A small training with Lightning, which saves after steps 2 and 4."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

SAVE_LAST = {"copy": True, "link": "link"}


class Model(lightning.LightningModule):
    def __init__(self, tell):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)
        self._tell = tell

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

    def on_train_start(self):
        self._tell(f"resumed {self.global_step}")

    def on_train_epoch_start(self):
        self._tell(f"saved {self.global_step} by 0")


def train(variant, folder, tell, *, resumes):
    torch.manual_seed(0)
    model = Model(tell)
    rows = torch.utils.data.DataLoader(torch.randn(8, 16), 4)
    saving = ModelCheckpoint(folder, save_last=SAVE_LAST[variant])
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=3 if resumes else 2, callbacks=[saving], **quiet)
    trainer.fit(model, rows, ckpt_path="last")
    tell(f"weights {float(sum(each.sum() for each in model.parameters())):.6f}")
