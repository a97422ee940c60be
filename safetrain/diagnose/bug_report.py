"""The block that a user pastes into a bug report. It holds no secret that can be told by its name or its form."""

import json
import os
import re
from collections.abc import Iterable, Mapping

from safetrain.text import one_line, printable

_HIDDEN = "***"
# `--hf-token` and `WANDB_API_KEY` are secrets. `--tokens`, `--max-tokens` and `--blank-token` are not.
_SECRET_NAME = r"[\w.-]*(?:secret|passw(?:or)?d|credentials?|webhook|(?:api|access|private|wandb)[-_]?key)[\w.-]*"
_SECRET_NAME += r"|(?![\w.-]*(?:blank|unk|pad|sos|eos|bos)[-_]token)[\w.-]*(?:token|auth)"
_ASSIGNMENT = re.compile(rf"""(?:--(?:{_SECRET_NAME})[ =]|\b(?:{_SECRET_NAME})=)('[^']*'|[^\s'"]+)""", re.IGNORECASE)
_URL = re.compile(r"\b(?!file:)([a-z][a-z0-9+.-]*://)[^\s'\"]+", re.IGNORECASE)
_SHORTEST = 6  # A secret of at least this many characters is hidden wherever it stands, even without its name.


def block(
    versions: Mapping[str, str],
    command: str,
    settings: Mapping[str, Mapping[str, object]],
    lines: Iterable[str],
    traceback: str = "",
    environment: Mapping[str, str] = os.environ,
) -> str:
    """Return the block's text. `settings` are only those that the user has chosen."""
    chosen = [
        f"{section}.{key}={json.dumps(value)}"
        for section, values in settings.items()
        for key, value in values.items()
        if section != "notify"
    ]
    head = [
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        f"Command: {command or 'not known'}",
        f"Settings: {', '.join(chosen) or 'the defaults'}",
    ]
    secrets = [value.strip("'") for value in _ASSIGNMENT.findall(command)]
    secrets += [value for name, value in environment.items() if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE)]
    # A line is shortened last, since a secret that had been cut in half could not be found.
    text = [one_line(_without(line, secrets), 4000) for line in head]
    text += [one_line(_without(line, secrets), 400) for line in lines]
    return "\n".join([*text, *printable(_without(traceback, secrets)).splitlines()])


def _without(text: str, secrets: Iterable[str]) -> str:
    """Hide the secrets in `text`. Of a URL only the scheme stays, since any other part may be the key to it."""
    text = _ASSIGNMENT.sub(lambda found: found[0].removesuffix(found[1]) + _HIDDEN, text)
    long_enough = [secret for secret in secrets if len(secret) >= _SHORTEST]
    for secret in sorted(long_enough, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return _URL.sub(rf"\1{_HIDDEN}", text)
