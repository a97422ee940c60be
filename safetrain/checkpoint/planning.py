"""Deciding where a run goes on from. Every rank reads the same files and so decides the same."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetrain.checkpoint import changes, formats, lineage, memory, points, saving
from safetrain.checkpoint.lineage import Origin
from safetrain.checkpoint.point import Point, Position
from safetrain.commands import Invocation, as_keywords
from safetrain.conventions import names
from safetrain.conventions.files import EPOCH_FILES, FIRST_WARNING_FILE, STEP_FILES, is_step_file, step_file
from safetrain.errors import NewerFormat, UsageError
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
    parsed_flags: dict[str, Any] = field(default_factory=dict)  # as the script's parser has given them
    slots: list[str] = field(default_factory=list)  # where the launcher keeps points in memory
    plans: "dict[Path, Plan]" = field(default_factory=dict)  # those made before the loop was first called


@dataclass
class Plan:
    """Where the run goes on from, and which line of training it belongs to."""

    origin: Origin
    point: Point | None = None  # None for a run that starts where the script says
    path: Path | None = None
    notes: list[str] = field(default_factory=list)
    continues: bool = False  # the line of training is the one that the folder already holds
    points_are_ours: bool = False  # the folder's resume points belong to this line
    source: Path | None = None  # the file that the line began from
    flags: dict[str, Any] = field(default_factory=dict)  # the script's flags in this process
    params: dict[str, Any] = field(default_factory=dict)  # the other plain entries of `params`, before training
    had_gpu: bool = False  # the run that saved the restored point had a GPU


class Found(NamedTuple):
    """A healthy point, and the file that it was read from."""

    path: Path
    point: Point


def setup_of(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that decide how the data is cut into steps."""
    return {
        names.WORLD_SIZE: int(os.environ.get("WORLD_SIZE", 1)),
        names.MAX_DURATION: params.get(names.MAX_DURATION),
    }


def decide(start: Start, folder: Folder, params: Mapping[str, Any]) -> Plan:
    """Return where the run goes on from. It raises `UsageError` where only the user can tell."""
    return replace(_Planner(start, folder, params).decide(), flags=changes.flags_of(params, start.parsed_flags))


def decide_without_launcher(start: Start, folder: Folder, params: Mapping[str, Any]) -> Plan:
    """Like `decide`, with messages that name keywords in place of the launcher's flags.

    Nobody knows which flags were typed, so a start flag counts if it asks for more than the start of the first epoch.
    """
    try:
        plan = decide(replace(start, start_flags=names.start_flags(params)), folder, params)
    except UsageError as error:
        raise type(error)(as_keywords(str(error))) from None
    return replace(plan, notes=[as_keywords(note) for note in plan.notes])


def source_of(origin: Origin, folder: Folder) -> Path | None:
    """Return the file that a line was started from. One inside the experiment has moved with it."""
    name = origin.get("file_in_experiment") or origin.get("file")
    return (folder.exp_dir / name).resolve() if name else None


def read(path: Path, folder: Folder, notes: list[str], *, trust: bool) -> tuple[Point, list[str]]:
    """Return the point in a file, and the names of its poisoned tensors. A healthy one's repairs go to `notes`."""
    is_own = path.resolve().is_relative_to(folder.exp_dir.resolve())
    point, own_notes = formats.read(path, trust=trust, own=is_own)
    bad = saving.find_poison(point.objects, point.facts.exempt)
    if not bad:
        notes.extend(own_notes)
    return point, bad


def first_healthy(paths: list[Path], folder: Folder, notes: list[str], *, trust: bool) -> Found | None:
    """Return the first of `paths` that can be read and is healthy. `notes` get the reasons against the others."""
    for path in paths:
        try:
            point, bad = read(path, folder, notes, trust=trust)
        except NewerFormat:
            raise
        except UsageError as error:
            notes.append(f"passed over: {error}")
            continue
        if not bad:
            return Found(path, point)
        notes.append(f"passed over: {path.name} has NaN or inf in {some(bad, 3)}")
    return None


