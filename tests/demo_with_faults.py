"""The demo recipe, with crashes, hangs and signals planted from outside it.

FAULTS names a JSON file of {step: [kind, rank, place]}. Each fault fires once, and is noted in fired.txt.
Each step of the optimizer notes its cuts in cuts-RANK.jsonl.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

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

    armed = arguments["is_training"] and rank == dist.get_rank()
    if armed and place == "forward":
        fire()
    loss, info = compute_loss(params=params, **arguments)
    if armed and place == "backward":
        loss.register_hook(fire)
    return loss, info


def note_cuts(*_):
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    loop = next(frame for frame in frames if frame.f_code.co_name == "train_one_epoch").f_locals
    params, ids = loop["params"], [cut.id for cut in loop["batch"]["supervisions"].get("cut", ())]
    with open(params.exp_dir / f"cuts-{dist.get_rank()}.jsonl", "a") as file:
        file.write(json.dumps([params.cur_epoch, params.batch_idx_train, ids]) + "\n")


train.compute_loss = faulty_loss
register_optimizer_step_post_hook(note_cuts)

torch.set_num_threads(1)

if __name__ == "__main__":
    train.main()
