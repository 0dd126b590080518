"""Captures and restores the state of a run in progress. checkpoints/schema.py describes what is stored."""

import dataclasses
import platform
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import Trainer

from unpause import terminal
from unpause.bridge.internals import members, saving, sharding, strategies, zero
from unpause.bridge.internals.logged import LoggedValues
from unpause.bridge.internals.loops import SavePoint
from unpause.bridge.internals.patches import patches_of
from unpause.bridge.markers import has_declared_state
from unpause.bridge.namespace import derives_from
from unpause.bridge.topology import topology_of
from unpause.bridge.trainer_parts import callbacks_of, datamodule_of
from unpause.checkpoints.schema import Initial, Layout, RankState, RunMetadata
from unpause.data import Loaders
from unpause.engine.context import LaunchContext
from unpause.engine.network import summation_conditions
from unpause.engine.parts import optimizers, pruning, structure
from unpause.engine.parts.attached import Attached
from unpause.engine.parts.modes import Modes
from unpause.engine.parts.optimizer_state import OptimizerState
from unpause.engine.parts.same_on_ranks import with_rank_zeros, without_rank_zeros
from unpause.engine.parts.saving_hooks import dump_and_undo, has_saving_hooks
from unpause.engine.parts.tensors import Tensors
from unpause.engine.parts.trainer_fields import Limits, TrainerFields
from unpause.engine.parts.weights import Weights
from unpause.engine.resuming import overrides
from unpause.replicas import Replicas, replicas_of
from unpause.runs.provenance import imported_distributions, library_versions
from unpause.state.attributes import Attributes, unsaved
from unpause.state.built import Built
from unpause.state.checksums import checksum
from unpause.state.module_variables import ModuleVariables
from unpause.state.parts import Caveat, Plain, StatePart
from unpause.state.rng import GlobalRng, rng_preserved
from unpause.weights.starting import Loaded

# The shares of state.limit_mb that unchanged values may take in each checkpoint. More without a seed.
_BUILT_SHARE, _UNSEEDED_BUILT_SHARE, _UNSEEDED_LEFT_OUT_SHARE = 1 / 16, 1 / 4, 1 / 64


