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
    """`facts` with the digests of the torch files in `folder`, and a signature. That is None if there is no key."""
    facts = json.loads(json.dumps({**facts, "sha256": _digests(folder)}, default=str))
    with contextlib.suppress(OSError, RuntimeError):
        _make_key()
    return {**facts, FIELD: _signature(facts)}


def is_valid(folder: Path, facts: dict[str, Any]) -> bool:
    """Files may have been deleted since, but none added or changed."""
    expected = _signature({key: value for key, value in facts.items() if key != FIELD})
    return expected is not None and facts[FIELD] == expected and _digests(folder).items() <= facts["sha256"].items()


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
    except (OSError, RuntimeError):  # the second is for a user with no home folder
        return None
    return hmac.new(key, json.dumps(facts, sort_keys=True).encode(), "sha256").hexdigest() if key else None


def _key_path() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "safetrain/key"


def _make_key() -> None:
    path = _key_path()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(buffering=0, dir=path.parent) as file:  # only its owner can read it
            file.write(secrets.token_bytes(32))
            os.link(file.name, path)  # of several ranks, the first wins
