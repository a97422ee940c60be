"""The settings, as the decorator and recipe.yaml take them. docs/reference.md is generated from these types."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from safetrain.errors import UsageError
from safetrain.text import one_line, suggest

KeyPath = tuple[str, ...]


def _split_at_commas(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


def _split_at_spaces(value: object) -> object:
    return value.split() if isinstance(value, str) else value


def _split_as_a_shell(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _as_gpus(value: object) -> object:
    """Make a list of distinct names from the numbers and UUIDs that CUDA_VISIBLE_DEVICES takes."""
    names = [value] if isinstance(value, int) else _split_at_commas(value)
    if not isinstance(names, (list, tuple)):
        return names
    return list(dict.fromkeys(str(name).strip() for name in names))


_Gpu = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]*|(GPU|MIG)-[\w/-]+)$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class GuardConfig(_Section):
    on_bad_batch: Literal["skip", "salvage"] = Field(
        "salvage",
        description="`salvage` drops only the bad cuts, and quarantines them. `skip` drops the step's batches.",
    )
    on_oom: Literal["skip", "split"] = Field(
        "split", description="`split` trains a batch that does not fit in memory in parts. `skip` drops it."
    )
    strict: bool = Field(False, description="Stop the run at its first warning.")
    loss: str | None = Field(
        None, description="The name of the function that leads from the batch to the loss, where safetrain cannot tell."
    )
    contiguous: bool = Field(True, description="Make the operands of matrix products contiguous.")
    sanitize: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)] = Field(
        (), description="Modules whose NaN and inf outputs become zeros, by their names in `named_modules()`."
    )
    max_consecutive_skips: int = Field(10, ge=0, description="Stop when more steps than this fail in a row.")
    max_skips_per_200: int = Field(40, ge=0, description="Stop when more than this many of the last 200 steps fail.")
    max_quarantined_share: float = Field(
        0.2, ge=0, le=1, description="Stop when salvage would quarantine more than this share of the cuts."
    )
    max_storage_wait: float = Field(3600, ge=0, description="Seconds to wait for storage that has gone.")
    max_incident_mb: float = Field(4000, ge=0, description="Megabytes of disk for incidents. 0 saves none.")


class CheckpointConfig(_Section):
    every_steps: int | None = Field(None, ge=1, description="Steps between resume points on disk, or `null`.")
    every_minutes: float | None = Field(10, gt=0, description="Minutes between resume points on disk, or `null`.")
    keep: int = Field(3, ge=1, description="Newest points to keep, beside the first of this epoch and of the last.")


class RollbackConfig(_Section):
    max_rollbacks: int = Field(
        3,
        ge=0,
        description="Rollbacks allowed since the last healthy hour or epoch. With 0 the loss and the grad scale are "
        "not watched, and poisoned weights stop the run.",
    )


class RestartConfig(_Section):
    max_restarts: int = Field(
        5, ge=0, description="Restarts allowed since the launch, or the last healthy hour or epoch."
    )
    hang_timeout: float | None = Field(
        300,
        gt=0,
        description="Seconds without a sign of work before a restart, or `null`. Keep it below NCCL's own 600.",
    )
    spare_gpus: Annotated[tuple[_Gpu, ...], BeforeValidator(_as_gpus)] = Field(
        (), description="GPUs that may replace a faulty one, named as in `CUDA_VISIBLE_DEVICES`."
    )


class NotifyConfig(_Section):
    command: Annotated[tuple[str, ...], BeforeValidator(_split_as_a_shell)] = Field(
        (),
        repr=False,
        description="A program to run at a restart, a rollback, a warning and the end. It gets the event as JSON "
        "on its standard input.",
    )
    urls: Annotated[tuple[str, ...], BeforeValidator(_split_at_spaces)] = Field(
        (), repr=False, description="Apprise URLs to tell of the same events. They need `pip install apprise`."
    )


class Settings(_Section):
    guard: GuardConfig = GuardConfig.model_validate({})
    checkpoint: CheckpointConfig = CheckpointConfig.model_validate({})
    rollback: RollbackConfig = RollbackConfig.model_validate({})
    restart: RestartConfig = RestartConfig.model_validate({})
    notify: NotifyConfig = NotifyConfig.model_validate({})

    def chosen(self) -> dict[str, dict[str, Any]]:
        """Return only what the user has set, as plain values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def overridden_by(self, other: Mapping[str, Mapping[str, Any]]) -> "Settings":
        mine = self.chosen()
        return parse_settings({name: {**mine.get(name, {}), **other.get(name, {})} for name in KEYS})


KEYS = {name: tuple(type(section).model_fields) for name, section in Settings()}


def parse_settings(values: Mapping[str, Any], where: Callable[[KeyPath], str] = lambda path: "") -> Settings:
    """Validate nested settings. `where` gives the prefix that locates a key for the user."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        path = tuple(str(part) for part in problem["loc"][:2])
        name = ".".join(map(shown_key, path))
        if problem["type"] == "extra_forbidden":
            message = f"unknown key {name}.{unknown_key_hint(path)}"
        elif problem["type"] == "model_type":
            message = f"{name} should be a mapping with keys from: {', '.join(KEYS[path[0]])}"
        elif path[0] == "notify":
            message = f"{name} should be a list of texts. Its value is not shown, since it may hold a secret"
        elif path == ("restart", "spare_gpus"):
            message = f"{name} has {one_line(repr(problem['input']), 80)}: give GPUs' numbers or UUIDs, as in [4, 5]"
        else:
            message = f"{name} is {one_line(repr(problem['input']), 80)}: {problem['msg'].replace('Input', 'it', 1)}"
        raise UsageError(where(path) + message) from None


def shown_key(key: str) -> str:
    """Cut a key off at its first odd character, since it may be a misplaced URL or command with a secret."""
    return one_line(re.sub(r"[^\w.-].*", "...", key, flags=re.DOTALL))


def unknown_key_hint(path: KeyPath, top_level: tuple[str, ...] = tuple(KEYS)) -> str:
    """Return a sentence that names the section where a key belongs, or the nearest key, or all that would fit."""
    for section, keys in KEYS.items():
        if path[-1] in keys:
            return f" Did you mean {section}.{path[-1]}?"
    siblings = KEYS[path[0]] if len(path) > 1 else top_level
    return suggest(path[-1], siblings) or f" The keys here are: {', '.join(siblings)}."
