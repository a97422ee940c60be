"""The content of a run's report, which the terminal and the HTML page both show."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain.backend.versions import versions
from safetrain.diagnose import bug_report, status
from safetrain.diagnose.report.advice import advise
from safetrain.diagnose.report.curves import Curves
from safetrain.diagnose.report.history import History
from safetrain.records import events, ledger, status_file, validations
from safetrain.records.folder import Folder
from safetrain.records.validations import Validation
from safetrain.text import duration

_MOST_TRACEBACK_CHARACTERS = 100_000
_STATE_LABELS = {"gave_up": "gave up"}
_LOST_TIME_LABELS = {
    "skip": "skipped steps",
    "salvage": "salvaged steps",
    "split": "split steps",
    "valid_skip": "bad validation batches",
    "restart": "restarts",
    "rollback": "rollbacks",
    "resume": "steps trained again after a launch ended",
}


@dataclass
class Report:
    exp_dir: Path
    state: str
    history: History
    curves: Curves
    headline: list[tuple[str, str]]  # Each entry has a label and its value.
    lost: list[tuple[str, str]]  # Each entry has a kind of fault and the time lost to it.
    data: list[tuple[str, str]]  # Each entry has an epoch and its page of the ledger.
    culprits: list[tuple[str, int, str]]  # Each entry has a cut's id, how often it was blamed, and why.
    validations: dict[str, list[Validation]]  # The keys are the names of the loaders.
    advice: list[str]
    paste: str  # This is the block to paste into a bug report.


def build(exp_dir: Path) -> Report:
    """Read the records of a live or a finished run. It raises a `UsageError` for a folder that holds none."""
    folder = status.folder_of(exp_dir)
    run = status.status(folder)
    history = History(events.read(folder))
    curves = Curves(folder.metrics, history)
    pages = ledger.read(folder)
    all_epochs = ledger.total(pages.values())
    lines = folder.validations.read_bytes().splitlines() if folder.validations.is_file() else []
    validated = validations.parse(lines, None if run["state"] == "running" else run["step"])

    headline = [("State", _STATE_LABELS.get(run["state"], run["state"]))]
    headline += _training_headline(run, curves, all_epochs.lost_share)
    headline += _validation_headline(next(iter(validated.values()), []))
    if all_epochs.offered.cuts:
        headline.append(("Good data lost", f"{all_epochs.lost_share:.1%}"))
    headline.append(("Interventions", events.summarize(history.kinds)))
    return Report(
        exp_dir=folder.exp_dir,
        state=run["state"],
        history=history,
        curves=curves,
        headline=headline,
        lost=_lost_time(curves),
        data=[(f"Epoch {epoch}", str(page)) for epoch, page in pages.items() if page.offered.cuts],
        culprits=[(cut_id, times, history.reasons[cut_id]) for cut_id, times in history.culprits.most_common()],
        validations=validated,
        advice=advise(folder, run, history, validated),
        paste=_bug_report(folder, headline, history),
    )


def _training_headline(run: Mapping[str, Any], curves: Curves, lost_data_share: float) -> list[tuple[str, str]]:
    if not curves.rows:
        return []
    useful_share = curves.useful_seconds / max(curves.spent_seconds, 1e-9) * (1 - lost_data_share)
    # A live run's status file lags behind the rows that the charts show.
    step, epoch = curves.reached if run["state"] == "running" else (run["step"], run["epoch"])
    return [
        ("Reached", f"step {step}, epoch {epoch}"),
        ("Loss", "not known" if run["loss"] is None else f"{run['loss']:.4g} a frame"),
        ("Useful training", f"{useful_share:.1%} of {duration(curves.spent_seconds)}"),
    ]


def _validation_headline(results: list[Validation]) -> list[tuple[str, str]]:
    if not results:
        return []
    headline = [("Validation loss", f"{results[-1].loss:.4g}")]
    searched = validations.latest(results)[0]
    if searched.error_rate is not None:
        headline.append(("Token error rate", f"{searched.error_rate:.1%}"))
        headline.append(("Empty outputs", f"{searched.empty_share:.0%}"))
    return headline


def _lost_time(curves: Curves) -> list[tuple[str, str]]:
    """List the time lost to each kind of fault, the most first."""
    lost = []
    for kind, seconds in sorted(curves.lost_seconds.items(), key=lambda item: -item[1]):
        if kind in _LOST_TIME_LABELS and seconds > 0:
            lost.append((_LOST_TIME_LABELS[kind], f"{duration(seconds)}, {seconds / curves.spent_seconds:.1%}"))
    return lost


def _bug_report(folder: Folder, headline: list[tuple[str, str]], history: History) -> str:
    launch = status_file.read(folder)
    lines = []
    if "versions" not in launch:
        lines.append("The versions are those here, since the run has not recorded its own.")
    lines += [f"{name}: {value}" for name, value in headline]
    for name, tally in history.tables.items():
        if tally:
            commonest = ", ".join(f"{key} ({times})" for key, times in tally.most_common(6))
            lines.append(f"By {name}: {commonest}")
    lines += [f"{label}, at step {entry.step}: {entry.message}" for label, entry in history.key_events.items()]
    return bug_report.block(
        launch.get("versions") or versions(),
        launch.get("command") or "",
        launch.get("settings") or {},
        lines,
        _traceback(folder, history.last_crash),
    )


def _traceback(folder: Folder, crash: events.Event) -> str:
    """Return the crash's traceback, if any. It is in the message, or for a restart in a file of each rank's stacks."""
    texts = [str(crash.get("message") or "")]
    if crash.get("incident"):
        stacks = folder.crashes / Path(str(crash["incident"])).name
        with contextlib.suppress(OSError):
            texts.append(stacks.read_text(errors="replace"))
    for text in texts:
        if "(most recent call " in text:
            return text[-_MOST_TRACEBACK_CHARACTERS:]
    return ""
