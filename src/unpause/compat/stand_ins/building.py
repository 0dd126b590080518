"""Objects from `{target, params}` nodes. Nodes inside `params` are handed over unbuilt."""

import importlib
from typing import Any

_NO_OBJECT = ("__is_first_stage__", "__is_unconditional__")


def get_obj_from_str(string: str, reload: bool = False) -> Any:
    module_name, _, name = string.rpartition(".")
    module = importlib.import_module(module_name)
    return getattr(importlib.reload(module) if reload else module, name)


def instantiate_from_config(config: Any, **more_params: Any) -> Any:
    if isinstance(config, str) and config in _NO_OBJECT:
        return None
    if isinstance(config, str) or "target" not in config:
        raise KeyError(f"{config} names no class to build. Add the key target")
    return get_obj_from_str(config["target"])(**{**(config.get("params") or {}), **more_params})
