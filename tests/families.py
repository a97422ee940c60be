"""A small loop in the manner of each of icefall's families, on the toy recipe's model and data.

`build(name, ...)` gives the loop and its arguments. The loops without a `compute_loss` get globals without one.
The last few are in the manner of the k2 family's other projects.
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
        self._cache = fake if self.training and not forward_generator else None
        assert fake.shape[:2] == inputs.shape[:2], "a stale cache"
        if forward_generator:
            toy.struck(params, ids, "generator")
            return (self.discriminator(fake) - 1).square().mean(), {}
        return self.discriminator(fake.detach()).square().mean() + (
            self.discriminator(inputs[..., :2]) - 1
        ).square().mean(), {}


def validate_gan(params, model, valid_dl, world_size):
    """The GAN's `compute_validation_loss`. It weighs the model's results itself."""
    model.eval()
    total = toy.Tracker()
    with torch.no_grad():
        for batch in valid_dl:
            for generating in (False, True):
                loss, _ = model(
                    inputs=batch["inputs"] * 1, ids=batch["ids"], params=params, forward_generator=generating
                )
                total.plus({"loss": loss.item() * len(batch["ids"]), "samples": len(batch["ids"])})
    if world_size > 1:
        total.reduce(loss.device)
    params.best_valid_loss = min(params.best_valid_loss, total["loss"] / total["samples"])


def gan(params, model, optimizer_g, optimizer_d, train_dl, valid_dl, scaler, world_size):
    model.train()
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        inputs = batch["inputs"] * 1
        for optimizer, generating in ((optimizer_d, False), (optimizer_g, True)):
            loss, _ = model(inputs=inputs, ids=batch["ids"], params=params, forward_generator=generating)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        scaler.update()
        if batch_idx == 3:
            compute_validation_loss(params=params, model=model, valid_dl=valid_dl, world_size=world_size)
            model.train()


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


def prepare_input(batch):
    return list(batch["ids"]), batch["inputs"] * 0.5


def compute_fbank_loss(params, model, features, tokens, is_training):
    return plain_loss(params, model, {"inputs": features, "ids": tokens}, is_training)


def zipvoice(params, model, optimizer, train_dl, valid_dl, world_size):
    """Its loss function has another name and never sees the batch. It leaves at a count of steps."""
    model.train()
    total = toy.Tracker()
    for batch_idx, batch in enumerate(train_dl):
        if batch_idx % 3 == 0:
            getattr(model, "module", model).moody.batch_count = float(params.batch_idx_train)
        params.batch_idx_train += 1
        tokens, features = prepare_input(batch)
        loss, info = compute_fbank_loss(params=params, model=model, features=features, tokens=tokens, is_training=True)
        total.plus(info)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if params.num_iters > 0 and params.batch_idx_train > params.num_iters:
            break
    params.train_loss = total["loss"] / total["frames"]


def weight_penalty(model):
    return 0.01 * next(model.parameters()).square().sum()


def two_losses(params, model, optimizer, train_dl, world_size):
    for batch in train_dl:
        params.batch_idx_train += 1
        tokens, features = prepare_input(batch)
        penalty = weight_penalty(model)
        loss, _ = compute_fbank_loss(params, model, features, tokens, is_training=True)
        (loss + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()


def flow2gan(params, model, optimizer_g, optimizer_d, train_dls, world_size):
    """It draws among a list of loaders, counts its batches itself, and keeps in `params` whose turn it is."""
    model.train()
    train_dls = [iter(dl) for dl in train_dls]
    batch_idx = 0
    while True:
        dl = train_dls[random.choices([0, 1], [2, 1])[0]]
        try:
            batch = next(dl)
        except StopIteration:
            break
        batch_idx += 1
        params.batch_idx_train += 1
        tokens, features = prepare_input(batch)
        loss, _ = compute_fbank_loss(params, model, features, tokens, is_training=True)
        optimizer = optimizer_d if params.train_disc else optimizer_g
        model.zero_grad()
        (loss / batch_idx).backward()
        optimizer.step()
        params.train_disc = not params.train_disc


class Trainer:
    """Like Auden's: all is in attributes, and a helper calls the loss function and backward."""

    def __init__(self, given):
        self.cfg, self.exp_dir, self.global_step = given["params"], given["params"].exp_dir, 0
        self.model, self.optimizer, self.scheduler = given["model"], given["optimizer"], given["scheduler"]
        self.data_module = types.SimpleNamespace(train_dl=given["train_dl"], valid_dls=[given["valid_dl"]])

    def _forward_one_batch(self, batch, is_training):
        return plain_loss(self.cfg, self.model, batch, is_training)

    def _optimize(self, batch):
        loss, _ = self._forward_one_batch(batch=batch, is_training=True)
        loss.backward()
        self.scheduler.step_batch(self.global_step)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def validate(self):
        self.model.eval()
        for batch in self.data_module.valid_dls[0]:
            self._forward_one_batch(batch=batch, is_training=False)
        self.model.train()

    def train_one_epoch(self, epoch):
        self.model.train()
        for batch_idx, batch in enumerate(self.data_module.train_dl):
            self.global_step += 1
            self._optimize(batch)
            if batch_idx % 4 == 1:
                self.validate()


