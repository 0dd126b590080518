"""Models for several ranks."""

import torch
import torchmetrics
from support.models import Model
from torch import nn


class Counting(Model):
    """Large enough for the order of a sum to show, with state that differs from rank to rank."""

    def __init__(self):
        super().__init__(width=64)
        self.net.insert(3, nn.Linear(64, 64))
        self.seen = 0
        self.mean = torchmetrics.MeanMetric()
        self.register_buffer("last", torch.zeros(()), persistent=False)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * (1 + self.seen / 100 + self.last.item())
        self.seen += int(batch[0].sum())
        self.last.copy_(batch[1].mean().abs())
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("summed", loss.detach(), on_step=False, on_epoch=True, sync_dist=True, batch_size=4)
        return loss


class Sharded(Model):
    def __init__(self):
        super().__init__(width=12)
        self.seen = 0

    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        self.seen += int(batch[0].sum())
        return super().training_step(batch, batch_idx) * (1 + self.seen / 100)
