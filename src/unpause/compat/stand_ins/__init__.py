"""What configs and model code take from main.py and train.py in repositories of the target/params style."""

import logging

from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint

from unpause.compat.stand_ins.building import get_obj_from_str, instantiate_from_config
from unpause.compat.stand_ins.callbacks import CUDACallback, ImageLogger, SetupCallback
from unpause.compat.stand_ins.data import DataModuleFromConfig, WrappedDataset, worker_init_fn

logger = logging.getLogger("main")

__all__ = [
    "CUDACallback",
    "DataModuleFromConfig",
    "ImageLogger",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "SetupCallback",
    "WrappedDataset",
    "get_obj_from_str",
    "instantiate_from_config",
    "logger",
    "worker_init_fn",
]