plain_loss = compute_loss
LOSSES = {"inf_flag": flagging_loss, "language_model": sentence_loss}
LOSSES |= dict.fromkeys(("gan", "matcha", "zipvoice", "two_losses", "flow2gan"))


def build(name, rank, world_size, exp_dir, num_iters=0, **flags):
    given = toy_arguments(rank, 1 if name in ("gan", "matcha") else world_size, exp_dir, **flags)
    params, model = given["params"], given["model"]
    params.world_size = given["world_size"] = world_size
    params.update(num_iters=num_iters, train_disc=True)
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
    elif name == "flow2gan":
        other = DataLoader(toy.Data(params, rank), None, sampler=toy.Sampler(params, rank, 99, 50))
        given["train_dls"] = [given["train_dl"], other]
        given.update(optimizer_g=given["optimizer"], optimizer_d=torch.optim.SGD(model.parameters(), 1e-4, 0.9))
    elif name == "method":
        return Trainer.train_one_epoch, {"self": Trainer(given), "epoch": 1}
    namespace = {**globals(), "compute_loss": LOSSES.get(name, compute_loss)}
    namespace["compute_validation_loss"] = validate_gan if name == "gan" else compute_validation_loss
    if namespace["compute_loss"] is None:
        del namespace["compute_loss"]
    loop = types.FunctionType(globals()[name].__code__, namespace)
    return loop, {key: given[key] for key in loop.__code__.co_varnames[: loop.__code__.co_argcount]}


def train(name, rank, world_size, exp_dir, wrap=lambda loop: loop, **flags):
    """Two epochs, counted from 0 in the classic family. Returns the weights and the optimizers' states."""
    loop, arguments = build(name, rank, world_size, exp_dir, **flags)
    loop = wrap(loop)
    trainer = arguments.get("self")
    parts = {**vars(trainer), **vars(trainer.data_module), "params": trainer.cfg} if trainer else arguments
    params, loaders = parts["params"], parts.get("train_dls", [parts.get("train_dl")])
    toy.seed(0 if name == "flow2gan" else rank)  # its ranks must draw the same loader
    for epoch in range(1, 3):
        params.cur_epoch = epoch - (name == "classic")
        for number, loader in enumerate(loaders):
            loader.sampler.set_epoch(epoch + 49 * number)
        loop(trainer, epoch) if trainer else loop(**arguments)
        if 0 < params.num_iters < params.batch_idx_train:
            break
    return {
        "model": dict(parts["model"].state_dict()),
        "optimizers": [value.state_dict() for key, value in parts.items() if key.startswith("optim")],
        "step": trainer.global_step if trainer else params.batch_idx_train,
        "losses": (params.get("train_loss") if rank == 0 else None, params.best_valid_loss),
    }
