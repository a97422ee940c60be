"""A seeded generator of edited training scripts."""

import random
import re
import textwrap
from dataclasses import dataclass

from tests.oracle.edits import EDITS, HEADERS, UPDATES

# A line that holds only a name in braces is replaced by the edits' lines for that place.
_SCRIPT = """\
import collections, contextlib, copy, dataclasses, functools, itertools, math, random, time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

from tests.oracle import kit

kit.seed(0)
{globals}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.dropout = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.1)
        self.rare, self.last = nn.Linear(6, 6), nn.Linear(6, 2)
        {model_init}

    def forward(self, x, batch):
        x = self.first(x)
        if batch is not None:
            x = kit.in_backward(batch, x)
            kit.strike("model", batch)
        x = self.dropout(self.norm(x.transpose(1, 2)).transpose(1, 2))
        {model_forward}
        if not SKIPS_A_LAYER or random.random() < 0.5:
            x = x + self.rare(x)
        return self.last(x)


def net_of(model):
    return getattr(model, "module", model)


def valid_dl_of(rank):
    return kit.loader(rank, 2, 2 + rank)


{helpers}


def compute_loss(params, model, batch, is_training):
    {loss_top}
    kit.strike("before_model", batch)
    with torch.set_grad_enabled(is_training):
        output = model(batch["inputs"], batch)
    loss = (output - batch["inputs"][..., :2]).square().mean()
    {loss_bottom}
    kit.strike("after_model", batch)
    return kit.spoil("nan_loss", batch, loss), dict(frames=output.shape[0] * output.shape[1], output=output)


def validate(params, model, loader, world_size):
    modes = [(each, each.training) for each in model.modules()]
    model.eval()
    total = sum(compute_loss(params, model, batch, False)[0] for batch in loader)
    if world_size > 1:
        dist.all_reduce(total)
    for each, mode in modes:
        each.training = mode
    return float(total)


@kit.guard
{decorator}
def train_one_epoch(ARGUMENTS):
    model.train()
    {above}
    {loop}
    {below}
    {result}


def run(rank, world_size, exp_dir):
    params = kit.Params(exp_dir=exp_dir, batch_idx_train=0, start_epoch=1, num_epochs=EPOCHS, trained=[])
    model = net = Model()
    if world_size > 1:
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=FINDS_UNUSED, bucket_cap_mb=1e-4)
    OPTIMIZER = torch.optim.Adam(model.parameters(), 0.01)
    train_dl = kit.loader(rank)
    {make_arguments}
    {setup}
    kit.seed(rank)
    for epoch in range(params.start_epoch, params.num_epochs + 1):
        params.cur_epoch = epoch
        train_dl.sampler.set_epoch(epoch)
        {epoch_top}
        result = train_one_epoch(KEYWORDS)
        {second_call}
        {epoch_bottom}
    rates = [group["lr"] for group in OPTIMIZER.param_groups]
    return dict(
        model=net.state_dict(),
        modes=[each.training for each in net.modules()],
        optimizer=(OPTIMIZER.state_dict()["state"], rates),
        params=dict(params, exp_dir=None),
        draws=kit.draws(),
        {seen}
    )
"""
_BODY = """\
params.trained.append(batch["name"])
{early}
{top}
params.batch_idx_train += 1
kit.strike("loop", batch)
try:
    with CONTEXT:
        loss, info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        {between}
        kit.strike("between", batch)
        {update}
except:
    kit.note("a bad model")
    raise
kit.after_update(batch, model)
{after}
{bottom}
"""
EPOCHS = 3


@dataclass
class Script:
    names: list[str]  # of its edits
    edits: list[dict]
    text: str

    def has(self, mark):
        return any(edit.get(mark) for edit in self.edits)


def generate(seed, world_size):
    rng = random.Random(seed)
    names = [rng.choice(list(HEADERS)) if rng.random() < 0.7 else "enumerate", rng.choice(list(UPDATES))]
    for name in rng.sample(list(EDITS), rng.randint(1, 6)):
        conflicts = any(name in EDITS[other].get("conflicts", ()) for other in names[2:])
        conflicts |= bool(set(EDITS[name].get("conflicts", ())) & set(names))
        if not conflicts and not (world_size > 1 and EDITS[name].get("one_rank")):
            names.append(name)
    return write(names, rng.choice(["optimizer", "opt"]), finds_unused=world_size > 2 or rng.random() < 0.5)


def write(names, optimizer="optimizer", finds_unused=True):
    """`names` are those of a header, an update and any edits."""
    edits = [HEADERS[names[0]], UPDATES[names[1]], *(EDITS[name] for name in names[2:])]
    arguments = {name: value for edit in edits for name, value in edit.get("arguments", {}).items()}
    given = ["params", "model", "OPTIMIZER", "train_dl", "world_size", *arguments]
    seen = [f"edit_{number}=({edit['seen']})," for number, edit in enumerate(edits) if "seen" in edit]
    body = _fill(_BODY, edits).replace("CONTEXT", edits[1].get("context", "contextlib.nullcontext()"))
    made = {
        "loop": edits[0]["header"] + "\n" + textwrap.indent(body, "    " * edits[0].get("depth", 1)),
        "make_arguments": "\n".join(f"{name} = {value}" for name, value in arguments.items()),
        "seen": "\n".join(seen),
    }
    text = _fill(_SCRIPT, [*({**edit, "seen": ""} for edit in edits), made])
    words = {
        "ARGUMENTS": ", ".join(given),
        "KEYWORDS": ", ".join(f"{name}={name}" for name in given),
        "OPTIMIZER": optimizer,
        "FINDS_UNUSED": finds_unused,
        "SKIPS_A_LAYER": finds_unused and not any(edit.get("uses_every_layer") for edit in edits),
        "EPOCHS": EPOCHS,
    }
    for word, value in words.items():
        text = re.sub(rf"\b{word}\b", str(value), text)
    return Script(names, edits, text)


def _fill(template, edits):
    def lines(match):
        blocks = dict.fromkeys(edit[match[2]] for edit in edits if edit.get(match[2]))
        return "".join(textwrap.indent(block, match[1]).rstrip("\n") + "\n" for block in blocks)

    return re.sub(r"^( *)\{(\w+)\}\n", lines, template, flags=re.MULTILINE)
