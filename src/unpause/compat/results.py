"""`TrainResult` and `EvalResult`, which the steps of Lightning 0.9 returned."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from unpause.compat.inspecting import is_running_step, own_method
from unpause.compat.patching import override


class Result(dict):
    """Holds calls of `log` until the step returns. Attributes set on it are the step's outputs."""

    def __init__(self, minimize: Any = None, **monitored: Any) -> None:
        super().__init__({} if minimize is None else {"loss": minimize})
        vars(self)["calls"] = []
        for name, value in monitored.items():
            if value is not None and value is not False:
                self.log(name, value, on_step=False, on_epoch=True, sync_dist=True)

    def __getattr__(self, name: str) -> Any:
        try:
            return self["loss" if name == "minimize" else name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self["loss" if name == "minimize" else name] = value

    def log(self, name: str, value: Any, *args: Any, **settings: Any) -> None:
        self.calls.append((name, value, args, settings))

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **settings: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value, *args, **settings)

    def log_with(self, model: Any) -> None:
        for name, value, args, settings in self.calls:
            model.log(name, value, *args, **settings)


class TrainResult(Result):
    def __init__(self, minimize: Any = None, early_stop_on: Any = None, checkpoint_on: Any = None) -> None:
        super().__init__(minimize, early_stop_on=early_stop_on, checkpoint_on=checkpoint_on)


class EvalResult(Result):
    def __init__(self, early_stop_on: Any = None, checkpoint_on: Any = None) -> None:
        super().__init__(val_early_stop_on=early_stop_on, val_checkpoint_on=checkpoint_on)


def unwrap_results(model: Any) -> None:
    steps = [step for step in ("training_step", "validation_step", "test_step") if own_method(model, step)]
    override(model, {step: _unwrapping(getattr(type(model), step), step) for step in steps})


def _unwrapping(function: Callable[..., Any], step: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def unwrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(self, *args, **kwargs)
        if not isinstance(result, Result) or not is_running_step(self.trainer, step):
            return result
        result.log_with(self)
        return dict(result) or None

    return unwrapped
