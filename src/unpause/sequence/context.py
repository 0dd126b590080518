"""The backbone's state from one batch to the next."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

Carry = Literal["none", "reset", "bptt", "tbptt"]

Advance = Callable[[Tensor, Any, Mapping[str, Any]], Any]
"""(inputs, state, extras) to the state after them."""


class Context:
    """What one pass over a loader remembers. These are plain attributes, so each rank's are in its checkpoints."""

    def __init__(self, carry: Carry, batches: int) -> None:
        self.carry = carry
        self.batches = batches
        self.forget()

    def forget(self) -> None:
        self.state: Any = None
        self.recent: list[tuple[Tensor, dict[str, Any]]] = []
        self.rows = 0

    def state_before(self, inputs: Tensor, extras: Mapping[str, Any], batch_index: int, advance: Advance) -> Any:
        """None stands for a fresh state."""
        # In a batch of another size, a row no longer continues the row before it.
        if batch_index == 0 or len(inputs) != self.rows or self._asks_for_reset(extras, batch_index):
            self.forget()
        if not self.recent:
            return self.state
        state = None
        with torch.no_grad():
            for earlier_inputs, earlier_extras in self.recent:
                state = advance(earlier_inputs, state, earlier_extras)
        torch.clear_autocast_cache()  # or the weights' casts, made without gradients, would serve this batch too
        return state

    def remember(self, inputs: Tensor, extras: Mapping[str, Any], state: Any) -> None:
        self.rows = len(inputs)
        if self.carry in ("reset", "tbptt"):
            self.state = apply_to_collection(state, Tensor, Tensor.detach)
        elif self.carry == "bptt" and self.batches:
            self.recent = [*self.recent, (inputs, dict(extras))][-self.batches :]

    def _asks_for_reset(self, extras: Mapping[str, Any], batch_index: int) -> bool:
        if self.carry == "reset":
            return batch_index % (self.batches + 1) == 0
        if self.carry != "tbptt":
            return False
        flags = torch.as_tensor(extras.get("reset", False))
        if flags.any() != flags.all():
            raise ValueError(
                "The batch asks to reset only some of its rows. With carry=tbptt they start anew together."
            )
        return bool(flags.any())
