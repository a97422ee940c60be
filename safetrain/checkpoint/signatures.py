"""Telling this user's own incidents from other people's. An incident names a script that `replay` will run.

Nothing in a folder can prove where it came from, so incidents are signed with a key from the user's home folder.
"""

import contextlib
import hashlib
import hmac
import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

FIELD = "signature"


def sign(folder: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """Return `facts` with the digests of the torch files in `folder`, and a signature. Without a key, that is None."""
    facts = json.loads(json.dumps({**facts, "sha256": _digests(folder)}, default=str))
    with contextlib.suppress(OSError, RuntimeError):
        _make_key()
    return {**facts, FIELD: _signature(facts)}


def is_valid(folder: Path, facts: dict[str, Any]) -> bool:
    """Whether this user has signed the facts. Files may have been deleted since, but none added or changed."""
    expected = _signature({key: value for key, value in facts.items() if key != FIELD})
    if expected is None or facts[FIELD] != expected:
        return False
    return _digests(folder).items() <= facts["sha256"].items()


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for path in filter(Path.is_file, sorted(folder.glob("*.pt"))):
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
        digests[path.name] = digest.hexdigest()
    return digests


def _signature(facts: dict[str, Any]) -> str | None:
    try:
        key = _key_path().read_bytes()
    except (OSError, RuntimeError):  # A user with no home folder gets the RuntimeError.
        return None
    if not key:
        return None
    return hmac.new(key, json.dumps(facts, sort_keys=True).encode(), "sha256").hexdigest()


def _key_path() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "safetrain/key"


def _make_key() -> None:
    path = _key_path()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(buffering=0, dir=path.parent) as file:  # only its owner can read it
            file.write(secrets.token_bytes(32))
            os.link(file.name, path)  # If several ranks make a key at once, the first wins.
