"""The demo recipe, with crashes, hangs and signals planted from outside it.

FAULTS names a JSON file of {step: [kind, rank, place]}. Each fault fires once, and is noted in fired.txt.
"""

import json
import os
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from safetrain.demo import train
from tests.toy import fired, strike

FAULTS = json.loads(Path(os.environ["FAULTS"]).read_text())
compute_loss = train.compute_loss


def faulty_loss(params, **arguments):
    kind, rank, place = FAULTS.get(str(params.batch_idx_train), (None, None, None))
    note = f"{kind} {params.batch_idx_train}"

    def fire(*_):
        if note not in fired(params.exp_dir):
            with open(params.exp_dir / "fired.txt", "a") as file:
                file.write(note + "\n")
            strike(kind)

    armed = arguments["is_training"] and rank == int(os.environ["RANK"])
    if armed and place == "forward":
        fire()
    loss, info = compute_loss(params=params, **arguments)
    if armed and place == "backward":
        loss.register_hook(fire)
    return loss, info


train.compute_loss = faulty_loss

if __name__ == "__main__":
    torch.set_num_threads(1)
    train.main()
