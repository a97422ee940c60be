"""Where safetrain keeps its files inside an experiment folder."""

import os
from pathlib import Path


class Folder:
    """The paths under `<exp-dir>/safetrain/`. Making one creates nothing on disk."""

    def __init__(self, exp_dir: str | os.PathLike[str]) -> None:
        self.exp_dir = Path(exp_dir).absolute()
        self.root = self.exp_dir / "safetrain"
        self.events = self.root / "events.jsonl"
        self.metrics = self.root / "metrics.csv"
        self.quarantine = self.root / "quarantine.txt"
        self.incidents = self.root / "incidents"
        self.checkpoints = self.root / "checkpoints"
        self.set_aside = self.root / "set-aside"
