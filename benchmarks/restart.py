"""From a crash to the next trained step, against the plain script's cold start. The demo recipe, on 2 ranks.

python -m benchmarks.restart
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import spread
from safetrain.backend import elastic
from safetrain.demo import corpus, train
from tests.helpers import cli, flags
from tests.launch.test_soak import SCRIPT


def cold_start(words):
    """Seconds from `python train.py` to the log line of its first step."""
    store = elastic.open_store(loopback=True)
    env = {**os.environ, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    began = time.time()
    with subprocess.Popen(
        [sys.executable, train.__file__, *words], env=env, stderr=subprocess.PIPE, text=True
    ) as plain:
        return [time.time() - began for line in plain.stderr if "batch 0," in line][0]


def recovery(folder, exp_dir, words):
    """Seconds from a SIGKILL in step 20 to the end of step 20, by way of the resume point at step 16."""
    (folder / "faults.json").write_text(json.dumps({20: ("kill", 1, "backward")}))
    cli("run", "--set", "checkpoint.every_steps=8", SCRIPT, *words, env={"FAULTS": str(folder / "faults.json")})
    rows = [row.split(",") for row in (exp_dir / "safetrain/metrics.csv").read_text().splitlines()[2:]]
    return next(float(row[2]) for row in rows if row[0] == "20") - (exp_dir / "fired.txt").stat().st_mtime


if __name__ == "__main__":
    os.environ["FRESH_INTERPRETERS"] = "1"  # The tests' own interpreters have imported torch beforehand.
    with tempfile.TemporaryDirectory() as name:
        folder, pairs = Path(name), []
        corpus.prepare(folder)
        for number in range(3):
            plain, guarded = (folder / f"{kind}-{number}" for kind in ("plain", "guarded"))
            words = flags(manifest_dir=folder, world_size=2, num_epochs=1)
            pairs.append(
                (cold_start([*words, "--exp-dir", plain]), recovery(folder, guarded, [*words, "--exp-dir", guarded]))
            )
    print(f"cold start: {spread([cold for cold, _ in pairs], ' s')}")
    print(f"recovery, less the cold start: {spread([back - cold for cold, back in pairs], ' s', 1, '+')}")
