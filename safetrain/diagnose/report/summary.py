"""`safetrain report`: what happened in a run, from its events and metrics. It needs no torch."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain import commands
from safetrain.backend.versions import versions
from safetrain.diagnose import bug_report, status
from safetrain.diagnose.report.curves import Curves
from safetrain.diagnose.report.history import History
from safetrain.policy import crashes
from safetrain.policy.validation import USELESS_ERROR_RATE
from safetrain.records import events, ledger, status_file, validations
from safetrain.records.folder import Folder
from safetrain.records.validations import Validation
from safetrain.text import count, duration, one_line

_TRACEBACK = 100_000  # characters
_STATES = {"gave_up": "gave up"}
_LOSSES = {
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
    headline: list[tuple[str, str]]
    lost: list[tuple[str, str]]  # to each kind of fault
    data: list[tuple[str, str]]  # the ledger, by epoch
    culprits: list[tuple[str, int, str]]  # id, times, reason
    validations: dict[str, list[Validation]]  # by the loader's name
    advice: list[str]
    paste: str


def build(exp_dir: Path) -> Report:
    folder = status.folder_of(exp_dir)
    run, history = status.status(folder), History(events.read(folder))
    curves = Curves(folder.metrics, history)
    headline = [("State", _STATES.get(run["state"], run["state"]))]
    pages = ledger.read(folder)
    data = ledger.total(pages.values())
    if curves.rows:
        useful = curves.useful / max(curves.spent, 1e-9) * (1 - data.lost_share)
        # A live run's status file lags behind the rows that the charts show.
        step, epoch = curves.reached if run["state"] == "running" else (run["step"], run["epoch"])
        headline += [
            ("Reached", f"step {step}, epoch {epoch}"),
            ("Loss", "not known" if run["loss"] is None else f"{run['loss']:.4g} a frame"),
            ("Useful training", f"{useful:.1%} of {duration(curves.spent)}"),
        ]
    lines = folder.validations.read_bytes().splitlines() if folder.validations.is_file() else []
    validated = validations.parse(lines, None if run["state"] == "running" else run["step"])
    headline += _validation_headline(next(iter(validated.values()), []))
    if data.offered.cuts:
        headline.append(("Good data lost", f"{data.lost_share:.1%}"))
    headline.append(("Interventions", events.summarize(history.kinds)))
    lost = [
        (_LOSSES[kind], f"{duration(seconds)}, {seconds / curves.spent:.1%}")
        for kind, seconds in sorted(curves.lost.items(), key=lambda item: -item[1])
        if kind in _LOSSES and seconds > 0
    ]
    culprits = [(name, times, history.reasons[name]) for name, times in history.culprits.most_common()]
    advice = [*_on_the_state(run), *_advice(folder, history), *_on_learning(validated, history)] or [
        "Nothing needs your attention."
    ]
    by_epoch = [(f"Epoch {epoch}", str(page)) for epoch, page in pages.items() if page.offered.cuts]
    paste = _paste(folder, headline, history)
    return Report(
        folder.exp_dir, run["state"], history, curves, headline, lost, by_epoch, culprits, validated, advice, paste
    )


def _validation_headline(own: list[Validation]) -> list[tuple[str, str]]:
    if not own:
        return []
    headline = [("Validation loss", f"{own[-1].loss:.4g}")]
    searched = validations.latest(own)[0]
    if searched.error_rate is not None:
        headline.append(("Token error rate", f"{searched.error_rate:.1%}"))
        headline.append(("Empty outputs", f"{searched.empty_share:.0%}"))
    return headline


def _on_learning(validated: dict[str, list[Validation]], history: History) -> Iterator[str]:
    """A model that recognises nothing deserves attention, even where it is too early for a warning."""
    if any(cause in ("empty_outputs", "not_learning", "worse") for cause, _ in history.warnings):
        return
    for own in validated.values():
        last = validations.latest(own)[0]
        if last.error_rate is not None and last.error_rate >= USELESS_ERROR_RATE:
            yield (
                f"The model had not learned to recognise anything by step {last.step}: {last.numbers()}. "
                "Healthy models begin like that too. If more training does not change it, start over with a lower "
                "learning rate."
            )
            return


def _on_the_state(run: dict[str, Any]) -> list[str]:
    opening = {"dead": "The run is dead", "gave_up": "The run stopped", "stopped": "The run was stopped"}.get(
        run["state"]
    )
    if opening is None:
        return [f"The run has {run['state']}, as far as can be told: {run['message']}."] * (
            run["state"] == "finished" and not run["host"]
        )
    message, goes_on = one_line(run["message"], 600), run["state"] != "gave_up" and run["host"]
    if goes_on:  # the message may say how to go on too
        message = re.split(r"; the same command|\. To go on", message)[0]
    text = f"The run was {message}" if message.startswith("stopped ") and goes_on else f"{opening}: {message}"
    return [f"{text.rstrip('.')}." + f" To go on: {run['next']}" * bool(goes_on)]


def _advice(folder: Folder, history: History) -> list[str]:
    advice = [
        f"Warning at step {each['step']}: {each['message']}".replace("\n ", ".") for each in history.warnings.values()
    ]
    advice += [f"{finding[0].upper()}{finding[1:]}." for finding in crashes.findings(list(history.crashes))]
    if history.culprits:
        remedy = "Salvage leaves them out." if folder.quarantine.exists() else "None of them is in quarantine."
        rest = "To find the rest, run `safetrain check --read` on the recipe or its manifests."
        number = "Thousands of cuts" if history.culprits.is_cut else count(len(history.culprits), "cut")
        advice.append(f"{number} made steps fail. {remedy} {rest}")
    for remedy, times in history.remedies.most_common(5):
        cuts = f", on cuts like {history.examples[remedy]}" if remedy in history.examples else ""
        advice.append(f"{count(times, 'step')} failed{cuts}. {remedy}")
    if history.ooms:
        remedy = "Make the batches smaller to keep them, unless guard.on_oom is set to skip them."
        advice.append(f"Memory ran out {count(history.ooms, 'time')}. {remedy}")
    if history.fitting:
        advice.append(
            f"Steps were often split, which is slow. --max-duration {history.fitting} would have fitted them."
        )
    for event in (each for each in history.crashes if each.get("spare")):
        advice.append(f"GPU {event.get('gpu')} kept failing, and {event['spare']} took its place. Have it checked.")
    if history.kinds["rollback"]:
        other = f", or {history.precision}" if history.precision else ""
        advice.append(f"The run diverged and was rolled back. Next time, start with a lower learning rate{other}.")
    if kept := [folder.incidents / name for name in history.unexplained if (folder.incidents / name).is_dir()]:
        steps = count(history.without_culprit, "step")
        advice.append(f"{steps} failed with no cut to blame. Examine the last: {commands.replay(kept[-1])}")
    return advice


def _paste(folder: Folder, headline: list[tuple[str, str]], history: History) -> str:
    launch = status_file.read(folder)
    lines = [] if "versions" in launch else ["The versions are those here, since the run has not recorded its own."]
    lines += [f"{name}: {value}" for name, value in headline]
    for name, tally in history.tables.items():
        lines += [f"By {name}: {', '.join(f'{key} ({n})' for key, n in tally.most_common(6))}"] if tally else []
    lines += [f"{label}, at step {event['step']}: {event['message']}" for label, event in history.landmarks.items()]
    return bug_report.block(
        launch.get("versions") or versions(),
        launch.get("command") or "",
        launch.get("settings") or {},
        lines,
        _traceback(folder, history.last_crash),
    )


def _traceback(folder: Folder, crash: events.Event) -> str:
    """It is in the event's message, or for a restart in a file with each rank's stacks."""
    texts = [str(crash.get("message") or "")]
    if crash.get("incident"):
        with contextlib.suppress(OSError):
            texts.append((folder.crashes / Path(str(crash["incident"])).name).read_text(errors="replace"))
    return next((text for text in texts if "(most recent call " in text), "")[-_TRACEBACK:]
