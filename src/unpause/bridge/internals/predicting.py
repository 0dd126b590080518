"""Lightning builds each prediction loader again, to record its indices, and has no hook around that."""

from typing import Any

from torch.utils.data import DataLoader


def accept_positional_batch_size(trainer: Any) -> None:
    """It repeats the loader's own arguments beside new ones, so `DataLoader(dataset, 32)` gets two batch sizes.

    Without that record it reads them from the attributes, which a plain DataLoader has all of.
    """
    connector = trainer._data_connector
    prepare = connector._prepare_dataloader

    def prepared(dataloader: Any, shuffle: bool, mode: Any) -> Any:
        if trainer.predicting and type(dataloader) is DataLoader:
            vars(dataloader).pop("__pl_saved_args", None)
        return prepare(dataloader, shuffle=shuffle, mode=mode)

    connector._prepare_dataloader = prepared
