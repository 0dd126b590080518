"""TensorBoard, CSV and W&B, each as one continuous run across launches."""

from unpause.loggers.configured import check_config, from_config

__all__ = ["check_config", "from_config"]
