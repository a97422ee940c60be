"""Deciding where a launched run goes on from. Every rank reads the same files and so decides the same."""

import os
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetrain import events, flight, locks
from safetrain.epoch.context import Launch
from safetrain.errors import GpuLost, UsageError
from safetrain.folder import Folder
from safetrain.state import checkpoints, health, points, saving
from safetrain.state.points import KEY, NewerFormat
from safetrain.text import some


@dataclass
class Plan:
    checkpoint: dict[str, Any] | None = None  # None for a run that starts where the script says
    path: Path | None = None
    notes: list[str] = field(default_factory=list)
    continues: bool = False  # the folder's resume points are this run's own past
    origin: dict[str, Any] = field(default_factory=dict)  # how this line of training was started

    @property
    def meta(self) -> dict[str, Any]:
        assert self.checkpoint is not None
        return self.checkpoint[KEY]


def setup_of(params: Mapping[str, Any]) -> dict[str, Any]:
    """What decides how the data is cut into steps."""
    return {"world_size": int(os.environ.get("WORLD_SIZE", 1)), "max_duration": params.get("max_duration")}


def plan(launch: Launch, params: MutableMapping[str, Any]) -> Plan:
    """Decide once, at whichever of the script's functions first shows its params."""
    if launch.plan is None:
        folder = Folder(params["exp_dir"])
        if launch.rank == 0:
            with locks.claim(folder, locks.LAUNCHER, unless_held_by=launch.launcher):
                launch.locks.enter_context(locks.claim(folder, locks.TRAINER))
        launch.announce(folder, setup_of(params))
        with flight.during("start-up"):
            launch.plan = Plan() if params.get("print_diagnostics") else _decide(launch, folder)
        launch.resumed = launch.plan.checkpoint is not None
        if launch.resumed and "start_epoch" in params:
            params["start_epoch"] = min(params["start_epoch"], launch.plan.meta["epoch"])
    return launch.plan


def _decide(launch: Launch, folder: Folder) -> Plan:
    flags, source = launch.start_flags, launch.resume_from
    origin: dict[str, Any] = {"flags": flags, "file": source and str(source)}
    notes: list[str] = []
    entries = points.Points(folder).entries()
    newest = _first_healthy([entry.path for entry in reversed(entries)], folder, launch, notes)
    if newest is not None:
        path, checkpoint = newest
        began = checkpoint[KEY]["origin"]
        # A requeued job repeats its command line, which must not take it back to where it first began.
        if source is None:
            goes_on = not flags or flags == began.get("flags")
        else:
            goes_on = origin["file"] == began.get("file") and not _gave_up_last(folder)
        if goes_on:
            if flags or source:
                notes.append(f"{_spelled(launch)} was obeyed when this run began, and is now behind it")
            _refuse_newer_epoch_files(folder, path, checkpoint[KEY]["epoch"])
            return Plan(checkpoint, path, notes, continues=True, origin=began)
        if source is None:
            notes.append(f"{_spelled(launch)} was given, so the resume point {path.name} is not used")
    elif entries and not (flags or source):
        raise UsageError(
            f"no resume point in {folder.checkpoints} can be used: {'; '.join(notes)}. "
            "Name a checkpoint with --resume-from, or delete that folder to start over."
        )
    if source is not None and flags:
        notes.append(f"--resume-from wins over {' and '.join(f'--{name} {value}' for name, value in flags.items())}")
    if source is None and int(flags.get("start-batch", 0)) > 0:
        source = folder.exp_dir / f"checkpoint-{int(flags['start-batch'])}.pt"
    if source is None:
        return Plan(notes=notes, origin=origin)
    saving.state.source = source.resolve()
    path, checkpoint = _from_file(source, folder, launch, notes)
    return Plan(checkpoint, path, notes, origin=origin)


def _spelled(launch: Launch) -> str:
    if launch.resume_from is not None:
        return f"--resume-from {launch.resume_from}"
    return " ".join(f"--{name} {value}" for name, value in launch.start_flags.items())


