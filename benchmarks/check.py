"""`safetrain check` against lhotse's plain iteration of the same manifest, and its memory at two sizes.

python -m benchmarks.check [CUTS]
"""

import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

# Nothing heavy is imported here: a child's peak memory starts at its parent's.
ITERATE = "import sys, lhotse\nfor cut in lhotse.load_manifest_lazy(sys.argv[1]): pass"


def write(path, number):
    """Cuts in the shape of LibriSpeech's."""
    with gzip.open(path, "wt", compresslevel=1) as file:
        for index in range(number):
            name, frames = f"{index // 1000}-{index:07d}", 300 + index * 37 % 1300
            span = {"start": 0, "duration": frames / 100}
            source = {"type": "file", "channels": [0], "source": f"download/LibriSpeech/{name}.flac"}
            recording = {"id": name, "sources": [source], "sampling_rate": 16000, "num_samples": frames * 160}
            features = {"type": "kaldi-fbank", "num_frames": frames, "num_features": 80, "frame_shift": 0.01, **span}
            features.update(sampling_rate=16000, storage_type="lilcom_chunky", storage_path=os.devnull)
            features.update(storage_key=f"{index},40000,30000", channels=0)
            supervision = {
                "id": name,
                "recording_id": name,
                "channel": 0,
                "text": "SOME WORDS " * (frames // 70),
                **span,
            }
            cut = {"id": name, "channel": 0, "supervisions": [supervision], "features": features, **span}
            cut.update(recording={**recording, "duration": frames / 100, "channel_ids": [0]}, type="MonoCut")
            file.write(json.dumps(cut) + "\n")


def run(*words):
    """Seconds, and the peak memory of the largest process in MB."""
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *map(str, words)], os.environ), 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


if __name__ == "__main__":
    number = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large.jsonl.gz"), Path(folder, "small.jsonl.gz")
        write(large, number), write(small, number // 10)
        _, little = run("-m", "safetrain", "check", small)
        (checking, much), (iterating, _) = run("-m", "safetrain", "check", large), run("-c", ITERATE, large)
    print(f"{number} cuts: check {checking:.1f} s, lhotse {iterating:.1f} s, ratio {checking / iterating:.2f}")
    print(f"peak memory: {much:.0f} MB, and {little:.0f} MB on a tenth of the cuts")
