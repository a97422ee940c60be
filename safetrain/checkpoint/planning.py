"""Deciding where a run goes on from. Every rank reads the same files and so decides the same."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetrain.checkpoint import changes, formats, lineage, memory, points, saving
from safetrain.checkpoint.formats import NewerFormat
from safetrain.checkpoint.lineage import Origin
from safetrain.checkpoint.point import Point, Position
from safetrain.commands import Invocation, as_keywords
from safetrain.errors import UsageError
from safetrain.records.folder import Folder
from safetrain.text import some


@dataclass
class Start:
    """How the user has asked for the run to start."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # the same on all machines, and through restarts
    invocation: Invocation = field(default_factory=Invocation)
    resume_from: Path | None = None
    trust: bool = False
    start_flags: dict[str, str] = field(default_factory=dict)  # an explicit --start-epoch or --start-batch
    flag_names: set[str] = field(default_factory=set)  # of the script's parser
    slots: list[str] = field(default_factory=list)  # where the launcher keeps points in memory
    plans: "dict[Path, Plan]" = field(default_factory=dict)  # that were made before the loop was first called


@dataclass
class Plan:
    origin: Origin
    point: Point | None = None  # None for a run that starts where the script says
    path: Path | None = None
    notes: list[str] = field(default_factory=list)
    continues: bool = False  # the line of training is the one that the folder already holds
    points_are_ours: bool = False  # and so are its resume points
    source: Path | None = None  # the file that the line began from
    flags: dict[str, Any] = field(default_factory=dict)  # the script's, in this process
    params: dict[str, Any] = field(default_factory=dict)  # the other plain entries of `params`, before training
    had_gpu: bool = False  # when the restored point was saved


def setup_of(params: Mapping[str, Any]) -> dict[str, Any]:
    """What decides how the data is cut into steps."""
    return {"world_size": int(os.environ.get("WORLD_SIZE", 1)), "max_duration": params.get("max_duration")}


def decide(start: Start, folder: Folder, params: Mapping[str, Any]) -> Plan:
    return replace(_Planner(start, folder, params).decide(), flags=changes.flags_of(params, start.flag_names))


def decide_without_launcher(start: Start, folder: Folder, params: Mapping[str, Any]) -> Plan:
    """Nobody knows which flags were typed, so those count that ask for more than the first epoch."""
    later = [key for key, first in (("start_epoch", 1), ("start_batch", 0)) if (params.get(key) or 0) > first]
    try:
        plan = decide(
            replace(start, start_flags={key.replace("_", "-"): str(params[key]) for key in later}), folder, params
        )
    except UsageError as error:
        raise type(error)(as_keywords(str(error))) from None
    return replace(plan, notes=[as_keywords(note) for note in plan.notes])


def source_of(origin: Origin, folder: Folder) -> Path | None:
    """The file that a line was started from. One inside the experiment has moved with it."""
    name = origin.get("file_in_experiment") or origin.get("file")
    return (folder.exp_dir / name).resolve() if name else None


def read(path: Path, folder: Folder, notes: list[str], *, trust: bool) -> tuple[Point, list[str]]:
    """The point, and the names of its poisoned tensors."""
    point, own_notes = formats.read(path, trust=trust, own=path.resolve().is_relative_to(folder.exp_dir.resolve()))
    bad = saving.find_poison(point.objects, point.facts.exempt)
    notes += [] if bad else own_notes
    return point, bad


def first_healthy(paths: list[Path], folder: Folder, notes: list[str], *, trust: bool) -> tuple[Path, Point] | None:
    for path in paths:
        try:
            point, bad = read(path, folder, notes, trust=trust)
        except NewerFormat:
            raise
        except UsageError as error:
            notes.append(f"passed over: {error}")
            continue
        if not bad:
            return path, point
        notes.append(f"passed over: {path.name} has NaN or inf in {some(bad, 3)}")
    return None