class RunState:
    def __init__(
        self, context: LaunchContext, trainer: Trainer, callbacks: dict[str, Any], on_progress: Callable[[], None]
    ) -> None:
        self._context, self._trainer = context, trainer
        self._callback_names = {id(callback): name for name, callback in callbacks.items()}
        self.loaders = Loaders(trainer, context.config.seed, lambda: self.attributes, on_progress)
        patches_of(trainer).add(trainer, "unpause_loaders", self.loaders)  # `replay` asks for a batch's indices
        if context.config.replicas is not None:
            Replicas(trainer, context.config.replicas, context.ranks, self._watched)
        self.versions = library_versions()
        imported_distributions()  # the first call is slow, and would hold up the first save
        self.accumulation = trainer.accumulate_grad_batches
        self.first_accumulation = self.accumulation
        self.initial: Initial = {}
        self.from_init = Loaded()
        self.reads_limit = False
        self._warned: set[str] = set()
        self.notes: list[str] = []
        """For the header."""
        self.structure: structure.Structure | None = None
        """None where the strategy splits the model. A stage after `fit` goes on with the one that it finds."""
        self._built: Plain = None
        self.unrepeatable: set[str] = set()
        """Kernels that torch has warned about."""
        self.optimizer_changes = optimizers.OptimizerChanges(trainer)
        self.fields = TrainerFields(trainer)
        self._limit_bytes = int(context.config.state.limit_mb * 2**20)

    def _watched(self) -> list[Attributes]:
        """All that a step may change, beside tensors and optimizers."""
        branches = (part.branch if isinstance(part, Attached) else part for part in self.parts)
        return [one for one in branches if isinstance(one, Attributes)]

    def take_baseline(self) -> None:
        """Once a stage's setup() has run."""
        trainer = self._trainer
        roots = {"model": trainer.lightning_module, "data": datamodule_of(trainer)}
        for callback in self.user_callbacks():
            name = self._callback_names.get(id(callback), type(callback).__name__)
            roots[f"callbacks.{name}" + "_" * (f"callbacks.{name}" in roots)] = callback
        roots = {name: root for name, root in roots.items() if root is not None}
        excluded = [*self._context.config.state.exclude, *zero.bookkeeping(trainer.strategy)]
        self.attributes = Attributes(roots, self._limit_bytes, excluded)
        self.fields.take_baseline()
        if not strategies.splits_model(trainer.strategy) and (trainer.state.fn == "fit" or self.structure is None):
            self.structure = structure.Structure(trainer.lightning_module, self.attributes)

    def compare_built(self, metadata: RunMetadata | None) -> list[Caveat]:
        """In `fit`, with what the run's last launch built, if there was one. A collective."""
        context, caveats = self._context, []
        built = Built(self.attributes, self._trainer.lightning_module)
        if metadata is not None and metadata.rank_count == context.rank_count:
            saved = self.saved_for_this_rank(metadata)
            if saved.built is not None:
                back, others = built.compare(saved.built, saved.attributes, saved.tensors, self.is_same_launch)
                if back:
                    self.notes.append(
                        f"{terminal.name_some(back)}: built with other values now, so taken from the checkpoint"
                    )
                if others:
                    caveats.append(f"{terminal.name_some(others)} differs from what the first launch built")
        self._built = built.record(int(self._limit_bytes * (_BUILT_SHARE if context.seeded else _UNSEEDED_BUILT_SHARE)))
        mine = None if self._built is None else checksum(self._built)
        if context.ranks.broadcast(mine) == mine and not context.is_rank_zero:
            self._built = None
        return caveats

    @property
    def is_same_launch(self) -> bool:
        """Whether the code and the config are those of the checkpoint, apart from a limit that nothing reads."""
        resume, metadata = self._context.resume, self._context.resumed
        if resume is None or metadata is None:
            return True
        changes = [one for one in resume.changes if one.key != "guard.skip"]  # it changes only steps that lie ahead
        return not resume.caveats and all(one.raises_limit and not metadata.reads_limit for one in changes)

    def take_fit_baseline(self) -> None:
        """Before anything is loaded or an optimizer is built."""
        context, trainer = self._context, self._trainer
        self._attached = Attached(trainer, self.attributes, self.is_same_launch)
        self.limits = Limits(trainer, [change.key for change in context.resume.changes] if context.resume else ())
        room = 0 if context.seeded else int(self._limit_bytes * _UNSEEDED_LEFT_OUT_SHARE)
        self.weights = Weights(trainer.lightning_module, room)

    def take_device_baseline(self) -> None:
        """Once the model is on its device."""
        trainer = self._trainer
        self.attributes.rebase_moved()
        self._tensors = Tensors(trainer, self._context.ranks, self._limit_bytes)
        self.parts: list[StatePart] = [self.attributes, self._tensors]
        if trainer.state.fn == "fit":
            self._optimizers = OptimizerState(trainer, self.attributes, self.is_same_launch)
            self.parts += [self._optimizers, self._attached, self.limits]
        self.parts += [
            Modes(trainer.lightning_module),
            self.fields,
            LoggedValues(trainer),
            GlobalRng(trainer.strategy.root_device),
        ]
        if (replicas := replicas_of(trainer)) is not None:
            self.parts.append(replicas)

    def follow_hooks(self) -> None:
        """In `fit`, after hooks that may have put in other optimizers, or added hooks of their own."""
        self._optimizers.follow()
        self._attached.follow()

    def take_loop_baseline(self) -> None:
        """In `fit`, after on_fit_start(). What the user's modules change until here, they change in every launch."""
        self.follow_hooks()
        self._attached.take_over_hookmade()
        held = [watch.target for part in (self._optimizers, self._attached) for watch in part.branch.watches.values()]
        self.variables = ModuleVariables(self.attributes, held)
        self.parts.insert(self.parts.index(self._attached), self.variables)

    def train_start_fired(self) -> None:
        self.follow_hooks()
        self._attached.take_over_hookmade()
        self.variables.after_train_start()
        if self.structure is not None:
            self.structure.note_start()

    def take_weights_baseline(self, saved: Plain = None) -> None:
        """When training is next."""
        if self._has_saving_hooks():
            self.weights.take_baseline(saved)

    def header_lines(self) -> list[str]:
        names = [*self.attributes.spot_checked(), *self.variables.spot_checked()]
        beyond = f"only spot-checked for changes: {terminal.name_some(names)}; a higher state.limit_mb checks more"
        return [*self.notes, beyond] if names else self.notes

    def user_callbacks(self) -> list[Any]:
        """The callbacks whose plain attributes count as state."""
        return [
            callback
            for callback in callbacks_of(self._trainer)
            if not has_declared_state(callback) and not derives_from(callback, "ProgressBar", "ModelSummary", "Timer")
        ]

    def capture(self, point: SavePoint | None) -> tuple[dict[str, Any], RunMetadata]:
        """Lightning's checkpoint and ours, with live tensors. A collective. With no save point, it is the final one."""
        trainer, context = self._trainer, self._context
        # After `fit` only stages follow, which need little, unless a script goes on to use all of its objects.
        is_whole = point is not None or context.config.script is not None
        parts: list[StatePart] = [*self.parts, self.loaders] if is_whole else [self.attributes, self._tensors]
        with members.unchanging(trainer.lightning_module):
            captured = {part.key: part.capture() for part in parts}
            has_hooks = self._has_saving_hooks()
        # The user's saving hooks may draw numbers, and when a run saves must not change its result.
        with rng_preserved(), sharding.shards_left_in_place(trainer.strategy):
            checkpoint = self._dump(captured, is_whole) if has_hooks else saving.dump(trainer)
        captured |= {"structure": self.structure and self.structure.capture(), "built": self._built}
        if point is not None:
            self._warn_of_losses(RankState(**captured))
        ranks = self._gather_ranks(captured | {"optimizer_fields": {}} if is_whole else captured)
        needs_init = self.from_init.is_needed_by(checkpoint.get("state_dict", {}), trainer.lightning_module)
        with members.unchanging(trainer.lightning_module):  # not across the dump, in which FSDP swaps parameters
            groups, pruned = optimizers.group_names(trainer), pruning.pruned_tensors(trainer.lightning_module)
        return checkpoint, RunMetadata(
            step=context.step,
            global_step=trainer.global_step,
            epoch=trainer.current_epoch,
            mid_epoch=point is not None and point.mid_epoch,
            final=point is None,
            counters=saving.fit_counters(trainer),
            config=context.config.plain(),
            code=context.sources.current(),
            versions=self.versions,
            distributions=imported_distributions(),
            hardware=self.hardware(),
            layout=self.layout(),
            initial=self.initial,
            starting_values=self.attributes.starting_values(ranks[0].attributes),
            needs_init=self.from_init.digest if needs_init else None,
            reads_limit=self.reads_limit,
            unrepeatable=sorted(self.unrepeatable),
            optimizers=optimizers.kinds(trainer),
            groups=groups,
            groups_at_epoch_start=self.optimizer_changes.groups_at_epoch_start,
            replacing_epochs=sorted(self.optimizer_changes.replacing_epochs),
            scheduler_steps=overrides.scheduler_steps(trainer),
            pruned=pruned,
            ranks=ranks,
        )

    def _has_saving_hooks(self) -> bool:
        """A model that is split has no whole live weights to compare with, or to put back."""
        return self.structure is not None and has_saving_hooks(self._trainer)

    def _dump(self, captured: dict[str, Plain], is_whole: bool) -> dict[str, Any]:
        """Adds to `captured` the live state that the hooks have kept out of Lightning's checkpoint."""
        checkpoint, has_undone = dump_and_undo(self._trainer)
        if has_undone:  # so a note that the hook has swapped the weights must go too
            self.attributes.rewind_to(captured["attributes"])
            if is_whole:
                self._optimizers.rewind_to(captured["optimizers"])
        if is_whole and not self._optimizers.is_in(checkpoint):
            captured["optimizers"] = self._optimizers.capture(checkpoint)
        if self._context.is_rank_zero:
            captured["weights"] = self.weights.capture(checkpoint.get("state_dict", {}), final=not is_whole)
        return checkpoint

    def _warn_of_losses(self, state: RankState) -> None:
        """Of each, at the first save that has it."""
        if lost := self._unheard(structure.lost(state.structure)):
            terminal.warn(
                f"This checkpoint cannot be resumed, as nothing can build {'; '.join(lost)} again. Build it in"
                " __init__, setup() or a start hook."
            )
        if lost := self._unheard(_unsaved(state)):
            terminal.warn(f"A resume of this run will not be exact: {'; '.join(lost)}. See state.exclude.")

    def _unheard(self, losses: list[str]) -> list[str]:
        new = [one for one in losses if one not in self._warned]
        self._warned.update(new)
        return new

    def _gather_ranks(self, captured: dict[str, Plain]) -> list[RankState]:
        """Every rank's state on rank 0, and only its own on any other rank, or where each rank writes its own files."""
        context = self._context
        for key in ("optimizers", "attached") if "optimizers" in captured else ():
            captured[key] = without_rank_zeros(captured[key], context.ranks)
        if strategies.saves_shards(self._trainer.strategy):
            return [RankState(**captured)]
        if not context.is_rank_zero:
            captured = apply_to_collection(captured, torch.Tensor, lambda tensor: tensor.to("cpu", copy=True))
        state = RankState(**captured)
        gathered = context.ranks.gather(RankState() if context.is_rank_zero else state)
        return [state, *gathered[1:]]

    def saved_for_this_rank(self, metadata: RunMetadata) -> RankState:
        """With another number of processes, every rank takes rank 0's state."""
        first, ranks = metadata.ranks[0], self._context.ranks
        mine = metadata.ranks[ranks.rank] if len(metadata.ranks) == ranks.size else first
        return dataclasses.replace(
            mine,
            tensors={**mine.tensors, "values": first.tensors["values"] | mine.tensors["values"]},
            optimizers=with_rank_zeros(mine.optimizers, first.optimizers),
            attached=with_rank_zeros(mine.attached, first.attached),
            weights=first.weights,
            replicas=first.replicas and {at: own for one in metadata.ranks for at, own in one.replicas.items()},
            built=first.built if mine.built is None else mine.built,
        )

    def restore(self, saved: RankState) -> list[Caveat]:
        """The parts that `saved` has. The structure and the weights come before, and the loaders last of all."""
        present = [(part, state) for part in self.parts if (state := getattr(saved, part.key)) is not None]
        if saved.optimizer_fields:
            self._optimizers.restore_released(saved.optimizer_fields)
        self._warned.update(_unsaved(saved))  # the resume line has them
        return [caveat for part, state in present for caveat in part.restore(state)]

    def reset_unsaved_buffers(self, saved: RankState) -> list[Caveat]:
        return self._tensors.reset_unsaved(saved.tensors)

    def layout(self) -> Layout:
        return {
            "processes": topology_of(self._trainer).replicas,
            "batch_size": self.loaders.batch_size(),
            "accumulation": self.accumulation,
            "first_accumulation": self.first_accumulation,
        }

    def hardware(self) -> dict[str, Any]:
        """What decides which kernels run, and how they split their sums."""
        device, sums = self._trainer.strategy.root_device, summation_conditions(self._trainer)
        if device.type == "cuda":
            return {"device": torch.cuda.get_device_name(device), "cudnn": torch.backends.cudnn.version(), **sums}
        kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}" if device.type == "cpu" else ""
        return {"device": f"{device.type} {kind}".strip(), "threads": torch.get_num_threads(), **sums}


def _unsaved(state: RankState) -> list[Caveat]:
    branches = (part["changed"] for part in (state.optimizers, state.attached) if part)
    return [caveat for capture in (state.attributes, state.variables, *branches) for caveat in unsaved(capture or {})]
