"""`safetrain report`: what happened in a run, from its events and metrics. It needs no torch, and writes nothing."""

import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from safetrain import commands
from safetrain.backend.versions import versions
from safetrain.errors import UsageError
from safetrain.policy import crashes
from safetrain.records import events
from safetrain.records.events import Event
from safetrain.records.folder import Folder
from safetrain.text import count, one_line

COLUMNS = ("step", "epoch", "time", "seconds", "loss", "grad_norm", "grad_scale")
FAULTS = ("skip", "salvage", "split", "scan_skip", "valid_skip", "restart", "rollback")
_ROW = re.compile(rb"^\d+,-?\d+,\d+\.\d{3}(?:,(?:-?\d+(?:\.\d+)?(?:e[-+]\d+)?|nan|-?inf)){4}\n", re.MULTILINE)


@dataclass
class Report:
    exp_dir: Path
    events: list[Event]
    rows: dict[str, np.ndarray]  # the steps that still count, by column
    abandoned: dict[str, np.ndarray]  # those that a rollback or a restart took back
    headline: list[tuple[str, str]]
    tables: dict[str, Counter[str]]
    culprits: list[tuple[str, int, str]]  # id, times, reason
    advice: list[str]
    paste: str


def build(exp_dir: Path) -> Report:
    folder = Folder(exp_dir.absolute().parent if exp_dir.absolute().name == "safetrain" else exp_dir)
    folder = folder if folder.root.is_dir() else Folder(exp_dir)
    if not (folder.events.exists() or folder.metrics.exists()):
        raise UsageError(f"{exp_dir} holds no safetrain run: there is no {folder.events} and no {folder.metrics.name}")
    happened = list(events.read(folder))
    table = _read_metrics(folder.metrics)
    kept = _still_count(table, happened)
    rows, abandoned = ({name: table[mask, i] for i, name in enumerate(COLUMNS)} for mask in (kept, ~kept))
    faults = [event for event in happened if event["kind"] in FAULTS or "in_flight" in event]
    tables = {
        "cause": Counter(f"{event['kind']}: {event.get('cause')}" for event in faults),
        "rank": Counter(str(rank) for event in faults for rank in event.get("ranks") or [event.get("rank")]),
        "device": Counter(str(event.get("device")) for event in faults),
    }
    for tally in tables.values():
        del tally["None"]
    headline = [("Interventions", events.summarize(event["kind"] for event in happened))]
    if len(table):
        useful, spent = float(np.nansum(rows["seconds"])), _time_spent(table, happened)
        recent = rows["loss"][-50:][np.isfinite(rows["loss"][-50:])]
        headline = [
            ("Reached", f"step {int(table[-1, 0])}, epoch {int(table[-1, 1])}"),
            ("Loss", f"{np.median(recent):.4g} a frame" if len(recent) else "not known"),
            ("Useful training", f"{min(1.0, useful / max(spent, 1e-9)):.1%} of {_duration(spent)}"),
            *headline,
        ]
    culprits = _culprits(faults)
    advice = _advice(folder, happened, faults, culprits)
    paste = _paste(headline, tables, happened, faults)
    return Report(folder.exp_dir, happened, rows, abandoned, headline, tables, culprits, advice, paste)


def _read_metrics(path: Path) -> np.ndarray:
    data = path.read_bytes() if path.is_file() else b""
    data = data[data.find(b"grad_scale\n") + 11 : data.rfind(b"\n") + 1]
    if not data.strip():
        return np.empty((0, len(COLUMNS)))
    try:
        table = np.loadtxt(io.BytesIO(data), delimiter=",", ndmin=2)
        if table.shape[1] == len(COLUMNS):
            return table
    except ValueError:
        pass  # a kill or a full disk cut a row short
    whole = b"".join(_ROW.findall(data))
    return np.loadtxt(io.BytesIO(whole), delimiter=",", ndmin=2) if whole else np.empty((0, len(COLUMNS)))


def _times(happened: list[Event], *kinds: str) -> list[float]:
    return [
        event["time"] for event in happened if event["kind"] in kinds and isinstance(event.get("time"), (int, float))
    ]


def _still_count(table: np.ndarray, happened: list[Event]) -> np.ndarray:
    """A row is taken back when the run later begins again at or before its step."""
    steps = table[:, 0]
    begins = np.full(len(steps) + 1, np.inf)
    starts = np.searchsorted(table[:, 2], _times(happened, "resume", "rollback"))
    starts = np.concatenate([starts[starts < len(steps)], np.flatnonzero(np.diff(steps) < 0) + 1]).astype(int)
    begins[starts] = steps[starts]
    return np.asarray(steps < np.minimum.accumulate(begins[::-1])[::-1][1:])


