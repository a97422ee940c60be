"""`safetrain status`: a run as seen from outside. It reads only the ends of files, and imports nothing heavy."""

import contextlib
import math
import os
import re
import shlex
import statistics
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from safetrain import files
from safetrain.errors import NewerFormat, UsageError
from safetrain.records import events, ledger, locks, status_file, validations
from safetrain.records.folder import POINT_NAME, Folder
from safetrain.records.status_file import RunState
from safetrain.text import duration, one_line

SILENCE = 60.0  # A run on another machine is dead once it has written nothing for this many seconds.
_POLL_SECONDS = 0.1
_TAIL_BYTES = 1 << 18
_METRICS_TAIL_BYTES = 1 << 14
_EVENTS_SHOWN = 5
_EXP_DIR_FLAGS = ("--exp-dir", "--exp_dir")

_Record = dict[str, Any]  # This is the content of a status file.


class _Row(NamedTuple):
    """A row of metrics.csv."""

    step: int
    epoch: int
    time: float
    seconds: float
    loss: float


class _PointFile(NamedTuple):
    """A resume point on disk. The fields are in such an order that the newest point is the largest."""

    epoch: int
    step: int
    ends_epoch: bool
    path: Path
    written: float


def folder_of(exp_dir: Path) -> Folder:
    """Return the run's folder, given the experiment or its `safetrain` folder. Without a run it is a `UsageError`."""
    path = Path(os.path.abspath(exp_dir))
    folder = Folder(path)
    if path.name == "safetrain" and not folder.root.is_dir():
        folder = Folder(path.parent)
    signs_of_a_run = (folder.status, folder.starting, folder.events, folder.metrics, folder.checkpoints)
    if not any(each.exists() for each in signs_of_a_run):
        reason = f"there is no {folder.status}" if path.is_dir() else "it is not a folder"
        raise UsageError(f"{exp_dir} holds no safetrain run: {reason}")
    return folder


def current_record(folder: Folder) -> _Record:
    """Return the status file's record. If only a launch that is still starting is alive, return that one's."""
    record = status_file.read(folder)
    starting = status_file.read(folder, starting=True)
    if starting and starting.get("id") != record.get("id"):
        now = files.disk_time(folder.root)
        if not _is_running(record, folder, now) and _is_running(starting, folder, now):
            return starting
    return record


def status(folder: Folder) -> dict[str, Any]:
    """Return the object that `status --json` prints for the run."""
    record = current_record(folder)
    now = files.disk_time(folder.root)
    version = record.get("version")
    if isinstance(version, int):
        NewerFormat.check(folder.status, version, status_file.VERSION)
    rows = _last_rows(folder)
    recent = list(events.parse(files.tail(folder.events, _TAIL_BYTES)))
    point = _last_point(folder)
    if record and not _is_outdated(record, folder):
        state, message = _state(record, folder, now)
    else:
        record = {}
        state, message = _state_without_record(folder, rows, recent, point)

    epoch, step = _progress(state, record, rows, point)
    losses = [row.loss for row in rows[-50:] if math.isfinite(row.loss)]
    step_seconds = statistics.fmean(row.seconds for row in rows) if rows else 0
    interventions = [events.brief(each) for each in recent[-100:] if each["kind"] not in ("warning", "resume")]
    warnings = [events.brief(each) for each in recent if each["kind"] == "warning"]
    # A live run's status file lags behind its validations.
    validated = validations.parse(files.tail(folder.validations, _TAIL_BYTES), None if state == "running" else step)
    return {
        "exp_dir": str(folder.exp_dir),
        "state": state,
        "message": message,
        "host": str(record.get("machine", "")).partition(" ")[0] or None,
        "epoch": epoch,
        "last_epoch": record.get("last_epoch"),
        "step": step,
        "loss": statistics.median(losses) if losses else None,
        "validations": [asdict(each) for results in validated.values() for each in validations.latest(results)],
        "steps_per_second": 1 / step_seconds if step_seconds else None,
        "seconds_left": _seconds_left(record, step_seconds) if state == "running" else None,
        "last_point": str(point.path) if point else None,
        "last_point_age": max(0.0, (now or time.time()) - point.written) if point else None,
        "data": {str(number): page.as_dict() for number, page in ledger.read(folder).items()},
        "interventions": interventions[-_EVENTS_SHOWN:],
        "warnings": record.get("warnings") or warnings[-_EVENTS_SHOWN:],
        "next": _next_command(state, record, folder),
    }


