"""One run of a loop through its loaders, combined as Lightning's CombinedLoader combines them."""

import math
import time
from collections.abc import Callable
from typing import Any

from unpause.bridge.internals.loading import DataLoop, Step
from unpause.data.feed import Feed
from unpause.data.order import END
from unpause.state.parts import Caveat, Plain


class Epoch:
    """Where the number of steps is not certain it fetches one ahead: Lightning must know the last in advance."""

    def __init__(
        self,
        loop: DataLoop,
        feeds: list[Feed],
        key: list[int],
        looks_ahead: bool,
        has_ended: Callable[[bool], bool] = bool,
    ) -> None:
        """`has_ended` turns whether this rank has run out into whether the epoch has."""
        self._loop, self._feeds, self.key = loop, feeds, key
        self._mode, self._limits, self._length = loop.mode, loop.limits, loop.rewind()
        self._looks_ahead, self._has_ended = looks_ahead or self._length == math.inf, has_ended
        self.position = 0
        """How many steps were handed out."""
        self.is_over = self._length == 0
        self.seconds_waiting = 0.0
        self.indices: list[Any] = []
        self._fetched, self._current = 0, 0
        self._ahead: Any = None
        self._pass_starts = [0] * len(feeds)

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> Step:
        started = time.perf_counter()
        step = END if self.is_over else self._ahead or self._fetch()
        if step is END:
            self.finish()
            raise StopIteration
        self.position += 1
        self.indices, self._ahead = [feed.indices for feed in self._feeds], None
        if self._looks_ahead and self.position < self._length:
            self._ahead = self._fetch()
        if self._ahead is END or self.position >= self._length:
            self.finish()
            self._loop.mark_last()
        self.seconds_waiting += time.perf_counter() - started
        return step

    def finish(self) -> None:
        self.is_over, self._ahead = True, None
        for feed in self._feeds:
            feed.finish()

    def _fetch(self) -> Any:
        step = self._next_in_sequence() if self._mode == "sequential" else self._next_of_each()
        self._fetched += 1
        return END if (self._has_ended(step is END) if self._looks_ahead else step is END) else step

    def _next_in_sequence(self) -> Any:
        while self._current < len(self._feeds):
            feed, limit = self._feeds[self._current], self._limits[self._current]
            is_begun = self._fetched > self._pass_starts[self._current]
            if limit > 0 and not is_begun:
                feed.begin([*self.key, 0], limit)
            if limit > 0 and feed.count < limit and (batch := feed.next()) is not END:
                return batch, feed.count - 1, self._current
            feed.finish()
            self._current += 1
            self._pass_starts[self._current :] = [self._fetched] * (len(self._feeds) - self._current)
        return END

    def _next_of_each(self) -> Any:
        if self._fetched == 0:
            for feed in self._feeds:
                feed.begin([*self.key, 0], self._length)
        batches = []
        for number, feed in enumerate(self._feeds):
            batch = feed.next()
            if batch is END and self._mode == "max_size_cycle":
                if all(other is feed or other.key[-1] > 0 for other in self._feeds):
                    return END
                self._pass_starts[number] = self._fetched
                feed.begin([*self.key, feed.key[-1] + 1], self._length - self._fetched)
                batch = feed.next()
            if batch is END and self._mode != "max_size":
                return END
            batches.append(batch)
        return self._step(batches)

    def _step(self, batches: list[Any]) -> Any:
        if all(batch is END for batch in batches):
            return END
        return [None if batch is END else batch for batch in batches], self._fetched, 0

    def capture(self) -> Plain:
        return {
            "key": list(self.key),
            "position": self.position,
            "length": self._length,
            "limits": list(self._limits),
            "is_over": self.is_over,
            "is_ahead": self._ahead is not None,
            "pass_starts": list(self._pass_starts),
            "feeds": [feed.capture() for feed in self._feeds],
        }

    def resume(self, saved: Plain) -> list[Caveat]:
        # A sampler that packs batches anew each time has another length each time that it is asked.
        if saved.get("limits") == self._limits and max(saved["length"], self._length) < math.inf:
            self._length = saved["length"]
            self._loop.set_length(self._length)
        self.position = self._fetched = saved["position"]
        self._pass_starts = list(saved["pass_starts"])
        batches, caveats = [], []
        for feed, state, start in zip(self._feeds, saved["feeds"], self._pass_starts, strict=True):
            batch, found = feed.resume(state, self._length - start, saved["is_ahead"]) if state["count"] else (END, [])
            batches.append(batch if state["is_open"] else END)
            caveats += found
        if saved["is_ahead"]:
            self._ahead = self._step(batches)
            self._fetched += 1
        self.is_over = saved["is_over"] or self.position >= self._length
        return caveats

    def jump(self, saved: Plain, position: int) -> list[Caveat]:
        self.position = self._fetched = position
        self.is_over = saved["is_over"] or position >= self._length
        caveats = []
        for number, feed in enumerate([] if self.is_over else self._feeds):
            cycles = self._mode == "max_size_cycle" and 0 < feed.length < math.inf
            passes, offset = divmod(position, int(feed.length)) if cycles else (0, position)
            self._pass_starts[number] = position - offset
            caveats += feed.jump(saved["feeds"][number], [*self.key, passes], offset, self._length - position + offset)
        return caveats
