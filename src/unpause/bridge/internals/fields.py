"""Which attributes of torch's and Lightning's objects are their own bookkeeping. Neither library lists them."""

import functools
import operator
import types
from collections.abc import Container, Iterable
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader

from unpause.bridge.internals.patches import PATCHED
from unpause.bridge.trainer_parts import callbacks_of
from unpause.ownership import is_lightning

_OF_EMPTY_MODULES = frozenset(vars(torch.nn.Module()))
_MODULE_HOOKS = tuple(name for name, table in vars(torch.nn.Module()).items() if "hook" in name and table == {})
_OF_MODULES = _OF_EMPTY_MODULES | {
    "_compiled_call_impl",
    "_initialize_hook",  # a lazy layer drops these two at its first call
    "_load_hook",
    "_flat_weights",  # recurrent layers rebuild these two from their parameters
    "_flat_weight_refs",
    "_device",
    "_dtype",
}
_OF_LIGHTNING = frozenset(
    {
        "trainer",
        "_trainer",
        "_current_fx_name",
        "_param_requires_grad_state",
        "_metric_attributes",
        "_compiler_ctx",
        "_fabric",
        "_fabric_optimizers",
        "_device_mesh",
        "_example_input_array",
        "_hparams_initial",
        "_hparams_name",
        "log",  # Lightning hands these two to callbacks
        "log_dict",
    }
)
_OF_LOADERS = frozenset(
    {
        "_iterator",
        "_IterableDataset_len_called",
        "_DataLoader__multiprocessing_context",
        "__pl_saved_args",
        "__pl_saved_kwargs",
        "__pl_saved_arg_names",
        "__pl_saved_default_kwargs",
        "__pl_attrs_record",
        "__pl_inside_init",
        "__pl_inside_set",
        "__dataset",
        "num_workers",  # these may differ between launches
        "prefetch_factor",
        "persistent_workers",
        "worker_init_fn",
        "in_order",
    }
)
_OF_LIGHTNING_MODULES = _OF_MODULES | _OF_LIGHTNING
_WEIGHT_RECOMPUTED = _OF_MODULES | {"weight"}
_OPTIMIZER_HOOKS = tuple(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)
_OF_OPTIMIZERS = frozenset(
    {
        *_OPTIMIZER_HOOKS,
        "defaults",
        "step",  # a scheduler wraps it, to set the next
        "_opt_called",
        "_zero_grad_profile_name",
        "_warned_capturable_if_run_uncaptured",
    }
)
_OF_PARAMETERS = frozenset(
    {
        "grad_sample",  # the last batch's gradients, one for each sample
        "_dynamo_static_input_type",
        "_is_param",
    }
)
_OF_TRAINERS = frozenset(
    {
        *(name for owners, names in PATCHED.items() if owners.startswith("the Trainer") for name in names),
        *("accumulate_grad_batches", "barebones", "check_val_every_n_epoch", "datamodule", "enable_autolog_hparams"),
        *("fast_dev_run", "fit_loop", "gradient_clip_algorithm", "gradient_clip_val", "limit_predict_batches"),
        *("limit_test_batches", "limit_train_batches", "limit_val_batches", "log_every_n_steps", "overfit_batches"),
        *("num_sanity_val_steps", "predict_loop", "profiler", "reload_dataloaders_every_n_epochs", "should_stop"),
        *("state", "test_loop", "val_check_batch", "val_check_interval", "validate_loop", "_accelerator_connector"),
        *("_callback_connector", "_checkpoint_connector", "_data_connector", "_default_root_dir", "_detect_anomaly"),
        *("_last_val_time", "_logger_connector", "_loggers", "_model_registry", "_signal_connector"),
        *("_train_start_time", "_val_check_time_interval"),
    }
)

_CALL_HOOKS = operator.attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_SAVING_HOOKS = operator.attrgetter("_state_dict_hooks", "_state_dict_pre_hooks")
_ON_PARAMETER = operator.attrgetter("__dict__", "_backward_hooks", "_post_accumulate_grad_hooks")

HYPERPARAMETERS = "_hparams"


class _OfPython:
    """What Python keeps in a module or a class."""

    def __contains__(self, name: object) -> bool:
        return not isinstance(name, str) or name.startswith(("__", "_abc_", "@"))


def has_lightning_hooks(kind: Any) -> bool:
    """Whether it is the class of a LightningModule, a datamodule or a callback."""
    return any("on_save_checkpoint" in vars(base) or "train_dataloader" in vars(base) for base in kind.__mro__)


def bookkeeping_fields(holder: Any) -> Container[str]:
    """The names to pass over when looking for the holder's state."""
    kind: Any = type(holder)
    if not issubclass(kind, torch.nn.Module):
        return _bookkeeping_of(kind)
    if has_lightning_hooks(kind):
        return _OF_LIGHTNING_MODULES
    # The older weight_norm, spectral_norm and pruning derive `weight` anew before each call.
    return _WEIGHT_RECOMPUTED if module_tables(holder)[1].keys() & {"weight_g", "weight_orig"} else _OF_MODULES


