"""Plants faults in icefall's scripts from outside, since the scripts are never edited. PLANT holds a JSON object:

plain     swap NCCL for Gloo, for a run without safetrain
drop      the training loader never holds these batches of its first epoch
discard   the training loaders load these batches, counted over all of them, and hand over the next instead
rank      the one that meets `oom`, `nan`, `dead` and `kill`; by default the last
oom       after this many optimizer steps, that rank's next backward runs out of memory
poison    this optimizer step leaves a NaN in the weights
diverge   [first, last]: the learning rate is 100 times too high in these optimizer steps
nan       after this many optimizer steps, that rank's next training batch holds a NaN
dead      after this many optimizer steps, a device assert kills that rank's CUDA context
kill      after this many optimizer steps, that rank is killed
flow2gan  make Flow2GAN's model tiny, and stand in for the sox effect that torchaudio has dropped
cuts      note in cuts-RANK.jsonl the epoch, the step and the cuts of each step of the optimizer
log       note in trained.jsonl the rows of each backward pass that ends, and its peak of GPU memory

Each of `oom`, `nan`, `dead` and `kill` fires once in the life of the folder `notes`.
"""

import json
import os
import signal
import sys
import traceback
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

PLANT = json.loads(os.environ.get("PLANT", "{}"))
steps, armed = 0, []


def note(what):
    with open(Path(PLANT["notes"], "fired.txt"), "a") as file:
        file.write(what + "\n")


def fired():
    path = Path(PLANT["notes"], "fired.txt")
    return path.read_text().split() if path.exists() else []


def is_victim():
    return not dist.is_initialized() or dist.get_rank() == PLANT.get("rank", dist.get_world_size() - 1)


def use_gloo():
    initialize, wrap = dist.init_process_group, torch.nn.parallel.DistributedDataParallel.__init__
    dist.init_process_group = lambda backend, **named: initialize("gloo", **named)
    torch.cuda.set_device = lambda device: None
    torch.nn.parallel.DistributedDataParallel.__init__ = lambda self, module, device_ids, **named: wrap(
        self, module, **named
    )


def drop_batch():
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    next_index, drawn = iterator._next_index, []

    def without_one(self):
        if getattr(self._index_sampler, "shuffle", False):
            drawn.append(None)
            while len(drawn) - 1 in PLANT["drop"]:
                next_index(self)
                drawn.append(None)
                note("drop")
        return next_index(self)

    iterator._next_index = without_one


def discard_batch():
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    take, taken = iterator.__next__, []

    def without_one(self):
        batch = take(self)
        if getattr(self._index_sampler, "shuffle", False) or getattr(self._dataset, "train", False):
            taken.append(None)
            if len(taken) - 1 in PLANT["discard"]:
                note("discard")
                return without_one(self)
        return batch

    iterator.__next__ = without_one


def fit_flow2gan():
    import torchaudio
    from flow2gan.models import config, discriminators

    def normalise(audio, rate, effects):
        ((_, decibels),) = effects
        return audio * 10 ** (float(decibels) / 20) / audio.abs().max(), rate

    torchaudio.sox_effects = types.SimpleNamespace(apply_effects_tensor=normalise)
    config.mel_24k_base.update(channels=(16, 16, 16), num_layers=(1, 1, 1), time_embed_channels=16)
    config.mel_24k_base.update(cond_enc_channels=16, cond_enc_num_layers=1)
    discriminators.MultiPeriodDiscriminator.__init__.__defaults__ = ((3,), None)
    discriminators.MultiResolutionDiscriminator.__init__.__defaults__ = ((512,), None)


def run_out_of_memory(gradient):
    if "oom" not in fired():
        note("oom")
        if gradient.is_cuda:
            torch.empty(1 << 42, dtype=torch.uint8, device=gradient.device)
        raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 GiB")


def after_forward(module, args, output):
    # The hook of the first module to run fires last, when DDP has launched most of its buckets.
    if steps == PLANT.get("oom") and is_victim() and torch.is_tensor(output) and output.grad_fn and not armed:
        armed.append(output.register_hook(run_out_of_memory))


def before_forward(module, args):
    if is_victim() and module.training and type(module).__name__ == "Conv2dSubsampling":
        if steps == PLANT.get("nan") and "nan" not in fired():
            note("nan")
            args[0][0, 5, 5] = float("nan")
        if steps == PLANT.get("dead") and "dead" not in fired():
            note("dead")
            torch.zeros(2, device="cuda").gather(0, torch.full((1,), 5, device="cuda"))


def log_rows(module, args):
    """A row goes by the sum of its first frames. The gradient of the model's first weights is the last to come."""
    if type(module).__name__ != "Conv2dSubsampling" or not module.training:
        return
    if any(frame.name.startswith("scan_") for frame in traceback.extract_stack()):
        return

    def write(_):
        with open(Path(PLANT["notes"], "trained.jsonl"), "a") as file:
            file.write(json.dumps({"rows": module.rows, "peak": torch.cuda.max_memory_allocated()}) + "\n")
        torch.cuda.reset_peak_memory_stats()

    if not hasattr(module, "rows"):
        next(module.parameters()).register_hook(write)
        torch.cuda.reset_peak_memory_stats()
    module.rows = [round(sum(row), 4) for row in args[0][:, :50, 5].tolist()]


def before_step(optimizer, args, kwargs):
    first, last = PLANT.get("diverge", (1, 0))
    if first <= steps <= last:
        note("diverge")
        for group in optimizer.param_groups:
            group["lr"] *= 100


def log_cuts():
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    loop = next(frame for frame in frames if frame.f_code.co_name == "train_one_epoch").f_locals
    params, ids = loop["params"], [cut.id for cut in loop["batch"]["supervisions"]["cut"]]
    with open(Path(PLANT["notes"], f"cuts-{loop['rank']}.jsonl"), "a") as file:
        file.write(json.dumps([params.cur_epoch, params.batch_idx_train, ids]) + "\n")


def after_step(optimizer, args, kwargs):
    global steps
    steps += 1
    if "cuts" in PLANT:
        log_cuts()
    if steps == PLANT.get("poison"):
        note("poison")
        optimizer.param_groups[0]["params"][-1].data.fill_(float("nan"))
    if steps == PLANT.get("kill") and is_victim() and "kill" not in fired():
        note("kill")
        os.kill(os.getpid(), signal.SIGKILL)


def install():
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    if "oom" in PLANT:
        torch.nn.modules.module.register_module_forward_hook(after_forward)
    if PLANT.keys() & {"nan", "dead"}:
        torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    if "log" in PLANT:
        torch.nn.modules.module.register_module_forward_pre_hook(log_rows)
    if PLANT.get("plain") and not torch.cuda.is_available():
        use_gloo()
    if "drop" in PLANT:
        drop_batch()
    if "discard" in PLANT:
        discard_batch()
    if "flow2gan" in PLANT:
        fit_flow2gan()
