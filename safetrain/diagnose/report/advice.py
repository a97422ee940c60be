"""The report's "What to do next"."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from safetrain import commands
from safetrain.diagnose.report.history import History
from safetrain.policy import crashes
from safetrain.policy.validation import USELESS_ERROR_RATE
from safetrain.records import validations
from safetrain.records.folder import Folder
from safetrain.records.validations import Validation
from safetrain.text import count, one_line

_OPENINGS = {"dead": "The run is dead", "gave_up": "The run stopped", "stopped": "The run was stopped"}
_WARNINGS_ON_LEARNING = ("empty_outputs", "not_learning", "worse")


def advise(
    folder: Folder, run: Mapping[str, Any], history: History, validated: Mapping[str, list[Validation]]
) -> list[str]:
    """Return at least one paragraph of advice. `run` is the result of `status.status`."""
    advice = [
        *_on_the_state(run),
        *_on_warnings(history),
        *_on_crashes(history),
        *_on_bad_cuts(folder, history),
        *_on_memory(history),
        *_on_spares(history),
        *_on_rollbacks(history),
        *_on_unexplained_skips(folder, history),
        *_on_learning(validated, history),
    ]
    return advice or ["Nothing needs your attention."]


def _on_the_state(run: Mapping[str, Any]) -> Iterator[str]:
    state = run["state"]
    has_status_file = bool(run["host"])
    if state == "finished" and not has_status_file:
        yield f"The run has finished, as far as can be told: {run['message']}."
    if state not in _OPENINGS:
        return
    opening = f"{_OPENINGS[state]}: "
    message = one_line(run["message"], 600)
    if state == "gave_up" or not has_status_file:
        yield f"{opening}{message.rstrip('.')}."
        return
    message = re.split(r"; the same command|\. To go on", message)[0]  # The command is given below, and only once.
    if message.startswith("stopped "):
        opening = "The run was "
    yield f"{opening}{message.rstrip('.')}. To go on: {run['next']}"


def _on_warnings(history: History) -> Iterator[str]:
    for warning in history.warnings.values():
        yield f"Warning at step {warning.step}: {warning.message}".replace("\n ", ".")


def _on_crashes(history: History) -> Iterator[str]:
    for finding in crashes.findings(list(history.crashes)):
        yield f"{finding[0].upper()}{finding[1:]}."


def _on_bad_cuts(folder: Folder, history: History) -> Iterator[str]:
    if history.culprits:
        cuts = "Thousands of cuts" if history.culprits.is_cut else count(len(history.culprits), "cut")
        fate = "Salvage leaves them out." if folder.quarantine.exists() else "None of them is in quarantine."
        yield (
            f"{cuts} made steps fail. {fate} "
            "To find the rest, run `safetrain check --read` on the recipe or its manifests."
        )
    for remedy, times in history.remedies.most_common(5):
        example = f", on cuts like {history.remedy_examples[remedy]}" if remedy in history.remedy_examples else ""
        yield f"{count(times, 'step')} failed{example}. {remedy}"


def _on_memory(history: History) -> Iterator[str]:
    if history.ooms:
        remedy = "Make the batches smaller to keep them, unless guard.on_oom is set to skip them."
        yield f"Memory ran out {count(history.ooms, 'time')}. {remedy}"
    if advised := history.advised_max_duration:
        yield f"Steps were often split, which is slow. --max-duration {advised} would have fitted them."


def _on_spares(history: History) -> Iterator[str]:
    for crash in history.crashes:
        if crash.get("spare"):
            yield f"GPU {crash.get('gpu')} kept failing, and {crash['spare']} took its place. Have it checked."


def _on_rollbacks(history: History) -> Iterator[str]:
    if history.kinds["rollback"]:
        alternative = f", or {history.precision_remedy}" if history.precision_remedy else ""
        yield f"The run diverged and was rolled back. Next time, start with a lower learning rate{alternative}."


def _on_unexplained_skips(folder: Folder, history: History) -> Iterator[str]:
    incidents = [folder.incidents / name for name in history.unexplained_incidents]
    still_there = [path for path in incidents if path.is_dir()]
    if still_there:
        steps = count(history.unexplained_skips, "step")
        yield f"{steps} failed with no cut to blame. Examine the last: {commands.replay(still_there[-1])}"


def _on_learning(validated: Mapping[str, list[Validation]], history: History) -> Iterator[str]:
    """A model that recognises nothing deserves attention, even where it is too early for a warning."""
    if any(cause in _WARNINGS_ON_LEARNING for cause, _ in history.warnings):
        return
    for results in validated.values():
        last = validations.latest(results)[0]
        if last.error_rate is not None and last.error_rate >= USELESS_ERROR_RATE:
            yield (
                f"The model had not learned to recognise anything by step {last.step}: {last.numbers()}. "
                "Healthy models begin like that too. If more training does not change it, start over with a lower "
                "learning rate."
            )
            return
