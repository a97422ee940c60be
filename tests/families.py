"""A small loop in the manner of each of icefall's families, on the toy recipe's model and data.

`build(name, ...)` gives the loop and its arguments. The loops without a `compute_loss` get globals without one.
"""

import random
import types

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from tests import toy
from tests.helpers import toy_arguments
from tests.toy import compute_loss, compute_validation_loss


class Noam:
    """No torch optimizer, and its step also sets the learning rate."""

    def __init__(self, parameters):
        self.optimizer, self.steps, self.factor = torch.optim.Adam(parameters, 0), 0, 0.01

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def rate(self):
        return self.factor * min(self.steps**-0.5, self.steps / 8)

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = self.rate()
        self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad()

    def state_dict(self):
        return {"steps": self.steps, "factor": self.factor, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.steps, self.factor = state["steps"], state["factor"]
        self.optimizer.load_state_dict(state["optimizer"])


def amp(params, model, optimizer, scheduler, train_dl, valid_dl, scaler, world_size):
    """The basic and the scale-checking family. toy.py has the one that saves bad models."""
    model.train()
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        with torch.autocast("cpu", torch.float16 if scaler.is_enabled() else torch.bfloat16, scaler.is_enabled()):
            loss, _ = compute_loss(params=params, model=model, batch=batch, is_training=True)
        scaler.scale(loss).backward()
        scheduler.step_batch(params.batch_idx_train)
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if batch_idx % 7 == 0 and scaler.is_enabled() and scaler._scale.item() < 16:
            scaler.update(scaler._scale.item() * 2)


def classic(params, model, optimizer, train_dl, valid_dl, world_size):
    model.train()
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        loss, _ = compute_loss(params=params, model=model, batch=batch, is_training=True)
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(model.parameters(), 5.0, 2.0)
        optimizer.step()
        if batch_idx > 0 and batch_idx % 3 == 0:
            compute_validation_loss(params=params, model=model, valid_dl=valid_dl, world_size=world_size)
            model.train()


def accumulating(params, model, optimizer, scheduler, train_dl, world_size):
    model.train()
    for sub_batch_idx, batch in enumerate(train_dl):
        loss, _ = compute_loss(params=params, model=model, batch=batch, is_training=True)
        (loss / 4).backward()
        if sub_batch_idx % 4 != 3:
            continue
        params.batch_idx_train += 1
        scheduler.step_batch(params.batch_idx_train)
        optimizer.step()
        optimizer.zero_grad()
    if sub_batch_idx % 4 != 3:
        optimizer.zero_grad()


def accumulating_by_step(params, model, optimizer, train_dl, world_size):
    """Its window runs on over the end of an epoch."""
    model.train()
    batches = iter(train_dl)
    while (batch := next(batches, None)) is not None:
        params.batch_idx_train += 1
        compute_loss(params=params, model=model, batch=batch, is_training=True)[0].backward()
        if params.batch_idx_train % 4 == 0:
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def two_loaders(params, model, optimizer, train_dl, iter_giga, rng, world_size):
    model.train()
    sources = [iter(train_dl), iter_giga]
    while True:
        try:
            batch = next(rng.choices(sources, [0.7, 0.3])[0])
        except StopIteration:
            break
        params.batch_idx_train += 1
        compute_loss(params=params, model=model, batch=batch, is_training=True)[0].backward()
        optimizer.step()
        optimizer.zero_grad()


def inf_flag(params, model, optimizer, train_dl, valid_dl, world_size):
    model.train()
    for batch_idx, batch in enumerate(train_dl):
        if toy.planted(params, batch["ids"], "mismatch"):
            continue
        params.batch_idx_train += 1
        loss, _, flag = compute_loss(params=params, model=model, batch=batch, is_training=True)
        if flag:
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if batch_idx % 3 == 0:
            compute_validation_loss(params=params, model=model, valid_dl=valid_dl, world_size=world_size)
            model.train()


def flagging_loss(params, model, batch, is_training):
    return *plain_loss(params, model, batch, is_training), bool(toy.planted(params, batch["ids"], "flag"))


def language_model(params, model, optimizer, train_dl, world_size):
    model.train()
    for _, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        x, y, sentence_lengths = batch
        loss, info = compute_loss(params, model, x, y=y, sentence_lengths=sentence_lengths, is_training=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert info["loss"] / info["frames"] > 0


def as_sentences(batch):
    numbers = [[int(part[1:]) for part in name.split("-")] for name in batch["ids"]]
    return batch["inputs"], torch.tensor(numbers), torch.full((4,), batch["inputs"].shape[1])


def sentence_loss(params, model, x, y, sentence_lengths, is_training):
    ids = [toy.cut_id(*row) for row in y.tolist()] if y.shape[1] == 4 else ["r9-e9-b9-u9"]
    return plain_loss(params, model, {"inputs": x, "ids": ids}, is_training)


class Gan(torch.nn.Module):
    """Like VITS, it keeps the generator's output from one call to the next."""

    def __init__(self, generator):
        super().__init__()
        self.generator, self.discriminator, self._cache = generator, torch.nn.Linear(2, 1), None

    def forward(self, inputs, ids, params, forward_generator):
        fake = self.generator(inputs, ids, params) if self._cache is None else self._cache
        self._cache = None if forward_generator else fake
        assert fake.shape[:2] == inputs.shape[:2], "a stale cache"
        if forward_generator:
            toy.struck(params, ids, "generator")
            return (self.discriminator(fake) - 1).square().mean(), {}
        return self.discriminator(fake.detach()).square().mean() + (
            self.discriminator(inputs[..., :2]) - 1
        ).square().mean(), {}


def gan(params, model, optimizer_g, optimizer_d, train_dl, scaler, world_size):
    model.train()
    for _, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        inputs = batch["inputs"] * 1
        for optimizer, generating in ((optimizer_d, False), (optimizer_g, True)):
            loss, _ = model(inputs=inputs, ids=batch["ids"], params=params, forward_generator=generating)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        scaler.update()


class Matcha(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def get_losses(self, given):
        output = self.inner(given["x"], given["ids"], given["params"])
        return {"prior_loss": output.abs().mean(), "diff_loss": (output - given["x"][..., :2]).square().mean()}


def matcha(params, model, optimizer, train_dl, world_size):
    model.train()
    get_losses = model.module.get_losses if isinstance(model, DDP) else model.get_losses
    assert "sampler" not in train_dl
    for _, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        losses = get_losses({"x": batch["inputs"] * 1, "ids": batch["ids"], "params": params})
        sum(losses.values()).backward()
        optimizer.step()
        optimizer.zero_grad()


class Engine(torch.nn.Module):
    """The outside of a DeepSpeed engine."""

    def __init__(self, module, optimizer):
        super().__init__()
        self.module, self.optimizer = module, optimizer

    def forward(self, *args):
        return self.module(*args)

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


def engine(params, model, train_dl, world_size):
    for _, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        loss, _ = compute_loss(params=params, model=model, batch=batch, is_training=True)
        model.backward(loss)
        model.step()


plain_loss = compute_loss
LOSSES = {"inf_flag": flagging_loss, "language_model": sentence_loss, "gan": None, "matcha": None}


def build(name, rank, world_size, exp_dir, **flags):
    given = toy_arguments(rank, 1 if name in ("gan", "matcha") else world_size, exp_dir, **flags)
    params, model = given["params"], given["model"]
    params.world_size = given["world_size"] = world_size
    if name in ("gan", "matcha"):
        module = Gan(model) if name == "gan" else Matcha(model)
        given["model"] = DDP(module, find_unused_parameters=True) if world_size > 1 else module
        given["optimizer_g"] = given["optimizer"]
        given["optimizer_d"] = torch.optim.Adam(module.discriminator.parameters()) if name == "gan" else None
    elif name == "classic":
        given["optimizer"] = Noam(model.parameters())
    elif name == "language_model":
        given["train_dl"].collate_fn = as_sentences
    elif name == "engine":
        given["model"] = Engine(model, given["optimizer"])
    elif name == "two_loaders":
        given["iter_giga"] = iter(DataLoader(toy.Data(params, rank), None, sampler=toy.Sampler(params, rank, 99, 50)))
        given["rng"] = random.Random(1)
    namespace = {**globals(), "compute_loss": LOSSES.get(name, compute_loss)}
    if namespace["compute_loss"] is None:
        del namespace["compute_loss"]
    loop = types.FunctionType(globals()[name].__code__, namespace)
    return loop, {key: given[key] for key in loop.__code__.co_varnames[: loop.__code__.co_argcount]}


def train(name, rank, world_size, exp_dir, wrap=lambda loop: loop, **flags):
    """Two epochs, counted from 0 in the classic family. Returns the weights and the optimizers' states."""
    loop, arguments = build(name, rank, world_size, exp_dir, **flags)
    loop = wrap(loop)
    toy.seed(rank)
    for epoch in (1, 2):
        arguments["params"].cur_epoch = epoch - (name == "classic")
        arguments["train_dl"].sampler.set_epoch(epoch)
        loop(**arguments)
    optimizers = [value.state_dict() for key, value in arguments.items() if key.startswith("optim")]
    return {
        "model": dict(arguments["model"].state_dict()),
        "optimizers": optimizers,
        "step": arguments["params"].batch_idx_train,
    }