def _time_spent(table: np.ndarray, happened: list[Event]) -> float:
    """From the first step to the last, less the time in which nobody ran the command."""
    times = table[:, 2]
    total = float(times[-1] - times[0] + table[0, 3])
    restarts = _times(happened, "restart")
    for after in set(np.searchsorted(times, _times(happened, "resume")).tolist()) - {0, len(times)}:
        if not any(times[after - 1] <= restart <= times[after] for restart in restarts):
            total -= max(0.0, times[after] - times[after - 1] - table[after, 3])
    return total


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def _culprits(faults: list[Event]) -> list[tuple[str, int, str]]:
    faults = [event for event in faults if event.get("cause") != "oom"]  # a long cut is no bad one
    named = [each for event in faults for each in event.get("culprits") or () if isinstance(each, dict)]
    reasons = {str(each.get("id")): str(each.get("reason")) for each in named}
    return [
        (name, times, reasons[name]) for name, times in Counter(str(each.get("id")) for each in named).most_common()
    ]


def _advice(folder: Folder, happened: list[Event], faults: list[Event], culprits: list[Any]) -> list[str]:
    advice = []
    last = happened[-1] if happened else {"kind": None}
    if last["kind"] == "stop":
        lines = str(last.get("message")).splitlines() or [""]
        advice.append(f"The run stopped: {lines[0]}" + (f" ... {lines[-1].strip()}" if len(lines) > 1 else ""))
    if last["kind"] == "preempt":
        advice.append("The run was stopped by a signal. The same command goes on from there.")
    advice += [f"{finding[0].upper()}{finding[1:]}." for finding in crashes.findings(happened)]
    if culprits:
        remedy = "Salvage leaves them out." if folder.quarantine.exists() else "Set guard.on_bad_batch: salvage."
        rest = "To find the rest, run `safetrain check --read` on the recipe or its manifests."
        advice.append(f"{count(len(culprits), 'cut')} made steps fail. {remedy} {rest}")
    if ooms := sum(event.get("cause") == "oom" and event["kind"] != "split" for event in faults):
        remedy = "Lower --max-duration, or set guard.on_oom: split, to keep those batches."
        advice.append(f"Memory ran out {count(ooms, 'time')}. {remedy}")
    if fitting := [event["max_duration"] for event in faults if isinstance(event.get("max_duration"), (int, float))]:
        advice.append(f"Steps were often split, which is slow. --max-duration {min(fitting)} would have fitted them.")
    warnings = {(event.get("cause"), event.get("resource")): event for event in happened if event["kind"] == "warning"}
    advice += [
        f"Warning at step {each.get('step')}: {each.get('message')}".replace("\n ", ".") for each in warnings.values()
    ]
    advice += dict.fromkeys(str(event["remedy"]) for event in faults if event.get("remedy"))
    for event in (each for each in faults if each.get("spare")):
        advice.append(f"GPU {event.get('gpu')} kept failing, and {event['spare']} took its place. Have it checked.")
    if any(event["kind"] == "rollback" for event in faults):
        advice.append("The run diverged and was rolled back. Next time, start with a lower learning rate or with bf16.")
    unexplained = [event for event in faults if event["kind"] == "skip" and event.get("incident")]
    unexplained = [event for event in unexplained if (folder.incidents / Path(str(event["incident"])).name).is_dir()]
    unexplained = [
        event
        for event in unexplained
        if not (event.get("culprits") or event.get("remedy") or event.get("cause") == "oom")
    ]
    if unexplained:
        command = commands.replay(folder.incidents / Path(str(unexplained[-1]["incident"])).name)
        advice.append(f"{count(len(unexplained), 'step')} failed with no cut to blame. Examine the last: {command}")
    return advice or ["Nothing needs your attention."]


def _paste(
    headline: list[tuple[str, str]], tables: dict[str, Counter[str]], happened: list[Event], faults: list[Event]
) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in versions().items())]
    lines += [f"{name}: {value}" for name, value in headline]
    for name, tally in tables.items():
        lines += [f"By {name}: {', '.join(f'{key} ({n})' for key, n in tally.most_common(6))}"] if tally else []
    stops = [event for event in happened if event["kind"] == "stop"]
    for label, chosen in (("First fault", faults[:1]), ("Last fault", faults[1:][-1:]), ("Stop", stops[-1:])):
        lines += [f"{label}, at step {event.get('step')}: {event.get('message')}" for event in chosen]
    return "\n".join(one_line(line, 240) for line in lines)
