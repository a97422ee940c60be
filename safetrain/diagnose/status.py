"""`safetrain status`: a run as seen from outside. It reads only the ends of files, and imports nothing heavy."""

import contextlib
import functools
import math
import os
import re
import shlex
import statistics
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetrain import files
from safetrain.errors import UsageError
from safetrain.records import events, ledger, locks, status_file, validations
from safetrain.records.folder import Folder
from safetrain.records.status_file import RunState
from safetrain.text import duration, one_line

SILENCE = 60.0  # seconds without a write, after which a run on another machine is dead
_TAIL, _RECENT = 1 << 18, 5
_EXP_DIR_FLAGS = ("--exp-dir", "--exp_dir")
_POINT = re.compile(r"epoch-(\d+)-(end-)?step-(\d+)\.pt")


def folder_of(exp_dir: Path) -> Folder:
    """Its `safetrain` folder stands for an experiment too."""
    path = Path(os.path.abspath(exp_dir))
    folder = Folder(path.parent if path.name == "safetrain" and not Folder(path).root.is_dir() else path)
    if not any(
        each.exists() for each in (folder.status, folder.starting, folder.events, folder.metrics, folder.checkpoints)
    ):
        reason = f"there is no {folder.status}" if path.is_dir() else "it is not a folder"
        raise UsageError(f"{exp_dir} holds no safetrain run: {reason}")
    return folder


def current_record(folder: Folder) -> dict[str, Any]:
    """The status file's, or else that of a launch which has not got so far yet."""
    record, starting = status_file.read(folder), status_file.read(folder, starting=True)
    if starting and starting.get("id") != record.get("id"):
        now = files.disk_time(folder.root)
        is_taken = record and _state(record, folder, now)[0] == "running"
        if not is_taken and _state(starting, folder, now)[0] == "running":
            return starting
    return record


def status(folder: Folder) -> dict[str, Any]:
    record, now = current_record(folder), files.disk_time(folder.root)
    if isinstance(version := record.get("version"), int) and version > status_file.VERSION:
        raise UsageError(f"{folder.status} has version {version}, and this safetrain reads version 1. Upgrade it.")
    rows, recent, point = _last_rows(folder), list(events.parse(files.tail(folder.events, _TAIL))), _last_point(folder)
    if record and not _is_overtaken(record, folder):
        state, message = _state(record, folder, now)
    else:
        record, (state, message) = {}, _without_record(folder, rows, recent, point)
    last = rows[-1] if rows else None
    losses = [row[4] for row in rows[-50:] if math.isfinite(row[4])]
    pace = statistics.fmean(row[3] for row in rows) if rows else 0
    interventions = [events.brief(each) for each in recent[-100:] if each["kind"] not in ("warning", "resume")]
    step = _first(None if state == "dead" and last else record.get("step"), last and int(last[0]), point and point[1])
    # A live run's status file lags behind its validations.
    validated = validations.parse(files.tail(folder.validations, _TAIL), None if state == "running" else step)
    return {
        "exp_dir": str(folder.exp_dir),
        "state": state,
        "message": message,
        "host": str(record.get("machine", "")).partition(" ")[0] or None,
        "epoch": _first(record.get("epoch"), last and int(last[1]), point and point[0]),
        "last_epoch": record.get("last_epoch"),
        "step": step,
        "loss": statistics.median(losses) if losses else None,
        "validations": [asdict(each) for own in validated.values() for each in validations.latest(own)],
        "steps_per_second": 1 / pace if pace else None,
        "seconds_left": _seconds_left(record, pace) if state == "running" else None,
        "last_point": point and str(point[3]),
        "last_point_age": point and max(0.0, (now or time.time()) - point[4]),
        "data": {str(epoch): page.as_dict() for epoch, page in ledger.read(folder).items()},
        "interventions": interventions[-_RECENT:],
        "warnings": record.get("warnings")
        or [events.brief(each) for each in recent if each["kind"] == "warning"][-_RECENT:],
        "next": _next_command(state, record, folder),
    }


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _is_overtaken(record: dict[str, Any], folder: Folder) -> bool:
    """Whether a release that keeps no record has trained here since."""
    return (
        record.get("state") != "running"
        and folder.metrics.exists()
        and folder.metrics.stat().st_mtime > record["written"] + SILENCE
    )


