"""Where safetrain keeps its files inside an experiment folder."""

import os
import re
from pathlib import Path

from safetrain.conventions.files import checkpoints_in

POINT_NAME = re.compile(r"epoch-(?P<epoch>\d+)-(?P<end>end-)?step-(?P<step>-?\d+)\.pt")


class Folder:
    """The paths under `<exp-dir>/safetrain/`. Making one creates nothing on disk.

    A run that must leave the experiment's records as they are keeps its own under `scratch`.
    """

    def __init__(self, exp_dir: str | os.PathLike[str], scratch: Path | None = None) -> None:
        self.exp_dir = Path(exp_dir).absolute()
        self.root = scratch or self.exp_dir / "safetrain"
        self.events = self.root / "events.jsonl"
        self.status = self.root / "status.json"
        self.starting = self.root / "starting.json"
        self.stop_request = self.root / "stop"
        self.metrics = self.root / "metrics.csv"
        self.validations = self.root / "validations.jsonl"
        self.quarantine = self.root / "quarantine.txt"
        self.ban_sources = self.root / "quarantine-sources.jsonl"
        self.ledger = self.root / "ledger.json"
        self.saves = self.root / "saves.jsonl"
        self.incidents = self.root / "incidents"
        self.checkpoints = self.root / "checkpoints"
        self.crashes = self.root / "crashes"
        self.cache = self.root / "cache"
        self.set_aside = self.exp_dir / "safetrain/set-aside"

    def holds_a_run(self) -> bool:
        """Whether safetrain or plain icefall has trained here.

        A log alone does not count, since a script makes that before anything else.
        """
        if any(path.exists() for path in (self.events, self.metrics, self.checkpoints)):
            return True
        return bool(checkpoints_in(self.exp_dir))
