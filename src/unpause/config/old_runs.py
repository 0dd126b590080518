"""The files of a run folder that another launcher wrote."""

from pathlib import Path

from unpause.errors import Refused

_CHECKPOINT_PLACES = ("checkpoints/*.ckpt", "*.ckpt", "checkpoints/*/*.ckpt", "*/*/checkpoints/*.ckpt")


def old_run_folder(resume: str) -> Path:
    """The run's folder, given that folder or a checkpoint inside it."""
    path = Path(resume).expanduser().absolute()
    if path.is_dir() and path.suffix != ".ckpt":
        return path.parent if path.name == "checkpoints" else path
    return next((folder.parent for folder in list(path.parents)[:2] if folder.name == "checkpoints"), path.parent)


def old_config_files(resume: str) -> list[Path]:
    """The configs that the run saved, in the order in which they merge. Each launch added files named by date."""
    if not Path(resume).expanduser().exists():
        return []
    folder = old_run_folder(resume)
    for pattern in "configs/*-project.yaml configs/*-lightning.yaml", ".hydra/config.yaml", "config.yaml":
        if files := sorted(file for part in pattern.split() for file in folder.glob(part)):
            return files
    return []


def old_checkpoint(resume: str) -> Path:
    """The checkpoint itself, or the one to continue the folder from: last.ckpt, or else the newest."""
    path = Path(resume).expanduser().absolute()
    if not path.exists():
        raise Refused(f"{resume} does not exist. -r takes a run's folder or a checkpoint; `unpause ls` lists the runs.")
    if path.is_file() or path.suffix == ".ckpt":
        return path
    for place in _CHECKPOINT_PLACES:
        if files := [file for file in path.glob(place) if file.exists()]:
            # After a resume, Lightning writes last-v1.ckpt and leaves last.ckpt stale.
            last = [file for file in files if file.stem == "last" or file.stem.startswith("last-v")]
            return max(last or files, key=lambda file: (file.stat().st_mtime_ns, file.name))
    raise Refused(
        f"{resume} holds no run.json and no .ckpt file, so there is nothing to continue. Leave out -r to start."
    )
