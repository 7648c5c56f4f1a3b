"""One small model, trained and validated by each framework. It writes a digest of the weights that it ends with."""

import hashlib
import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

ON_CPU = not torch.cuda.is_available()


def augment(values):
    time.sleep(0.003)
    return values + torch.rand(4)


class Points(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": augment(torch.full((4,), index / self.size)), "labels": torch.tensor(index % 3)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layer(x), labels)}


def by_trainer(model, points, held_out):
    from transformers import Trainer, TrainingArguments

    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "dataloader_num_workers": 1, "use_cpu": ON_CPU}
    settings |= {"eval_strategy": "epoch", "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    Trainer(model, TrainingArguments("out", **settings), train_dataset=points, eval_dataset=held_out).train()


def by_accelerate(model, points, held_out):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=ON_CPU)
    parts = (
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        DataLoader(points, 8, True, num_workers=1),
        DataLoader(held_out, 8),
    )
    model, optimiser, loader, val_loader = accelerator.prepare(*parts)
    for _ in range(2):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimiser.step()
            optimiser.zero_grad()
        for batch in val_loader:
            with torch.no_grad():
                model(**batch)


def by_lightning(model, points, held_out):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, devices=int(os.environ.get("WORLD_SIZE", 1)), **quiet)
    trainer.fit(Module(), DataLoader(points, 8, True, num_workers=1), DataLoader(held_out, 8))


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[f"by_{sys.argv[1]}"](model := Model(), Points(128), Points(48))
    print("weights", hashlib.sha256(model.layer.weight.detach().cpu().numpy()).hexdigest())
