"""Lightning under `ckpt run`. However often it is evicted, it ends with the same weights.

usage: ckpt run train --dir DIR -- python3 $PWD/train_lightning.py [PROCESSES]
"""

import sys

import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptserver.integrations.lightning import Checkpointer


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))

    def loss(self, points):
        return nn.functional.mse_loss(self.net(points), points.prod(1, keepdim=True).sin())

    def training_step(self, points):
        return self.loss(points)

    def validation_step(self, points):
        self.log("val_loss", self.loss(points), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


seed_everything(0)
model = Model()
train = StatefulDataLoader(torch.randn(256, 2), batch_size=8, shuffle=True, num_workers=0)
valid = StatefulDataLoader(torch.randn(32, 2), batch_size=8)
best = ModelCheckpoint(monitor="val_loss")

trainer = Trainer(
    accelerator="cpu",
    devices=int(sys.argv[1]) if sys.argv[1:] else 1,
    max_epochs=5,
    accumulate_grad_batches=2,
    enable_progress_bar=False,
    callbacks=[best, saver := Checkpointer()],
)
trainer.fit(model, train, valid, ckpt_path=saver.resume_from)

if trainer.is_global_zero:
    torch.save(model.state_dict(), "model.pt")
    torch.save(Model.load_from_checkpoint(best.best_model_path).state_dict(), "best.pt")