def _gave_up_last(folder: Folder) -> bool:
    """A stop for want of a GPU says nothing against the training so far."""
    happened = [event for event in events.read(folder) if event.get("cause") != GpuLost.cause]
    return [event["kind"] for event in happened if event["kind"] in ("stop", "resume")][-1:] == ["stop"]


def _refuse_newer_epoch_files(folder: Folder, path: Path, epoch: int) -> None:
    """Training that went on without safetrain must not be overwritten from an old resume point."""
    later = folder.exp_dir / f"epoch-{epoch + 1}.pt"
    if later.exists() and later.stat().st_mtime > path.stat().st_mtime:
        raise UsageError(
            f"{later} is newer than the newest resume point, {path.name}. Say where to go on from, with "
            "--resume-from on the last epoch file or on that point."
        )


def _read(path: Path, folder: Folder, launch: Launch, notes: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The checkpoint, repaired and placed, and the names of its poisoned tensors."""
    access = {"trust": launch.trust, "own": path.resolve().is_relative_to(folder.exp_dir.resolve())}
    checkpoint = points.read(path, **access)
    flight.beat()
    own_notes: list[str] = []
    if KEY not in checkpoint:
        borrowed = checkpoints.borrow_average(checkpoint, path, **access)
        own_notes = [borrowed] if borrowed else []
        own_notes += checkpoints.repair(checkpoint)
        checkpoint[KEY], placing = checkpoints.place(checkpoint, path, **access)
        own_notes += placing
    exempt = checkpoint[KEY].get("exempt", ())
    bad = [
        name
        for key in checkpoint
        if str(key).startswith(("model", "optim"))
        for name in health.poisoned(checkpoint[key], key, exempt)
    ]
    notes += [] if bad else own_notes
    return checkpoint, bad


def _first_healthy(
    paths: list[Path], folder: Folder, launch: Launch, notes: list[str]
) -> tuple[Path, dict[str, Any]] | None:
    for path in paths:
        try:
            checkpoint, bad = _read(path, folder, launch, notes)
        except NewerFormat:
            raise
        except UsageError as error:
            notes.append(f"passed over: {error}")
            continue
        if not bad:
            return path, checkpoint
        notes.append(f"passed over: {path.name} has NaN or inf in {some(bad, 3)}")
    return None


def _from_file(source: Path, folder: Folder, launch: Launch, notes: list[str]) -> tuple[Path, dict[str, Any]]:
    checkpoint, bad = _read(source, folder, launch, notes)
    if not bad:
        return source, checkpoint
    problem = f"{source} is poisoned: it has NaN or inf in {some(bad)}"
    notes.append(problem)
    found = _first_healthy(_neighbours(source, checkpoint[KEY], folder, launch), folder, launch, notes)
    if found is None:
        raise UsageError(f"{problem}. No healthy checkpoint lies beside it.")
    return found


def _neighbours(source: Path, meta: dict[str, Any], folder: Folder, launch: Launch) -> list[Path]:
    """The checkpoints beside `source` that come before it in training, newest first."""
    directory = source.parent
    ours = points.entries_in(directory) + points.Points(Folder(directory)).entries()
    steps = {entry.path: entry.step for entry in ours}
    steps.update({path: step for step, path in saving.numbered_checkpoints(directory).items()})
    epochs = {int(path.stem[6:]): path for path in directory.glob("epoch-*.pt") if path.stem[6:].isdigit()}
    others = list(directory.glob("bad-model-first-warning-0.pt"))
    # Their names do not tell their step. The newest healthy epoch file is the only one that can matter.
    for group in (others, [epochs[epoch] for epoch in sorted(epochs, reverse=True) if epoch <= meta["epoch"]]):
        if found := _first_healthy([path for path in group if path != source], folder, launch, []):
            steps[found[0]] = found[1][KEY]["step"]
    earlier = [path for path, step in steps.items() if step <= meta["step"] and path != source]
    return sorted(earlier, key=lambda path: (steps[path], not path.name.startswith("checkpoint-")), reverse=True)
