"""When `init` loads and freezes, which depends on the strategy and on whether the run has trained."""

from typing import Any

from unpause.bridge.internals import strategies
from unpause.bridge.namespace import derives_from
from unpause.checkpoints import files
from unpause.engine import changes
from unpause.engine.job import Job
from unpause.engine.run_state import RunState
from unpause.weights import starting
from unpause.weights.loading import lacks_memory


class StartingWeights:
    """The engine calls `unsplit` before the first stage, and `built` and `placed` in each. Only the first counts."""

    def __init__(self, job: Job, trainer: Any, state: RunState) -> None:
        self._job, self._strategy, self._state = job, trainer.strategy, state
        self._takes_whole_tensors = derives_from(self._strategy, "ModelParallelStrategy")
        self._is_described = False
        self._frozen: list[str] | None = None
        self._origin: list[str] | None = None

    @property
    def lines(self) -> list[str]:
        """They say where the weights come from."""
        return [*(self._origin or ()), *(self._frozen or ())]

    def unsplit(self, model: Any) -> None:
        if strategies.splits_model(self._strategy) and any(True for _ in model.parameters()):
            self._describe(model)
            if not self._takes_whole_tensors:
                self.built(model)

    def built(self, model: Any) -> None:
        self._describe(model)
        # If any weight lacks memory, the strategy is about to make all of them anew.
        if not (self._takes_whole_tensors and lacks_memory(model)):
            self.placed(model)
        if self._frozen is None:
            self._frozen = starting.freeze(model, self._job.config.init)

    def placed(self, model: Any) -> None:
        if self._origin is None:
            self._origin = self._load(model)

    def _describe(self, model: Any) -> None:
        if not self._is_described:
            self._state.initial["weights"], self._is_described = changes.describe_weights(model), True

    def _load(self, model: Any) -> list[str]:
        job, init = self._job, self._job.config.init
        if job.resume is None or (job.resume.checkpoint is None and not job.folder.final.exists()):
            self._state.from_init = starting.load_init(model, init)
            return list(self._state.from_init.lines) or [f"as the model builds them, with seed {job.config.seed}"]
        if digest := (files.read_own(job.resume.checkpoint or job.folder.final) or {}).get("needs_init"):
            self._state.from_init = starting.load_left_out(model, init, digest)
            return [f"the run's own, of step {job.step:,}; the frozen ones that it leaves out are from init.from"]
        return [f"the run's own, of step {job.step:,}"]