@functools.lru_cache(maxsize=4096)
def _bookkeeping_of(kind: Any) -> Container[str]:
    if issubclass(kind, type | types.ModuleType):
        return _OfPython()
    if issubclass(kind, DataLoader | torch.utils.data.BatchSampler):
        return _OF_LOADERS
    if issubclass(kind, torch.optim.Optimizer):
        return _OF_OPTIMIZERS
    if issubclass(kind, torch.Tensor):
        return _OF_PARAMETERS
    if any(base.__name__ == "Trainer" and is_lightning(base.__module__) for base in kind.__mro__):
        return _OF_TRAINERS
    return _OF_LIGHTNING if has_lightning_hooks(kind) else frozenset()


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its own submodules, parameters and buffers. The public iterators take ten times as long."""
    if issubclass(type(module), torch.jit.ScriptModule):  # its tables only resemble dicts
        return dict(module._modules.items()), dict(module._parameters.items()), dict(module._buffers.items())
    return module._modules, module._parameters, module._buffers


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor was changed in place, which tells a change without reading it."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    """Asking a view for `is_leaf` raises if it was made without gradients and its base has changed since."""
    return tensor._base is not None


def kept_by_trainer(model: object) -> list[object]:
    """The objects whose state is in a Lightning checkpoint. `model.trainer` raises when there is no Trainer."""
    trainer = vars(model).get("_trainer") if hasattr(model, "__dict__") else None
    if trainer is None:
        return []
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [*trainer.optimizers, *schedulers, *callbacks_of(trainer), getattr(trainer.precision_plugin, "scaler", None)]


def hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return _CALL_HOOKS(module)


def all_hook_tables(module: torch.nn.Module) -> dict[str, dict[int, Any]]:
    """With those for the state dict, and those that hold each hook's options."""
    return {name: vars(module)[name] for name in _MODULE_HOOKS}


def hooks_on_module(module: torch.nn.Module) -> list[Any]:
    tables = hook_tables(module)
    return _hooks_in(tables) if any(tables) else []


def hooks_on_parameter(parameter: torch.Tensor) -> list[Any]:
    _, *tables = _ON_PARAMETER(parameter)
    return _hooks_in(tables) if any(tables) else []


def are_bare(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether none has a hook or an attribute."""
    return not any(chain.from_iterable(map(_ON_PARAMETER, parameters)))


def hooks_on_optimizer(optimizer: object) -> list[Any]:
    return _hooks_in(map(vars(optimizer).get, _OPTIMIZER_HOOKS[:2]))


def _hooks_in(tables: Iterable[Any]) -> list[Any]:
    return [hook for table in filter(None, tables) for hook in table.values()]


def module_fields(module: torch.nn.Module) -> dict[str, Any]:
    """What `build_module` needs beside the three tables."""
    skipped = (_OF_EMPTY_MODULES - {"training", "_non_persistent_buffers_set"}) | {"_flat_weights", "_flat_weight_refs"}
    return {name: None if name == "_trainer" else field for name, field in vars(module).items() if name not in skipped}


def build_module(kind: Any, fields: dict[str, Any], tables: list[dict[str, Any]]) -> torch.nn.Module:
    """Without its constructor, whose arguments are not known."""
    module = object.__new__(kind)
    vars(module).update(vars(torch.nn.Module()), **fields)
    for table, content in zip(module_tables(module), tables, strict=True):
        table.update(content)
    if isinstance(module, torch.nn.RNNBase):
        module._init_flat_weights()
    return module


def register_tensor(module: torch.nn.Module, name: str, tensor: torch.Tensor, is_persistent: bool) -> None:
    """Whatever the name stands for now: the public methods refuse one that is taken."""
    for table in vars(module), *module_tables(module):
        if table is not (module._parameters if isinstance(tensor, torch.nn.Parameter) else module._buffers):
            table.pop(name, None)
    if isinstance(tensor, torch.nn.Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor, is_persistent)


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def recorded_dtype(module: torch.nn.Module) -> Any:
    """What a LightningModule answers for `dtype`. `double()` and the like set it, and nothing else does."""
    return vars(module).get("_dtype")


def record_dtype(module: torch.nn.Module, dtype: torch.dtype) -> None:
    vars(module)["_dtype"] = dtype


def state_dict_code(modules: list[torch.nn.Module]) -> list[Any]:
    """The methods and hooks that decide what their `state_dict` holds."""
    kinds = {type(module) for module in modules}
    methods = [method for kind in kinds for method in (kind.state_dict, kind._save_to_state_dict)]
    return methods + _hooks_in(chain.from_iterable(map(_SAVING_HOOKS, modules)))


def uncompiled(value: Any) -> Any:
    """The module inside what `torch.compile` returned, which has no public name. Anything else is returned as it is."""
    return getattr(value, "_orig_mod", value)


def is_compiled(module: Any) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or as Lightning unwraps the first of these."""
    return any(vars(module).get(name) is not None for name in ("_compiled_call_impl", "_compiler_ctx", "dynamo_ctx"))
