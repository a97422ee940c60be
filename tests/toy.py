"""A small recipe with the shape of icefall's zipformer loop, and faults that can be planted in it.

It runs in the test process through `train`, and as a script. A fault is a dict with `kind`, and the `rank`, `epoch`
and `batch` whose second utterance sets it off. `once` makes it fire one time in the life of the experiment,
and `gpu` only on that GPU.
With `--gpu 1` it trains on a GPU if there is one, and else on the CPU, as icefall's scripts do.
"""

import _thread
import argparse
import copy
import ctypes
import hashlib
import itertools
import json
import logging
import os
import random
import signal
import time
import warnings
from collections import defaultdict
from concurrent import futures
from datetime import timedelta
from pathlib import Path
from shutil import copyfile

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

warnings.filterwarnings("ignore", "`torch.cuda.amp.GradScaler")  # the only spelling that every torch has

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"
ILLEGAL = "CUDA error: an illegal memory access was encountered"


class Record(list, torch.utils.data.Dataset):
    """A test's own list. safetrain takes it for data, so no skip, rollback or resume changes it."""


MEMORY = Record()  # the bytes in use on the GPU in each training forward pass, which is what a Balancer sees


class Params(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return self[key]


class Tracker(defaultdict):
    """Like icefall's MetricsTracker, it drops a value that is not finite."""

    def __init__(self):
        super().__init__(int)

    def plus(self, other):
        for key, value in other.items():
            if value - value == 0:
                self[key] += value

    def reduce(self, device):
        keys = sorted(self)
        sums = torch.tensor([float(self[key]) for key in keys], device=device)
        dist.all_reduce(sums)
        self.update(zip(keys, sums.tolist(), strict=True))


def cut_id(rank, epoch, batch, row=1):
    return f"r{rank}-e{epoch}-b{batch}-u{row}"


def planted(params, ids, *kinds):
    """The first of `kinds` that one of these utterances sets off. Each firing is noted in a file."""
    for fault in params.faults:
        name = cut_id(fault.get("rank", 0), fault.get("epoch", 1), fault["batch"])
        if fault["kind"] in kinds and name in ids and fault.get("gpu") in (None, own_gpu()):
            note = f"{fault['kind']} {name}"
            if fault.get("once") and fired(params.exp_dir).count(note) >= fault["once"]:
                continue
            with open(params.exp_dir / "fired.txt", "a") as file:
                file.write(note + "\n")
            return fault["kind"]
    return None


def own_gpu():
    """Its name in CUDA_VISIBLE_DEVICES."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return names[int(os.environ.get("LOCAL_RANK", 0)) % len(names)]


def fired(exp_dir):
    path = Path(exp_dir) / "fired.txt"
    return path.read_text().splitlines() if path.exists() else []


def compute_for_a_while():
    end = time.monotonic() + 2.5
    while time.monotonic() < end:
        sum(range(1000))


def wait_for_a_thread_that_computes():
    job = futures.ThreadPoolExecutor().submit(compute_for_a_while)
    while not job.done():
        time.sleep(0.1)


def poll_beside_a_native_thread():
    """As a rank waits for a stuck loader worker, while the threads of gloo or NCCL use the CPU."""
    _thread.start_new_thread(hashlib.pbkdf2_hmac, ("sha512", b"", b"", 2**31 - 1))
    while True:
        time.sleep(0.2)


def suspend_the_job():
    """As a scheduler does: the launcher and all ranks stop for longer than the tests' hang timeout, and go on."""
    launcher = psutil.Process(os.getppid())
    job = [launcher, *launcher.children()]
    if not (helper := os.fork()):
        [each.suspend() for each in job]
        time.sleep(3)
        [each.resume() for each in job]
        os._exit(0)
    os.waitpid(helper, 0)


def device_assert():
    torch.zeros(2, device="cuda").gather(0, torch.full((1,), 5, device="cuda"))


def k2_assert():
    """k2 prints the CUDA error that it meets, and raises one that does not name it."""
    device_assert()
    raise RuntimeError("\n    Some bad things happened. Please read the above error messages and stack trace.")


def lose_driver():
    Path(os.environ["SIMULATED_DRIVER_ERROR"]).write_text("CUDA unknown error - this may be due to the environment")
    os.abort()


def strike(kind):
    """Faults that are an action, as opposed to a bad number."""
    actions = {
        "abort": lambda: (os.write(2, b"what():  a native library gave up\n"), os.abort()),
        "segfault": lambda: ctypes.string_at(0),
        "allocate": lambda: torch.empty(1 << 60, dtype=torch.uint8),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "sleep": lambda: time.sleep(600),
        "native_hang": lambda: [ctypes.PyDLL(None).sleep(600) for _ in range(9)],  # holds the GIL
        "sigterm": lambda: (os.kill(os.getppid(), signal.SIGTERM), time.sleep(0.5)),
        "sighup": lambda: (os.kill(os.getppid(), signal.SIGHUP), time.sleep(0.5)),
        "suspend": suspend_the_job,
        "compute": compute_for_a_while,
        "delegate": wait_for_a_thread_that_computes,
        "poll": poll_beside_a_native_thread,
        "spin": lambda: sum(itertools.repeat(0)),  # in native code, as CUDA and NCCL do while they wait
        "debug": breakpoint,
        "pause": lambda: time.sleep(2.5),
        # These need a GPU. A device assert and a long kernel return at once, and show at the next sync.
        "exhaust": lambda: torch.empty(1 << 42, dtype=torch.uint8, device="cuda"),
        "assert": device_assert,
        "k2_assert": k2_assert,
        "bad_call": lambda: torch.cuda.set_device(99),
        "long_kernel": lambda: torch.cuda._sleep(10**12),
        "wait_for_gpu": lambda: (torch.cuda._sleep(10**12), torch.cuda.synchronize()),
        "lose_driver": lose_driver,
    }
    what = (kind or "").rpartition(":")[2]
    if what in actions:
        actions[what]()
    elif kind:
        errors = {"oom": RuntimeError(OOM), "cuda": RuntimeError(ILLEGAL), "interrupt": KeyboardInterrupt()}
        errors["ecc"] = RuntimeError("CUDA error: uncorrectable ECC error encountered")
        raise errors.get(what, ValueError(f"planted {kind}"))


def struck(params, ids, place):
    kinds = {fault["kind"] for fault in params.faults if fault["kind"].startswith(f"{place}:")}
    strike(planted(params, ids, *kinds))


class Data(torch.utils.data.Dataset):
    def __init__(self, params, rank):
        self.params, self.rank = params, rank

    def __getitem__(self, index):
        epoch, number = index
        ids = [cut_id(self.rank, epoch, number, row) for row in range(4)]
        if self.params.log_loads:
            with open(self.params.exp_dir / "loads.txt", "a") as file:
                file.write(f"{self.rank} {epoch} {number}\n")
        generator = torch.Generator().manual_seed(self.params.data_seed + 100_003 * self.rank + 1009 * epoch + number)
        inputs = torch.randn(4, 60 if planted(self.params, ids, "long") else 6 + number % 3, 8, generator=generator)
        if not self.params.num_workers:
            inputs += 0.01 * (torch.rand(()) + random.random() + np.random.rand())
        if self.params.harder_from and [epoch, number] >= self.params.harder_from:
            inputs *= 4
        struck(self.params, ids, "load")
        if kind := planted(self.params, ids, "nan_input", "inf_input"):
            inputs[1, 2, 3] = float(kind[:3])
        return {"inputs": inputs, "ids": ids, "supervisions": {"text": [f"text {name}" for name in ids]}}


class Sampler:
    def __init__(self, params, rank, count, epoch=0):
        self.params, self.rank, self.count, self.epoch = params, rank, count, epoch

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for number in range(self.count):
            struck(self.params, [cut_id(self.rank, self.epoch, number)], "sampler")
            if [self.epoch, number] not in self.params.drop:
                yield [self.epoch, number]


class Tap(torch.autograd.Function):
    """Runs `action` on the gradient that passes through it."""

    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.action(gradient), None


class Estimate:
    """Like a Balancer's CutoffEstimator: no module, and changed in place."""

    def __init__(self):
        self.count, self.recent = 0, [0]

    def __call__(self, value):
        self.count += 1
        self.recent[:] = [*self.recent[-2:], value]
        return self.count % 3 + sum(self.recent)


class Moody(nn.Module):
    """Like Whiten, it has a plain attribute that backward changes, and a backward of its own inside backward."""

    def __init__(self):
        super().__init__()
        self.prob, self.calls, self.batch_count = 0.5, 0, 0.0
        self.estimate = Estimate()

    def forward(self, x):
        if not self.training:
            return x
        self.calls += 1
        x = x * (1 + 0.001 * (self.calls % 5) + 0.0001 * (self.batch_count + self.estimate(x.shape[1])))
        if x.is_cuda:
            MEMORY.append(torch.cuda.memory_allocated())
        return Tap.apply(x, self.penalize) if random.random() < self.prob else x

    def penalize(self, gradient):
        self.prob = 0.3 + 0.6 * random.random()
        with torch.enable_grad():
            inner = torch.ones(1, requires_grad=True, device=gradient.device)
            (inner * self.prob).sum().backward()
        return gradient * (1 + 0.01 * inner.grad).to(gradient.dtype)


class Auxiliary(nn.Linear):
    def forward(self, x, broken=False):
        return super().forward(x * float("inf") if broken else x)


class Model(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.first = nn.Linear(8, 32)
        self.norm = nn.BatchNorm1d(32) if params.batch_norm else nn.Identity()
        self.moody = Moody()
        self.aux = Auxiliary(32, 32)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.rare = nn.Linear(32, 32) if params.find_unused else None
        self.last = nn.Linear(32, 2)

    def forward(self, x, ids, params):
        def in_backward(place):
            def action(gradient):
                struck(params, ids, place)
                return gradient * float("nan") if planted(params, ids, f"nan_{place}") else gradient

            return action

        x = self.first(x)
        x = Tap.apply(x, in_backward("backward_late"))
        x = self.norm(x.transpose(1, 2)).transpose(1, 2)
        struck(params, ids, "model")
        x = self.moody(nn.functional.dropout(x, 0.1, self.training))
        x = x + 0.1 * self.aux(x, broken=bool(planted(params, ids, "aux")))
        for number, layer in enumerate(self.layers):
            x = x + torch.tanh(layer(x))
            x = Tap.apply(x, in_backward("backward")) if number == 1 else x
        if self.rare is not None and self.training and random.random() < 0.5:
            x = x + self.rare(x)
        x = Tap.apply(self.last(x), in_backward("backward_early"))
        return x * float("nan") if planted(params, ids, "nan_output") else x


class Eden:
    """Like icefall's, it sets each rate from `base_lrs`, which its state leaves out."""

    def __init__(self, optimizer):
        self.optimizer, self.batch = optimizer, 0
        self.base_lrs = [group["lr"] for group in optimizer.param_groups]

    def step_batch(self, batch):
        self.batch = batch
        for group, rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = rate * (1 + batch / 200) ** -0.5

    def state_dict(self):
        return {"batch": self.batch}

    def load_state_dict(self, state):
        self.batch = state["batch"]


def compute_loss(params, model, batch, is_training):
    ids, inputs = batch["ids"], batch["inputs"].to(next(model.parameters()).device)
    struck(params, ids, "before")
    if is_training and 0 < (params.bug or 0) <= max(1, params.batch_idx_train):  # from that step on
        raise KeyError("a plain bug")
    with torch.set_grad_enabled(is_training):
        output = model(inputs, ids, params)
    struck(params, ids, "after")
    loss = ((output.float() - inputs[..., :2]) ** 2).sum()
    if kind := planted(params, ids, "nan_loss", "inf_loss"):
        loss = loss + float(kind[:3])
    info = Tracker()
    info.update(frames=inputs.shape[0] * inputs.shape[1], loss=loss.item(), first=int(ids[0].split("-")[2][1:]))
    return loss, info


def compute_validation_loss(params, model, valid_dl, world_size):
    model.eval()
    total = Tracker()
    for _, batch in enumerate(valid_dl):
        time.sleep(params.valid_sleep)
        loss, info = compute_loss(params=params, model=model, batch=batch, is_training=False)
        assert not loss.requires_grad
        total.plus(info)
    if world_size > 1:
        total.reduce(loss.device)
    value = total["loss"] / total["frames"]
    if value < params.best_valid_loss:
        params.best_valid_loss, params.best_valid_epoch = value, params.cur_epoch


def save_checkpoint_impl(filename, params, model, model_avg, optimizer, scheduler, scaler):
    state = {"model": getattr(model, "module", model).state_dict(), "optimizer": optimizer.state_dict()}
    state.update(scheduler=scheduler.state_dict(), grad_scaler=scaler.state_dict(), sampler=None)
    if model_avg is not None:
        state["model_avg"] = model_avg.to(torch.float32).state_dict()
    torch.save({**state, **params}, filename)


def save_checkpoint(params, rank, **state):
    if rank == 0:
        filename = params.exp_dir / f"epoch-{params.cur_epoch}.pt"
        save_checkpoint_impl(filename, params, **state)
        if params.best_valid_epoch == params.cur_epoch:
            copyfile(src=filename, dst=params.exp_dir / "best-valid-loss.pt")


def load_checkpoint_if_available(params, model, model_avg):
    if params.start_batch > 0:
        filename = params.exp_dir / f"checkpoint-{params.start_batch}.pt"
    elif params.start_epoch > 1:
        filename = params.exp_dir / f"epoch-{params.start_epoch - 1}.pt"
    else:
        return None
    saved = torch.load(filename, weights_only=False)
    model.load_state_dict(saved["model"])
    if model_avg is not None:
        model_avg.load_state_dict(saved["model_avg"])
    params.batch_idx_train = saved["batch_idx_train"]
    return saved


def update_averaged_model(params, model, model_avg):
    weight = params.average_period / params.batch_idx_train
    for average, current in zip(model_avg.parameters(), model.parameters(), strict=True):
        average.data.mul_(1 - weight).add_(current.data.cpu() * weight)


def remove_checkpoints(params):
    paths = sorted(params.exp_dir.glob("checkpoint-*.pt"), key=lambda path: int(path.stem.split("-")[1]))
    for path in paths[: -params.keep_last_k]:
        os.remove(path)


def display_and_save_batch(batch, params):
    torch.save(batch, params.exp_dir / "batch-0.pt")


def after_backward(params, model, optimizer, batch):
    """Trouble that no skip cures."""
    kind = planted(params, batch["ids"], "poison", "blow_up", "optimizer_error")
    for parameter in model.parameters() if kind else ():
        parameter.data.mul_({"poison": float("nan"), "blow_up": 6.0, "optimizer_error": 1.0}[kind])
    if kind == "optimizer_error":
        raise RuntimeError("Too many grads were not finite")
    if any(low <= int(batch["ids"][0].split("-")[2][1:]) < high for low, high in params.overflows):
        next(model.parameters()).grad.fill_(float("inf"))
    struck(params, batch["ids"], "optimizer")


def train_one_epoch(
    params, model, optimizer, scheduler, train_dl, valid_dl, scaler, model_avg, tb_writer, world_size, rank, trace
):
    model.train()
    total, kind = Tracker(), next(model.parameters()).device.type
    state = {"model": model, "model_avg": model_avg, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    for batch_idx, batch in enumerate(train_dl):
        if batch_idx % 3 == 0:
            getattr(model, "module", model).moody.batch_count = float(params.batch_idx_train)
        params.batch_idx_train += 1
        struck(params, batch["ids"], "loop")
        try:
            with torch.autocast(kind, DTYPES[params.dtype], True) if params.dtype != "fp32" else torch.enable_grad():
                loss, loss_info = compute_loss(params=params, model=model, batch=batch, is_training=True)
            total.plus(loss_info)
            struck(params, batch["ids"], "before_backward")
            if params.zero_grad != "after":
                optimizer.zero_grad(set_to_none=params.zero_grad == "before")
            scaler.scale(loss).backward()
            after_backward(params, model, optimizer, batch)
            scheduler.step_batch(params.batch_idx_train)
            scaler.step(optimizer)
            scaler.update()
            if params.zero_grad == "after":
                optimizer.zero_grad()
        except:
            trace.append("except")
            save_checkpoint_impl(params.exp_dir / f"bad-model-{rank}.pt", params, **state)
            display_and_save_batch(batch, params)
            raise
        trace.append((params.cur_epoch, batch_idx, batch["ids"][0], loss_info["first"] / loss_info["frames"]))
        time.sleep(params.step_sleep)
        if params.chatty:
            print(f"step {params.batch_idx_train}", flush=True)
        if params.print_diagnostics and batch_idx == 4:
            return
        if rank == 0 and params.batch_idx_train % params.average_period == 0:
            update_averaged_model(params, model, model_avg)
        if rank == 0 and params.batch_idx_train % params.save_every_n == 0:
            save_checkpoint_impl(params.exp_dir / f"checkpoint-{params.batch_idx_train}.pt", params, **state)
            remove_checkpoints(params)
        if scaler.is_enabled() and scaler.get_scale() < 1e-5:
            raise RuntimeError("grad_scale is too small, exiting")
        if batch_idx % params.valid_interval == 0:
            compute_validation_loss(params=params, model=model, valid_dl=valid_dl, world_size=world_size)
            model.train()
    params.train_loss = total["loss"] / total["frames"]


def scan_pessimistic_batches_for_oom(model, train_dl, optimizer, params):
    for number in range(2):
        batch = train_dl.dataset[[99, number]]
        loss, _ = compute_loss(params=params, model=model, batch=batch, is_training=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def get_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--exp-dir", type=Path, default=Path("exp"))
    defaults = {
        **{"world_size": 1, "num_epochs": 1, "start_epoch": 1, "start_batch": 0, "max_duration": 100, "batches": 8},
        **{"valid_batches": 2, "valid_interval": 4, "num_workers": 0, "persistent": 0, "data_seed": 0, "scan": 0},
        **{"find_unused": 0, "batch_norm": 1, "average_period": 2, "save_every_n": 1000, "keep_last_k": 30, "bug": 0},
        **{"dtype": "fp32", "zero_grad": "after", "lr": 0.003, "step_sleep": 0.0, "valid_sleep": 0.0, "log_loads": 0},
        **{"gpu": 0, "timeout": 1800.0, "seed": 0, "chatty": 0, "print_diagnostics": 0, "export": 0},
        **{"finetune_ckpt": ""},
    }
    for name, value in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), default=value)
    for name in ("faults", "drop", "extra-batches", "overflows", "harder-from"):
        parser.add_argument(f"--{name}", type=json.loads, default=[])
    return parser


def build(rank, world_size, args):
    """The arguments of `train_one_epoch`."""
    params = Params(vars(args), batch_idx_train=0, best_valid_loss=float("inf"), best_valid_epoch=-1)
    params.exp_dir.mkdir(parents=True, exist_ok=True)
    seed(0)
    device = torch.device("cuda", rank) if params.gpu and torch.cuda.is_available() else torch.device("cpu")
    model = Model(params)
    model_avg = copy.deepcopy(model).to(torch.float64) if rank == 0 else None
    saved = load_checkpoint_if_available(params=params, model=model, model_avg=model_avg)
    model.to(device)
    if world_size > 1 or (params.gpu and dist.is_initialized()):
        ids = [rank] if device.type == "cuda" else None
        model = DDP(model, ids, find_unused_parameters=bool(params.find_unused), bucket_cap_mb=0.002)
    optimizer = torch.optim.Adam(model.parameters(), params.lr)
    scheduler = Eden(optimizer)
    if saved:
        optimizer.load_state_dict(saved["optimizer"])
    count = params.batches + (params.extra_batches[rank] if params.extra_batches else 0)
    workers = {"num_workers": params.num_workers, "persistent_workers": bool(params.persistent)}
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0) if params.dtype == "fp16" else None
    return {
        "params": params,
        "model": model,
        "model_avg": model_avg,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": scaler or torch.cuda.amp.GradScaler(enabled=False),
        "train_dl": DataLoader(Data(params, rank), None, sampler=Sampler(params, rank, count), **workers),
        "valid_dl": DataLoader(Data(params, rank), None, sampler=Sampler(params, rank, params.valid_batches + rank)),
        "tb_writer": None,
        "world_size": world_size,
        "rank": rank,
        "trace": Record(),
    }


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def epochs(arguments, loop):
    params = arguments["params"]
    for epoch in range(params.start_epoch, params.num_epochs + 1):
        if epoch % 2:  # so that the generators also have to carry over an epoch's end
            seed(params.seed + epoch + 10 * arguments["rank"])
        arguments["train_dl"].sampler.set_epoch(epoch)
        params.cur_epoch = epoch
        loop(**arguments)
        if params.print_diagnostics:
            return
        names = ("params", "rank", "model", "model_avg", "optimizer", "scheduler", "scaler")
        save_checkpoint(**{name: arguments[name] for name in names})
        struck(params, [cut_id(arguments["rank"], epoch, 0)], "between")
    if params.export and arguments["rank"] == 0:
        torch.save(getattr(arguments["model"], "module", arguments["model"]).state_dict(), params.exp_dir / "export.pt")


def final_state(arguments):
    """All that promises 1, 2 and 5 speak of."""
    module = getattr(arguments["model"], "module", arguments["model"])
    state = {
        "model": module.state_dict(),
        "model_avg": arguments["model_avg"] and arguments["model_avg"].state_dict(),
        "optimizer": arguments["optimizer"].state_dict()["state"],
        "scheduler": arguments["scheduler"].state_dict(),
        "scaler": arguments["scaler"].state_dict(),
        "step": arguments["params"].batch_idx_train,
        "best_valid_loss": arguments["params"].best_valid_loss,
        "attributes": (module.moody.prob, module.moody.calls, vars(module.moody.estimate)),
        "rng": (random.random(), np.random.rand(), torch.rand(()), torch.rand((), device=module.first.weight.device)),
    }
    return on_host(state)


def on_host(value):
    if isinstance(value, dict):
        return {key: on_host(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(on_host, value))
    return value.cpu() if torch.is_tensor(value) else value


def run(rank, world_size, args):
    if world_size > 1:
        dist.init_process_group("nccl", rank=rank, world_size=world_size, timeout=timedelta(seconds=args.timeout))
        torch.cuda.set_device(rank)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    arguments = build(rank, world_size, args)
    struck(arguments["params"], [cut_id(rank, 1, 0)], "start")
    if args.scan:
        names = ("model", "train_dl", "optimizer", "params")
        scan_pessimistic_batches_for_oom(**{name: arguments[name] for name in names})
    epochs(arguments, train_one_epoch)
    with open(args.exp_dir / f"final-{rank}.pt", "wb") as file:
        torch.save({**final_state(arguments), "lr": arguments["optimizer"].param_groups[0]["lr"]}, file)
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()
    struck(arguments["params"], [cut_id(rank, 1, 0)], "end")


def main():
    args = get_parser().parse_args()
    if args.world_size > 1:
        mp.spawn(run, args=(args.world_size, args), nprocs=args.world_size, join=True)
    else:
        run(rank=0, world_size=1, args=args)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
