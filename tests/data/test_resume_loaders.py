"""Every kind of loader, resumed from one save point, and among the slow tests from every one."""

import random

import pytest
from support import loader_kinds as kinds
from support.loader_kinds import WITH_WORKERS, WITHOUT_WORKERS, Data, Learner
from support.sweep import assert_exact_from_every_save_point
from torch.utils.data import DataLoader, random_split


@pytest.fixture(params=["mid-epoch", pytest.param("everywhere", marks=pytest.mark.slow)])
def sweep(request, tmp_path):
    def sweep(train, validation=None, model=Learner, data=Data, **trainer):
        steps = (
            None
            if request.param == "everywhere"
            else [trainer.get("max_steps", 6) // trainer.get("accumulate_grad_batches", 1) - 1]
        )
        return assert_exact_from_every_save_point(
            tmp_path, model, lambda: data(train, validation), steps, trainer=trainer
        )

    return sweep


@pytest.mark.parametrize("kind", WITHOUT_WORKERS)
def test_loader_resumes_exactly(sweep, kind):
    make, trainer = WITHOUT_WORKERS[kind]
    sweep(make, **trainer)


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_loader_with_workers_resumes_exactly(sweep, kind):
    make, trainer = WITH_WORKERS[kind]
    sweep(make, **trainer)


@pytest.mark.parametrize(
    ("validation", "trainer"),
    [
        (lambda: [kinds.shuffled(kinds.Counting(4)), DataLoader(kinds.Stream(4), 3)], {"val_check_interval": 3}),
        (lambda: kinds.shuffled(persistent_workers=True, num_workers=1), {"limit_val_batches": 1}),
        (lambda: kinds.sampled(kinds.KeepsOrder()), {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
        (
            lambda: kinds.shuffled(random_split(kinds.Counting(9), [3, 6])[0]),
            {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
        ),
    ],
    ids=["several", "persistent", "built late", "reloaded"],
)
def test_validation_loader_repeats_after_a_resume(sweep, validation, trainer):
    sweep(kinds.shuffled, validation, **trainer)


class TakesTwo(Learner):
    def training_step(self, dataloader_iter):
        first, second = next(dataloader_iter)[0], next(dataloader_iter)[0]
        return super().training_step([first, second], 0)


@pytest.mark.parametrize("make", [kinds.shuffled, lambda: DataLoader(kinds.Stream(), 3)], ids=["indexed", "stream"])
def test_step_that_takes_its_own_batches_resumes_exactly(sweep, make):
    sweep(make, model=TakesTwo, max_epochs=3)


def test_stream_with_a_short_last_accumulation_window_resumes_exactly(sweep):
    run = sweep(lambda: DataLoader(kinds.Stream(), 3), accumulate_grad_batches=3)
    assert run.step == 4


class Growing(Data):
    """Its hook reads the epoch, changes a counter, and keeps a dataset that is too large to save."""

    builds = 0

    def train_dataloader(self):
        self.builds += 1
        self.dataset = kinds.Items(3 + self.builds + self.trainer.current_epoch + self.trainer.global_step % 2)
        self.dataset.table = bytes(2**25)
        return kinds.shuffled(self.dataset)


class AsksLength(Learner):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


@pytest.mark.parametrize("model", [Learner, AsksLength])
def test_reloaded_loader_is_built_again_as_it_was_then(sweep, model):
    sweep(None, model=model, data=Growing, reload_dataloaders_every_n_epochs=1, max_epochs=3)


class Packing:
    """A batch sampler that packs the samples anew whenever it is asked, for its length too."""

    def __init__(self, generator):
        self.generator = generator

    def pack(self):
        order, size = self.generator.sample(range(12), 12), self.generator.choice([2, 3, 4])
        return [order[start : start + size] for start in range(0, 12, size)]

    def __iter__(self):
        return iter(self.pack())

    def __len__(self):
        return len(self.pack())


@pytest.mark.parametrize("generator", [lambda: random, lambda: random.Random(1)], ids=["global", "own"])
def test_sampler_that_draws_to_tell_its_length_resumes_exactly(sweep, generator):
    sweep(lambda: DataLoader(kinds.Items(12), batch_sampler=Packing(generator())), max_epochs=3)
