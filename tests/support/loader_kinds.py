"""Loaders of every kind that researchers write. Each yields batches of 3 numbers a sample, the first its index."""

import itertools
import random

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
    random_split,
)

SIZE, BATCH = 11, 3


def sample(index, extra=0.0):
    noise = torch.randn(()).item() + np.random.randn() + random.gauss(0, 1)
    return torch.tensor([float(index), noise, float(extra)])


class Items(Dataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index, self.extra())

    def extra(self):
        return 0


class Jitter:
    def __init__(self):
        self.rng = np.random.RandomState(0)

    def __call__(self):
        return self.rng.randn()


class OwnGenerators(Items):
    def __init__(self):
        super().__init__()
        self.numpy, self.python, self.torch = np.random.default_rng(0), random.Random(0), torch.Generator()
        self.transforms = [Jitter()]

    def extra(self):
        own = self.numpy.random() + self.python.random() + torch.rand((), generator=self.torch).item()
        return own + self.transforms[0]()


class LateGenerator(Items):
    rng = None

    def extra(self):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


class Counting(Items):
    calls = 0

    def extra(self):
        self.calls += 1
        return self.calls


class OpensLate(Items):
    table = None

    def extra(self):
        if self.table is None:
            self.table = np.arange(4)
        return self.table[1]


class AsksWorker(Items):
    def extra(self):
        info = get_worker_info()
        assert info.dataset is self
        return info.id + info.seed % 7 + self.rng.random()


def start_worker(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)
    np.random.seed(worker)


class Told(Items):
    """The model sets `level` at each epoch's start and after each batch."""

    level = 0

    def extra(self):
        return self.level


class Batched(Items):
    def __getitem__(self, index):
        raise AssertionError("__getitems__ is to be used")

    def __getitems__(self, indices):
        return [sample(index) for index in indices]


def mixing(samples):
    random.shuffle(samples)
    return default_collate(samples) * torch.tensor([1, np.random.rand(), 1])


class CountsEpochs(Sampler):
    epoch = 0

    def __len__(self):
        return 12

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(12).tolist()
        self.epoch += 1


class KeepsOrder(Sampler):
    def __init__(self):
        self.order, self.rng = list(range(SIZE)), random.Random(1)

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield (random.randrange(SIZE) + int(abs(np.random.randn()) * 5)) % SIZE


class Unsized(Sampler):
    def __iter__(self):
        return iter(torch.randperm(SIZE).tolist())


class Buckets(Sampler):
    """It fills one list again and again."""

    def __len__(self):
        return 4

    def __iter__(self):
        batch = []
        for size in np.random.permutation([1, 2, 3, 4]):
            batch[:] = random.sample(range(SIZE), size)
            yield batch


