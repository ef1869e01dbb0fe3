"""The ranks' gradients are 1 and 2, so each step adds 1.5 to the weight only if they are one world."""

import os
import socket

import lightning
import steps
import torch

ATTEMPT = int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def on_train_batch_start(self, batch, index):
        # Lightning's signal handlers talk to the other ranks, so all must be at the same place.
        if (ATTEMPT, self.global_step) == (1, 2):
            steps.note(f"{self.global_rank} holds")
            steps.hold()

    def training_step(self, batch, index):
        steps.note(f"step {self.global_step} of {self.global_rank} in attempt {ATTEMPT}")
        return -(self.global_rank + 1) * self.weight


trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=1,
    num_nodes=2,
    max_steps=4,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model := Model(), torch.utils.data.DataLoader(range(100)))
steps.note(f"weight {model.weight.item()} on {socket.gethostname()}")
# Without this, gloo's threads can abort a rank as it exits.
trainer.strategy.barrier()