def _progress(
    state: RunState, record: _Record, rows: list[_Row], point: _PointFile | None
) -> tuple[int | None, int | None]:
    """Return the epoch and the step. What the record lacks comes from the last row, or else from the last point."""
    epoch = record.get("epoch")
    step = record.get("step")
    if state == "dead" and rows:
        step = rows[-1].step  # A run that has died has not recorded its last step.
    latest = rows[-1] if rows else point
    if latest and epoch is None:
        epoch = latest.epoch
    if latest and step is None:
        step = latest.step
    return epoch, step


def _is_outdated(record: _Record, folder: Folder) -> bool:
    """Tell whether a release that keeps no status file has trained here since the record was written."""
    return (
        record.get("state") != "running"
        and folder.metrics.exists()
        and folder.metrics.stat().st_mtime > record["written"] + SILENCE
    )


def _is_running(record: _Record, folder: Folder, now: float | None) -> bool:
    if not record:
        return False
    state, _ = _state(record, folder, now)
    return state == "running"


def _state(record: _Record, folder: Folder, now: float | None) -> tuple[RunState, str]:
    """Return the run's state and its message. `now` is the time by the disk's clock, if that could be read."""
    state = record.get("state")
    if state in ("finished", "stopped", "gave_up"):
        return state, str(record.get("message", ""))
    host = one_line(str(record.get("machine")).partition(" ")[0])
    process = f"process {record.get('pid')} on {host}"
    if record.get("machine") == status_file.this_machine():
        is_alive = status_file.start_of(record["pid"]) == record.get("start")
        why_dead = f"{process} is gone, and left no word"
    else:
        silence = (now or time.time()) - record["written"]
        is_alive = silence < SILENCE
        if not is_alive and not now:  # This machine's clock may be wrong, so the silence proves nothing.
            is_alive = _is_written_soon(record, folder)
        why_dead = f"{process} has given no sign of life for {duration(silence)}"
    if is_alive:
        return "running", "it is starting" if record.get("is_starting") else ""
    newer = _read_again(record, folder)
    if newer and newer["written"] != record["written"]:
        return _state(newer, folder, now)  # The run has ended in the meantime.
    return "dead", why_dead


def _read_again(record: _Record, folder: Folder) -> _Record:
    return status_file.read(folder, starting=bool(record.get("is_starting")))


def _is_written_soon(record: _Record, folder: Folder) -> bool:
    """Wait for as long as a live run may take to write its record again, and tell whether it has."""
    for _ in range(int(2.5 * status_file.PERIOD / _POLL_SECONDS)):
        time.sleep(_POLL_SECONDS)
        if _read_again(record, folder).get("written") != record["written"]:
            return True
    return False


def _state_without_record(
    folder: Folder, rows: list[_Row], recent: list[events.Event], point: _PointFile | None
) -> tuple[RunState, str]:
    """Infer the state of a run that keeps no status file from its lock, its last event and its last point."""
    if locks.is_held(folder):
        return "running", "it keeps no status file, and holds its lock"
    if recent and recent[-1]["kind"] in ("stop", "preempt"):
        event = recent[-1]
        has_trained_since = bool(rows) and rows[-1].time > (event.get("time") or math.inf) + 1
        if not has_trained_since:
            state: RunState = "gave_up" if event["kind"] == "stop" else "stopped"
            return state, one_line(event.get("message"), 2000)
    doubt = "It keeps no status file, so it is not known"
    if point and point.ends_epoch and (not rows or rows[-1].step <= point.step):
        return "finished", f"it has ended epoch {point.epoch}. {doubt} whether that was its last"
    return "dead", f"it ended within an epoch, and holds no lock. {doubt} whether an older release still runs it"


