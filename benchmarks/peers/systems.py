"""Each way to keep the job alive: the lines of the script that must change, and the commands that start it."""

import difflib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

JOB = Path(__file__).with_name("job.py").read_text()
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--max-restarts", 1000, "--rdzv-backend", "c10d"]

FIND_THE_CHECKPOINT = {
    '    rank = int(os.environ["RANK"])\n': """\
    saved = [int(path.stem.split("-")[1]) for path in params.exp_dir.glob("checkpoint-*.pt")]
    params.start_batch = max(saved, default=0)
    rank = int(os.environ["RANK"])
"""
}
USE_TORCHFT = {
    "import torch.distributed as dist\n": "import torchft\n",
    "    params = parser.parse_args()\n": """\
    parser.add_argument("--replica", type=int)
    parser.add_argument("--lighthouse")
    params = parser.parse_args()
""",
    '    rank = int(os.environ["RANK"])\n    dist.init_process_group("gloo")\n': "    rank = params.replica\n",
    "    model = DDP(model)\n": """\
    parts = {"model": model, "optimizer": optimizer}
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=lambda state: [each.load_state_dict(state[name]) for name, each in parts.items()],
        state_dict=lambda: {name: each.state_dict() for name, each in parts.items()},
        min_replica_size=1,
        replica_id=f"replica-{rank}",
        lighthouse_addr=params.lighthouse,
    )
    optimizer = torchft.Optimizer(manager, optimizer)
""",
    "    for batch in train_dl:\n": """\
    while (step := optimizer.manager.current_step()) < BATCHES:
        batch = train_dl.dataset[step]
""",
    "        params.batch_idx_train += 1\n": "        params.batch_idx_train = step + 1\n",
    # With torchft 0.2.0's own DDP, a peer's death raises in the survivor's backward pass, and both start over.
    "        optimizer.step()\n": """\
        for parameter in model.parameters():
            optimizer.manager.allreduce(parameter.grad).wait()
        optimizer.step()
""",
    "model.module.state_dict()": "model.state_dict()",
    "        note_trained(params, rank, batch)\n": """\
        if optimizer.manager.current_step() != step + 1 or not optimizer.manager.is_participating():
            continue
        note_trained(params, rank, batch)
""",
}


@dataclass
class System:
    name: str
    commands: Callable[[list, int], list[list]]  # given the script with its flags, and the first of ten free ports
    edits: dict[str, str] = field(default_factory=dict)

    def script(self):
        text = JOB
        for old, new in self.edits.items():
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        return text

    def changed_lines(self):
        blocks = difflib.SequenceMatcher(None, JOB.splitlines(), self.script().splitlines()).get_opcodes()
        return sum(max(end - start, stop - begin) for kind, start, end, begin, stop in blocks if kind != "equal")


def safetrain(script, port):
    """With a kill a minute no hour is healthy, so the budget of restarts is raised. All else is the default."""
    run = [sys.executable, "-m", "safetrain", "run", "--set", "restart.max_restarts=1000"]
    return [[*run, "--nproc-per-node", 2, *script]]


def torchrun(script, port):
    """At icefall's default of 4000 steps it would never reach a checkpoint. This is one in 10 s."""
    new_store = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]  # or new workers find the addresses of the old ones
    run = [*new_store, *TORCHRUN, "--rdzv-endpoint", f"localhost:{port}"]
    return [[*run, "--nproc-per-node", 2, *script, "--save-every-n", 50]]


def torchft(script, port):
    """Each rank is a replica of its own. The lighthouse has the flags of torchft's README."""
    lighthouse = ["torchft_lighthouse", "--bind", f"127.0.0.1:{port}", "--min_replicas", 1, "--join_timeout_ms", 10_000]
    flags = [*script, "--lighthouse", f"http://localhost:{port}", "--replica"]
    replicas = [[*TORCHRUN, "--rdzv-endpoint", f"localhost:{port + 1 + each}", *flags, each] for each in (0, 1)]
    return [lighthouse, *replicas]


UNDISTURBED = System("torchrun, with no kills", torchrun)
KILLED = [
    System("safetrain", safetrain),
    System("torchrun", torchrun, FIND_THE_CHECKPOINT),
    System("torchft", torchft, USE_TORCHFT),
]