class _Planner:
    def __init__(self, start: Start, folder: Folder, params: Mapping[str, Any]) -> None:
        self._start, self._folder, self._notes = start, folder, list[str]()
        self._flags = changes.flags_of(params, start.flag_names)
        self._first_epoch = params.get("start_epoch", 0)
        inputs = lineage.not_from_training(params)
        self._epoch_files = {
            epoch: path
            for epoch, path in lineage.numbered(folder.exp_dir, "epoch").items()
            if path.resolve() not in inputs
        }

    def decide(self) -> Plan:
        start, folder, notes = self._start, self._folder, self._notes
        flags, source = start.start_flags, start.resume_from
        if going_on := self._from_memory() or self._go_on():
            if flags or source:
                notes.append(f"{self._spelled()} was obeyed when this run began, and is now behind it")
            return going_on
        origin: Origin = {"line": start.id, "flags": flags, "file": source and str(source), "args": self._flags}
        if source is not None and source.resolve().is_relative_to(folder.exp_dir.resolve()):
            origin["file_in_experiment"] = str(source.resolve().relative_to(folder.exp_dir.resolve()))
        if source is not None and flags:
            spelled = " and ".join(f"--{name} {value}" for name, value in flags.items())
            notes.append(f"--resume-from wins over {spelled}")
        if source is None and int(flags.get("start-batch", 0)) > 0:
            source = folder.exp_dir / f"checkpoint-{int(flags['start-batch'])}.pt"
        if source is None:
            self._refuse_to_start_over()
            return Plan(origin, notes=notes)
        path, point = self._from_file(source)
        return Plan(origin, point, path, notes, source=source.resolve())

    def _is_same_command(self, origin: Origin | None) -> bool:
        """A requeued job repeats its command line, which must not take it back to where it first began."""
        flags, source = self._start.start_flags, self._start.resume_from
        if origin is None:
            return False
        if source is None:
            return not flags or flags == origin.get("flags")
        return source.resolve() == source_of(origin, self._folder) or str(source) == origin.get("file")

    def _from_memory(self) -> Plan | None:
        """Such a point was made under this very launcher, and so belongs to the line that it is training."""
        contents = memory.Memory(self._folder, self._start.slots).newest(self._notes, own=True)
        if contents is None:
            return None
        point = formats.point_in(contents)
        origin = point.facts.origin
        return Plan(origin, point, memory.PATH, self._notes, True, True, source_of(origin, self._folder))

    def _go_on(self) -> Plan | None:
        """From the newest healthy resume point, or from a later epoch file of the same line."""
        folder, notes = self._folder, self._notes
        entries = points.entries_in(folder.checkpoints)
        found = self._first_healthy([entry.path for entry in reversed(entries)], notes)
        origin = found[1].facts.origin if found else None
        points_are_ours, last = self._is_same_command(origin), next(reversed(self._epoch_files.values()), None)
        if not points_are_ours:
            # With resume points off or gone, the last epoch file is the newest sign of what was trained here.
            is_newest = last and not (found and last.stat().st_mtime <= found[0].stat().st_mtime)
            origin = lineage.writer_of(folder, last) if last and is_newest else None
            if found and not self._is_same_command(origin) and self._start.resume_from is None:
                notes.append(f"{self._spelled()} was given, so the resume point {found[0].name} is not used")
            found, origin = None, origin if self._is_same_command(origin) else None
        after = found[1].position.epoch + found[1].position.done if found else 0
        later = {path: lineage.writer_of(folder, path) for epoch, path in self._epoch_files.items() if epoch >= after}
        own = [path for path, writer in later.items() if origin and writer and writer.get("line") == origin.get("line")]
        if found := self._first_healthy(own[::-1], notes) or found:
            assert origin is not None
            paths = list(later)
            self._refuse_if_overtaken(found[0], paths[paths.index(found[0]) + 1 :] if found[0] in own else paths, own)
            return Plan(origin, found[1], found[0], notes, True, points_are_ours, source_of(origin, folder))
        if entries and not (self._start.start_flags or self._start.resume_from):
            raise UsageError(
                f"no resume point in {folder.checkpoints} can be used: {'; '.join(notes)}. "
                "Name a checkpoint with --resume-from, or start over with --fresh."
            )
        return None

    def _refuse_if_overtaken(self, path: Path, later: list[Path], own: list[Path]) -> None:
        """Training may have gone on without safetrain. Only the user knows which of the two lines they want."""
        newer = [each for each in later if each not in own and each.stat().st_mtime > path.stat().st_mtime]
        if newer:
            command = self._start.invocation.resume_from
            raise UsageError(
                f"{newer[-1]} is newer than the newest resume point, {path.name}, and another run wrote it. "
                f"To go on from that file:\n  {command(newer[-1])}\n"
                f"Or set it aside, and go on from the point:\n  {command(path)}"
            )

    def _refuse_to_start_over(self) -> None:
        """Unless a new --start-epoch asks for it."""
        later = [path for epoch, path in self._epoch_files.items() if epoch >= self._first_epoch]
        writers = [lineage.writer_of(self._folder, path) for path in later]
        if later and (not self._start.start_flags or any(map(self._is_same_command, writers))):
            command = self._start.invocation.resume_from(later[-1])
            raise UsageError(
                f"{self._folder.exp_dir} holds {some((path.name for path in reversed(later)), 3)}, and no resume "
                f"point that goes with them. To go on from the last:\n  {command}\n"
                "Or say where to start with the script's --start-epoch, or start over with --fresh."
            )

    def _spelled(self) -> str:
        if self._start.resume_from is not None:
            return f"--resume-from {self._start.resume_from}"
        return " ".join(f"--{name} {value}" for name, value in self._start.start_flags.items())

    def _first_healthy(self, paths: list[Path], notes: list[str]) -> tuple[Path, Point] | None:
        return first_healthy(paths, self._folder, notes, trust=self._start.trust)

    def _from_file(self, source: Path) -> tuple[Path, Point]:
        point, bad = read(source, self._folder, self._notes, trust=self._start.trust)
        if not bad:
            return source, point
        problem = f"{source} is poisoned: it has NaN or inf in {some(bad)}"
        self._notes.append(problem)
        found = self._first_healthy(self._neighbours(source, point.position), self._notes)
        if found is None:
            raise UsageError(f"{problem}. No healthy checkpoint lies beside it.")
        return found

    def _neighbours(self, source: Path, position: Position) -> list[Path]:
        """The checkpoints beside `source` that come before it in training, newest first."""
        directory = source.parent
        ours = points.entries_in(directory) + points.entries_in(Folder(directory).checkpoints)
        steps = {entry.path: entry.step for entry in ours}
        steps.update({path: step for step, path in lineage.numbered(directory, "checkpoint").items()})
        epochs = [path for epoch, path in lineage.numbered(directory, "epoch").items() if epoch <= position.epoch]
        # Their names do not tell their step. The newest healthy epoch file is the only one that can matter.
        for group in (list(directory.glob("bad-model-first-warning-0.pt")), epochs[::-1]):
            if found := self._first_healthy([path for path in group if path != source], []):
                steps[found[0]] = found[1].position.step
        earlier = [path for path, step in steps.items() if step <= position.step and path != source]
        return sorted(earlier, key=lambda path: (steps[path], not path.name.startswith("checkpoint-")), reverse=True)