def _last_rows(folder: Folder) -> list[_Row]:
    """Return the whole rows at the end of metrics.csv."""
    rows = []
    for line in files.tail(folder.metrics, _METRICS_TAIL_BYTES):
        try:
            step, epoch, ended, seconds, loss, _grad_norm, _grad_scale = map(float, line.split(b","))
        except ValueError:  # This is the header, or a row that was cut short.
            continue
        if line.endswith(b"\n") and all(map(math.isfinite, (step, epoch, ended, seconds))):
            rows.append(_Row(int(step), int(epoch), ended, seconds, loss))
    return rows


def _last_point(folder: Folder) -> _PointFile | None:
    found = []
    for path in folder.checkpoints.glob("epoch-*.pt"):
        if match := POINT_NAME.fullmatch(path.name):
            epoch, end, step = match.groups()
            with contextlib.suppress(OSError):  # The file may have been pruned just now.
                found.append(_PointFile(int(epoch), int(step), bool(end), path, path.stat().st_mtime))
    return max(found, default=None)


def _seconds_left(record: _Record, step_seconds: float) -> float | None:
    epoch = record.get("epoch")
    last_epoch = record.get("last_epoch")
    epoch_batches = record.get("batches")
    done = record.get("done")
    if epoch is None or last_epoch is None or not epoch_batches or done is None or not step_seconds:
        return None
    in_this_epoch = max(0, epoch_batches - done)
    in_later_epochs = max(0, last_epoch - epoch) * epoch_batches
    return float(round(step_seconds * (in_this_epoch + in_later_epochs)))


def _next_command(state: RunState, record: _Record, folder: Folder) -> str | None:
    """Return the command that resumes a run that has ended early, or else the one that tells why it has."""
    if state in ("running", "finished"):
        return None
    command = None
    if state in ("stopped", "dead") and record.get("command"):
        command = _command_for(record, folder)
    if not command:
        return shlex.join(["safetrain", "report", str(folder.exp_dir)])
    if record.get("workdir") == os.getcwd():
        return command
    return f"cd {shlex.quote(str(record.get('workdir')))} && {command}"


def _command_for(record: _Record, folder: Folder) -> str | None:
    """Return the run's own command, made to name this folder, since that may have been copied or moved.

    It is None if the folder has moved, and the script has no flag that could name it.
    """
    command = str(record["command"])
    workdir = Path(str(record.get("workdir")))
    old_exp_dir = record.get("exp_dir")  # The status files of the first release lack it.
    words = shlex.split(command)
    flag_positions = [index for index, word in enumerate(words) if word.partition("=")[0] in _EXP_DIR_FLAGS]
    if flag_positions:
        start = flag_positions[-1]
        flag, _, value = words[start].partition("=")
        end = start + 1 if value else start + 2
        old_exp_dir = old_exp_dir or workdir / (value or words[start + 1])
        words[start:end] = [flag, str(folder.exp_dir)]
    else:
        words += [_EXP_DIR_FLAGS[0], str(folder.exp_dir)]
    if old_exp_dir and os.path.realpath(old_exp_dir) == os.path.realpath(folder.exp_dir):
        return command
    if flag_positions or _takes_exp_dir(words, workdir):
        return shlex.join(words)
    return None if old_exp_dir else command


def _takes_exp_dir(words: list[str], workdir: Path) -> bool:
    """Tell whether the command's script declares --exp-dir, or its recipe gives it."""
    for word in words:
        if word.lower().endswith((".py", ".yaml", ".yml")):
            with contextlib.suppress(OSError):
                text = (workdir / word).read_text(errors="replace")
                return bool(re.search(r"--exp-dir|exp[-_]dir\s*:", text))
    return False
