"""Weights that are spread over several files."""

import json
import pickle
import warnings
from pathlib import Path, PurePath
from typing import Any

import torch

from unpause.bridge.internals.state_dicts import DISTRIBUTED_RECORDS
from unpause.errors import Refused

INDEX_SUFFIX = ".index.json"
USUAL_FILES = [
    name + suffix
    for name in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for suffix in ("", INDEX_SUFFIX)
]


def shard_names(index: Path) -> list[str]:
    """The files that a Hugging Face index lists."""
    try:
        names = sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise Refused(f"{index} is not an index of shards: it needs a weight_map that names files beside it.")


def is_distributed(folder: Path) -> bool:
    return (folder / ".metadata").is_file()


def read_distributed(folder: Path) -> dict[str, dict[str, torch.Tensor]]:
    """The whole tensors of a torch.distributed checkpoint, by entry. Optimizer state is left on disk."""
    from torch.distributed import checkpoint

    with (folder / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()

    class Reader(checkpoint.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    places = {key: (metadata.planner_data or {}).get(key, (key,)) for key in metadata.state_dict_metadata}
    tensors = {
        key: torch.empty(described.size, dtype=described.properties.dtype)
        for key, described in metadata.state_dict_metadata.items()
        if isinstance(described, checkpoint.TensorStorageMetadata) and len(places[key]) <= 2
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*single process|.*load_state_dict.* is deprecated")
        try:
            # The older name, since `load` has not always taken no_dist, and one rank may be reading alone.
            checkpoint.load_state_dict(tensors, storage_reader=Reader(folder), no_dist=True)
        except checkpoint.CheckpointException as error:  # not an Exception
            raise OSError(str(error.failures[0][0])) from None
    content: dict[str, Any] = {}
    for key, tensor in tensors.items():
        *entry, name = places[key]
        (content.setdefault(entry[0], {}) if entry else content)[name] = tensor
    return content


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads this file with plain pickle. Here it may name only the records that it is made of."""

    _RECORDS = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return PurePath
        if module in (*self._RECORDS, "torch", "torch.serialization") and name in _METADATA_NAMES:
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"its .metadata names {module}.{name}")


_METADATA_NAMES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "Size"),
    *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    *DISTRIBUTED_RECORDS,
}