class Stream(IterableDataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __iter__(self):
        worker = get_worker_info()
        ids = list(range(worker.id, self.size, worker.num_workers) if worker else range(self.size))
        random.shuffle(ids)
        return map(sample, ids)


class SizedStream(Stream):
    def __len__(self):
        return self.size


class EndlessStream(IterableDataset):
    def __iter__(self):
        return map(sample, itertools.count())


class BufferedStream(IterableDataset):
    """It shuffles alike in all workers before it takes its part, and keeps a sample back for the next epoch."""

    def __init__(self):
        self.rng, self.held, self.epoch, self.transform = np.random.default_rng(0), [], 0, Jitter()

    def __iter__(self):
        worker = get_worker_info()
        self.epoch += 1
        for index in self.rng.permutation(SIZE)[slice(worker.id, None, worker.num_workers) if worker else slice(None)]:
            self.held.append(sample(index, self.epoch + self.transform()))
            if len(self.held) > 1:
                yield self.held.pop(0)


class Named(DataLoader):
    def __init__(self, size):
        super().__init__(Items(size), BATCH, shuffle=True)


class Doubling(DataLoader):
    passes = 0

    def __iter__(self):
        self.passes += 1
        for batch in super().__iter__():
            yield batch * torch.tensor([1, random.random(), 1]) + torch.tensor([0, 0, self.passes])


class Resumable:
    """A loader that is no DataLoader, and has a state of its own."""

    def __init__(self):
        self.epoch = self.position = 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(12).reshape(4, 3)
        while self.position < 4:
            self.position += 1
            yield torch.stack([sample(index) for index in order[self.position - 1]])
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        self.epoch, self.position = state["epoch"], state["position"]


class ForgetsShuffle(Resumable):
    def __iter__(self):
        order = np.random.permutation(12).reshape(4, 3)
        while self.position < 4:
            self.position += 1
            yield torch.stack([sample(index) for index in order[self.position - 1]])
        self.position = 0


def shuffled(dataset=None, **settings):
    return DataLoader(dataset or Items(), BATCH, shuffle=True, **settings)


def sampled(sampler, **settings):
    return DataLoader(Items(12), BATCH, sampler=sampler, **settings)


class FirstWorkerForgets(IterableDataset):
    """The first worker reads a sample ahead, and its state leaves that one out."""

    position = 0

    def __iter__(self):
        worker = get_worker_info().id
        held = []
        while self.position < 9:
            self.position += 1
            held.append(torch.full((3,), 2.0 * self.position + worker))
            if worker or len(held) > 1:
                yield held.pop(0)
        self.position = 0
        yield from held

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stateful(dataset, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, BATCH, **settings)


def batches():
    while True:
        yield torch.stack([sample(random.randrange(SIZE)) for _ in range(BATCH)])


def long_and_short(mode, short=None):
    return CombinedLoader([shuffled(), shuffled(Items(5)) if short is None else short], mode)


LIMITED = {"limit_train_batches": 3}

# Each kind's loader, and the Trainer's arguments that it needs.
WITHOUT_WORKERS = {
    "shuffled": (shuffled, {}),
    "limited": (
        lambda: shuffled(generator=torch.Generator(), drop_last=True),
        {"limit_train_batches": 2, "max_epochs": 3},
    ),
    "loader's generator": (lambda: shuffled(generator=torch.Generator().manual_seed(1)), {}),
    "weighted": (lambda: sampled(WeightedRandomSampler(range(1, 13), 10, generator=torch.Generator())), {}),
    "distributed sampler": (lambda: sampled(DistributedSampler(range(12), 1, 0)), {}),
    "sampler that counts epochs": (lambda: sampled(CountsEpochs()), {}),
    "sampler that keeps its order": (lambda: sampled(KeepsOrder()), {}),
    "endless sampler": (lambda: sampled(Endless()), LIMITED),
    "unsized sampler": (lambda: sampled(Unsized()), {}),
    "unsized sampler and a counter": (lambda: DataLoader(Counting(), BATCH, sampler=Unsized()), {}),
    "batch sampler": (lambda: DataLoader(Items(), batch_sampler=Buckets()), {}),
    "unbatched": (
        lambda: DataLoader(torch.randn(SIZE, 3), None, sampler=BatchSampler(RandomSampler(range(SIZE)), 3, False)),
        {},
    ),
    "own generators": (lambda: shuffled(OwnGenerators()), {}),
    "late generator": (lambda: shuffled(LateGenerator()), {}),
    "counter": (lambda: shuffled(Counting()), {}),
    "told by the model": (lambda: shuffled(Told()), {}),
    "getitems and random collate": (lambda: shuffled(Batched(), collate_fn=mixing), {}),
    "split in the hook": (lambda: shuffled(random_split(Items(20), [SIZE, 9])[0]), {}),
    "reloaded": (
        lambda: shuffled(random_split(Counting(20), [8, 12])[0]),
        {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
    ),
    "subclass": (lambda: Named(SIZE), {}),
    "subclass that iterates": (lambda: Doubling(Items(), BATCH, shuffle=True), {}),
    "stream": (lambda: DataLoader(Stream(), BATCH), {}),
    "sized stream": (lambda: DataLoader(SizedStream(), BATCH), {}),
    "endless stream": (lambda: DataLoader(EndlessStream(), BATCH), {"max_steps": 5}),
    "stream with a buffer": (lambda: DataLoader(BufferedStream(), BATCH), {}),
    "tensor of batches": (lambda: torch.randn(4, BATCH, 3), {}),
    "generator": (batches, LIMITED),
    "own state": (Resumable, {}),
    "own state, limited": (Resumable, LIMITED | {"max_epochs": 3}),
    "own state that leaves something out": (ForgetsShuffle, {}),
    "torchdata, indexed": (lambda: stateful(Items(), shuffle=True), {}),
    "torchdata, stream": (lambda: stateful(Stream()), {}),
    "dict of loaders": (
        lambda: {"a": shuffled(), "b": DataLoader(Counting(5), BATCH, sampler=RandomSampler(range(5)))},
        {},
    ),
    "cycling stream": (lambda: long_and_short("max_size_cycle", DataLoader(Stream(5), BATCH)), {}),
    "min_size": (lambda: long_and_short("min_size"), {"max_epochs": 3}),
    "max_size": (lambda: long_and_short("max_size"), {}),
}
WITH_WORKERS = {
    "own generators": (lambda: shuffled(OwnGenerators(), num_workers=2, in_order=False), {}),
    "worker_init_fn": (lambda: shuffled(AsksWorker(), num_workers=2, worker_init_fn=start_worker), {}),
    "persistent": (
        lambda: shuffled(AsksWorker(), num_workers=2, worker_init_fn=start_worker, persistent_workers=True),
        {},
    ),
    "persistent, told by the model": (lambda: shuffled(Told(), num_workers=1, persistent_workers=True), {}),
    "counter": (lambda: shuffled(Counting(), num_workers=2, persistent_workers=True), {}),
    "late generator": (lambda: shuffled(LateGenerator(), num_workers=1), {}),
    "opens late": (lambda: shuffled(OpensLate(), num_workers=1), {}),
    "sampler that counts epochs": (lambda: sampled(CountsEpochs(), num_workers=1), {}),
    "endless sampler": (lambda: sampled(Endless(), num_workers=1), {"max_steps": 5}),
    "stream with a buffer": (lambda: DataLoader(BufferedStream(), BATCH, num_workers=2), {}),
    "persistent stream": (lambda: DataLoader(Stream(), BATCH, num_workers=2, persistent_workers=True), {}),
    "subclass that iterates": (lambda: Doubling(Items(), BATCH, True, num_workers=1, persistent_workers=True), {}),
    "torchdata, stream": (lambda: stateful(Stream(), num_workers=2), {}),
    "torchdata, one worker's state is wrong": (lambda: stateful(FirstWorkerForgets(), num_workers=2), {}),
}


class Data(pl.LightningDataModule):
    def __init__(self, train, validation=None):
        super().__init__()
        self.make_train, self.make_validation = train, validation or (lambda: DataLoader(Items(2), 2))

    def train_dataloader(self):
        return self.make_train()

    def val_dataloader(self):
        return self.make_validation()


def rows(batch):
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list) else [batch]
    return torch.cat([part.float() for part in parts if part is not None])


class Learner(pl.LightningModule):
    """Its weights depend on every number of every batch, their order, and the global generators."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3))

    def loss(self, batch):
        x = rows(batch)
        target = (x * torch.arange(1, len(x) + 1)[:, None]).sum(0) + sample(0)[1]
        return (self.weight - target).pow(2).mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.loss(batch), batch_size=1)

    def tell(self, *_):
        dataset = getattr(self.trainer.train_dataloader, "dataset", None)
        if isinstance(dataset, Told):
            dataset.level += 1

    on_train_epoch_start = on_train_batch_end = tell

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