class _Planner:
    """Makes one decision, and collects the notes that explain it."""

    def __init__(self, start: Start, folder: Folder, params: Mapping[str, Any]) -> None:
        self._start = start
        self._folder = folder
        self._notes: list[str] = []
        self._flags = changes.flags_of(params, start.parsed_flags)
        self._first_epoch = params.get(names.START_EPOCH, 0)
        inputs = lineage.not_from_training(params)
        self._epoch_files = {
            epoch: path
            for epoch, path in lineage.numbered(folder.exp_dir, EPOCH_FILES).items()
            if path.resolve() not in inputs
        }

    def decide(self) -> Plan:
        plan = self._from_memory() or self._from_disk()
        if plan is None:
            return self._begin_line()
        if self._start.start_flags or self._start.resume_from:
            self._notes.append(f"{self._spelled()} was obeyed when this run began, and is now behind it")
        return plan

    def _begin_line(self) -> Plan:
        """Plan a new line of training, from the file that the user has named or from where the script says."""
        flags = self._start.start_flags
        source = self._start.resume_from
        origin = self._new_origin()
        if source is not None and flags:
            spelled = " and ".join(f"--{name} {value}" for name, value in flags.items())
            self._notes.append(f"--resume-from wins over {spelled}")
        if source is None and (start_batch := int(flags.get(names.START_BATCH_FLAG, 0))) > 0:
            source = step_file(self._folder.exp_dir, start_batch)
        if source is None:
            self._refuse_to_start_over()
            return Plan(origin, notes=self._notes)
        found = self._from_file(source)
        return Plan(origin, found.point, found.path, self._notes, source=source.resolve())

    def _new_origin(self) -> Origin:
        source = self._start.resume_from
        origin: Origin = {"line": self._start.id, "flags": self._start.start_flags, "file": None, "args": self._flags}
        if source is not None:
            origin["file"] = str(source)
            exp_dir = self._folder.exp_dir.resolve()
            if source.resolve().is_relative_to(exp_dir):
                origin["file_in_experiment"] = str(source.resolve().relative_to(exp_dir))
        return origin

    def _continue_line(self, origin: Origin, found: Found, *, points_are_ours: bool) -> Plan:
        return Plan(
            origin,
            found.point,
            found.path,
            self._notes,
            continues=True,
            points_are_ours=points_are_ours,
            source=source_of(origin, self._folder),
        )

    def _is_same_command(self, origin: Origin | None) -> bool:
        """Whether this command asks for no other start than the one that began that line.

        A requeued job repeats its command line, which must not take it back to where it first began.
        """
        flags = self._start.start_flags
        source = self._start.resume_from
        if origin is None:
            return False
        if source is None:
            return not flags or flags == origin.get("flags")
        return source.resolve() == source_of(origin, self._folder) or str(source) == origin.get("file")

    def _from_memory(self) -> Plan | None:
        """Go on from a point in memory. It was made under this very launcher, and so belongs to its line."""
        contents = memory.Memory(self._folder, self._start.slots).newest(self._notes, own=True)
        if contents is None:
            return None
        point = formats.point_in(contents)
        return self._continue_line(point.facts.origin, Found(memory.PATH, point), points_are_ours=True)

    def _from_disk(self) -> Plan | None:
        """Go on from the newest healthy resume point, or from a later epoch file of the same line."""
        entries = points.entries_in(self._folder.checkpoints)
        found = self._first_healthy([entry.path for entry in reversed(entries)], self._notes)
        origin = None if found is None else found.point.facts.origin
        points_are_ours = self._is_same_command(origin)
        if not points_are_ours:
            # With resume points off or gone, the last epoch file is the newest sign of what was trained here.
            origin = self._writer_of_last_epoch(unless_older_than=found)
            if not self._is_same_command(origin):
                origin = None
                if found is not None and self._start.resume_from is None:
                    self._notes.append(
                        f"{self._spelled()} was given, so the resume point {found.path.name} is not used"
                    )
            found = None

        later = self._epoch_files_after(found)
        own = [path for path in later if self._is_from_line(path, origin)]
        found = self._first_healthy(own[::-1], self._notes) or found
        if found is not None:
            assert origin is not None
            if found.path in own:
                later = later[later.index(found.path) + 1 :]
            self._refuse_if_overtaken(found.path, later, own)
            return self._continue_line(origin, found, points_are_ours=points_are_ours)
        if entries and not (self._start.start_flags or self._start.resume_from):
            raise UsageError(
                f"no resume point in {self._folder.checkpoints} can be used: {'; '.join(self._notes)}. "
                "Name a checkpoint with --resume-from, or start over with --fresh."
            )
        return None

    def _writer_of_last_epoch(self, unless_older_than: Found | None) -> Origin | None:
        if not self._epoch_files:
            return None
        last = self._epoch_files[max(self._epoch_files)]
        if unless_older_than is not None and last.stat().st_mtime <= unless_older_than.path.stat().st_mtime:
            return None
        return lineage.writer_of(self._folder, last)

    def _epoch_files_after(self, found: Found | None) -> list[Path]:
        """Return the epoch files that come later in training than the point, or all if there is no point."""
        first = 0
        if found is not None:
            position = found.point.position
            first = position.epoch + 1 if position.done else position.epoch
        return [path for epoch, path in self._epoch_files.items() if epoch >= first]

    def _is_from_line(self, path: Path, origin: Origin | None) -> bool:
        writer = lineage.writer_of(self._folder, path)
        if not origin or not writer:
            return False
        return writer.get("line") == origin.get("line")

    def _refuse_if_overtaken(self, path: Path, later: list[Path], own: list[Path]) -> None:
        """Raise if another run has written a later epoch file since `path` was saved.

        Training may have gone on without safetrain. Only the user knows which of the two lines they want.
        """
        newer = [each for each in later if each not in own and each.stat().st_mtime > path.stat().st_mtime]
        if newer:
            command = self._start.invocation.resume_from
            raise UsageError(
                f"{newer[-1]} is newer than the newest resume point, {path.name}, and another run wrote it. "
                f"To go on from that file:\n  {command(newer[-1])}\n"
                f"Or set it aside, and go on from the point:\n  {command(path)}"
            )

    def _refuse_to_start_over(self) -> None:
        """Raise if training would repeat epochs that have files, unless a new --start-epoch asks for that."""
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
        """Return the flags that say where to start, as the user would type them."""
        if self._start.resume_from is not None:
            return f"--resume-from {self._start.resume_from}"
        return " ".join(f"--{name} {value}" for name, value in self._start.start_flags.items())

    def _first_healthy(self, paths: list[Path], notes: list[str]) -> Found | None:
        return first_healthy(paths, self._folder, notes, trust=self._start.trust)

    def _from_file(self, source: Path) -> Found:
        """Read `source`. If it is poisoned, fall back on the newest healthy checkpoint before it."""
        point, bad = read(source, self._folder, self._notes, trust=self._start.trust)
        if not bad:
            return Found(source, point)
        problem = f"{source} is poisoned: it has NaN or inf in {some(bad)}"
        self._notes.append(problem)
        found = self._first_healthy(self._neighbours(source, point.position), self._notes)
        if found is None:
            raise UsageError(f"{problem}. No healthy checkpoint lies beside it.")
        return found

    def _neighbours(self, source: Path, position: Position) -> list[Path]:
        """Return the checkpoints beside `source` that come before it in training, newest first."""
        directory = source.parent
        ours = points.entries_in(directory) + points.entries_in(Folder(directory).checkpoints)
        steps = {entry.path: entry.step for entry in ours}
        steps.update({path: step for step, path in lineage.numbered(directory, STEP_FILES).items()})
        epochs = [path for epoch, path in lineage.numbered(directory, EPOCH_FILES).items() if epoch <= position.epoch]
        # Their names do not tell their step. The newest healthy epoch file is the only one that can matter.
        for group in (list(directory.glob(FIRST_WARNING_FILE)), epochs[::-1]):
            if found := self._first_healthy([path for path in group if path != source], []):
                steps[found.path] = found.point.position.step
        earlier = [path for path, step in steps.items() if step <= position.step and path != source]
        # At the same step, a `checkpoint-N.pt` is the last choice.
        return sorted(earlier, key=lambda path: (steps[path], not is_step_file(path)), reverse=True)