def _state(record: dict[str, Any], folder: Folder, now: float | None) -> tuple[RunState, str]:
    if (state := record.get("state")) in ("finished", "stopped", "gave_up"):
        return state, str(record.get("message", ""))
    is_starting = bool(record.get("is_starting"))
    read_again = functools.partial(status_file.read, folder, starting=is_starting)
    who = f"process {record.get('pid')} on {one_line(str(record.get('machine')).partition(' ')[0])}"
    if record.get("machine") == status_file.this_machine():
        lives, why = status_file.start_of(record["pid"]) == record.get("start"), f"{who} is gone, and left no word"
    else:
        silence = (now or time.time()) - record["written"]
        lives, why = silence < SILENCE, f"{who} has given no sign of life for {duration(silence)}"
        for _ in range(
            0 if lives or now else int(2.5 * status_file.PERIOD / 0.1)
        ):  # this machine's clock proves nothing
            time.sleep(0.1)
            if lives := read_again().get("written") != record["written"]:
                break
    if not lives and (newer := read_again()) and newer["written"] != record["written"]:
        return _state(newer, folder, now)  # it has ended in the meantime
    return ("running", "it is starting" if is_starting else "") if lives else ("dead", why)


def _without_record(
    folder: Folder, rows: list[list[float]], recent: list[events.Event], point: tuple[Any, ...] | None
) -> tuple[RunState, str]:
    if locks.is_held(folder):
        return "running", "it keeps no status file, and holds its lock"
    last = recent[-1] if recent else {"kind": None}
    if last["kind"] in ("stop", "preempt") and (not rows or rows[-1][2] <= (last.get("time") or math.inf) + 1):
        return "gave_up" if last["kind"] == "stop" else "stopped", one_line(last.get("message"), 2000)
    doubt = "It keeps no status file, so it is not known"
    if point and point[2] and (not rows or rows[-1][0] <= point[1]):
        return "finished", f"it has ended epoch {point[0]}. {doubt} whether that was its last"
    return "dead", f"it ended within an epoch, and holds no lock. {doubt} whether an older release still runs it"


def _last_rows(folder: Folder) -> list[list[float]]:
    rows = []
    for line in files.tail(folder.metrics, 1 << 14):
        with contextlib.suppress(ValueError):
            row = list(map(float, line.split(b",")))
            rows += [row] if len(row) == 7 and line.endswith(b"\n") and all(map(math.isfinite, row[:4])) else []
    return rows


def _last_point(folder: Folder) -> tuple[int, int, bool, Path, float] | None:
    """Its epoch, its step, whether it ends the epoch, its path and its time."""
    found = []
    for path in folder.checkpoints.glob("epoch-*.pt"):
        with contextlib.suppress(OSError):  # it has just been pruned
            if match := _POINT.fullmatch(path.name):
                found.append((int(match[1]), int(match[3]), bool(match[2]), path, path.stat().st_mtime))
    return max(found, default=None)


def _seconds_left(record: dict[str, Any], pace: float) -> float | None:
    epoch, last, batches, done = (record.get(key) for key in ("epoch", "last_epoch", "batches", "done"))
    if epoch is None or last is None or not batches or done is None or not pace:
        return None
    return float(round(pace * (max(0, last - epoch) * batches + max(0, batches - done))))


def _next_command(state: RunState, record: dict[str, Any], folder: Folder) -> str | None:
    if state in ("stopped", "dead") and record.get("command") and (command := _command_for(record, folder)):
        there = "" if record.get("workdir") == os.getcwd() else f"cd {shlex.quote(str(record.get('workdir')))} && "
        return f"{there}{command}"
    return None if state in ("running", "finished") else shlex.join(["safetrain", "report", str(folder.exp_dir)])


def _command_for(record: dict[str, Any], folder: Folder) -> str | None:
    """The run's own command, for this folder, which may have been copied or moved. None if no flag can name it."""
    command, workdir = str(record["command"]), Path(str(record.get("workdir")))
    words = shlex.split(command)
    places = [place for place, word in enumerate(words) if word.partition("=")[0] in _EXP_DIR_FLAGS]
    if places:
        flag, _, value = words[places[-1]].partition("=")
        end = places[-1] + (1 if value else 2)
        before = record.get("exp_dir") or workdir / (value or words[end - 1])
        words[places[-1] : end] = [flag, str(folder.exp_dir)]
    else:
        before = record.get("exp_dir")  # the first release did not record it
        words += [_EXP_DIR_FLAGS[0], str(folder.exp_dir)]
    if before and os.path.realpath(before) == os.path.realpath(folder.exp_dir):
        return command
    if places or _takes_the_flag(words, workdir):
        return shlex.join(words)
    return None if before else command


def _takes_the_flag(words: list[str], workdir: Path) -> bool:
    """Whether the command's script declares it, or its recipe gives it."""
    for word in (word for word in words if word.lower().endswith((".py", ".yaml", ".yml"))):
        with contextlib.suppress(OSError):
            return bool(re.search(r"--exp-dir|exp[-_]dir\s*:", (workdir / word).read_text(errors="replace")))
    return False
