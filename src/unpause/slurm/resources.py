"""The nodes, tasks and GPUs that a config's `trainer` needs."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from unpause.errors import Refused
from unpause.slurm.options import Option, Options

_COUNTS = ("--nodes", "--ntasks", "--ntasks-per-node")


class Resources(NamedTuple):
    nodes: int
    tasks_per_node: int
    gpus_per_node: int
    """Those to ask for: none if the user's own options do."""

    @property
    def options(self) -> list[Option]:
        options = [Option("--nodes", str(self.nodes)), Option("--ntasks-per-node", str(self.tasks_per_node))]
        return options + ([Option("--gres", f"gpu:{self.gpus_per_node}")] if self.gpus_per_node else [])


def resources_for(trainer: Mapping[str, Any], options: Options, has_gpus: bool | None) -> Resources:
    """Refuses options that disagree. `has_gpus` is about the partition, and None if that is not known."""
    nodes = trainer.get("num_nodes", 1)
    if type(nodes) is not int or nodes < 1:
        raise Refused(f"trainer.num_nodes is {nodes!r}, and it must be a positive whole number.")
    accelerator = trainer.get("accelerator", "auto")
    asked_gpus = _gpus_per_node(options, nodes)
    on_gpu = accelerator in ("gpu", "cuda") or (accelerator == "auto" and bool(asked_gpus or has_gpus is not False))
    # Lightning takes every GPU that the job is given, and one process on a CPU.
    devices = _device_count(trainer.get("devices", "auto"))
    if devices is None:
        devices = (asked_gpus or _count(options.value("--ntasks-per-node")) or 1) if on_gpu else 1

    needed = dict(zip(_COUNTS, (nodes, nodes * devices, devices), strict=True))
    for name, count in needed.items():
        if (text := options.value(name)) is not None and text not in (str(count), f"{count}-{count}"):
            raise Refused(
                f"{name}={text} disagrees with trainer.devices={devices} and trainer.num_nodes={nodes}."
                " Leave it out, and set those two before the --: the tasks follow from them."
            )
    if on_gpu and asked_gpus is not None and asked_gpus < devices:
        raise Refused(
            f"The options ask for {asked_gpus} GPU(s) on each node, and trainer.devices is {devices}."
            " Ask for as many, or leave that option out."
        )
    if on_gpu and options.has("--gpus-per-task"):
        _check_gpus_per_task(options, devices)
    if not on_gpu or asked_gpus is not None or options.has("--gpus-per-task", "--gpus-per-socket"):
        return Resources(nodes, devices, 0)
    if options.has("--gres"):  # it would replace ours
        raise Refused(f"--gres={options.value('--gres')} names no GPUs. Add them to it, as in ...,gpu:{devices}.")
    return Resources(nodes, devices, devices)


def _check_gpus_per_task(options: Options, devices: int) -> None:
    text = options.value("--gpus-per-task") or ""
    if sum(map(_gpus_in, text.split(","))) != 1:
        raise Refused(
            f"--gpus-per-task={text} does not fit: each task uses one GPU. Set their number with trainer.devices."
        )
    if devices > 1 and options.value("--gpu-bind") != "none":
        raise Refused(
            "With --gpus-per-task a task sees only its own GPU, and Lightning needs each to see all of its node's."
            " Leave it out, or add --gpu-bind=none."
        )


def _device_count(devices: Any) -> int | None:
    """None for as many as there are."""
    if devices in ("auto", -1, "-1"):
        return None
    if isinstance(devices, list) and devices:
        if devices != list(range(len(devices))):
            raise Refused(
                f"trainer.devices is {devices}, but SLURM picks a job's GPUs and numbers them from 0."
                f" Set trainer.devices={len(devices)}."
            )
        return len(devices)
    if not (count := _count(str(devices))):
        raise Refused(f"trainer.devices is {devices!r}. Set it to the number of devices on each node.")
    return count


def _gpus_per_node(options: Options, nodes: int) -> int | None:
    if (text := options.value("--gpus-per-node")) is not None:
        return sum(map(_gpus_in, text.split(",")))
    if (text := options.value("--gpus")) is not None:
        return sum(map(_gpus_in, text.split(","))) // nodes
    named = [part for part in (options.value("--gres") or "").split(",") if re.match(r"(gres[:/])?gpu(:|$)", part)]
    return sum(map(_gpus_in, named)) if named else None


def _gpus_in(part: str) -> int:
    """4, a100:4 and gpu:a100:4 are four; gpu and gpu:a100 are one."""
    count = _count(part.rpartition(":")[2])
    return 1 if count is None else count


def _count(text: str | None) -> int | None:
    return int(text) if text is not None and re.fullmatch(r"[0-9]{1,6}", text) else None
