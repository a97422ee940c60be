"""The toy recipe with a leak, under a limit. LEAK holds a JSON object:

what     a key of KINDS
where    `loss` or `load`. With loader workers, loading is theirs.
room     the limit, in steps' worth of the leak from a process's first step
first    the first step of a process that leaks. By default it is 0.
last     the last one, as for a cache that fills
burst    in step `first` it takes all that there is, once in the life of the experiment

high     the limit on memory is `memory.high`, at which the kernel kills nothing

Only the last rank leaks. The limit on memory is a control group's files, which the leak keeps up to date. It also does
the kernel's killing.
"""

import contextlib
import json
import mmap
import os
import resource
import signal
import threading

import psutil
import torch
import toy

from safetrain import resources

LEAK = json.loads(os.environ["LEAK"])
EACH = 8 << 20
HELD, STEPS = toy.Record(), toy.Record()
KEPT = []  # which safetrain can reach, and would save if it stayed small


def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def write_group(params, taken):
    group, most, used = params.exp_dir / "cgroup", LEAK["room"] * EACH, taken * EACH
    is_killed = LEAK["what"] == "memory" and used > most and not LEAK.get("high")
    files = {"memory.high" if LEAK.get("high") else "memory.max": most, "memory.current": used, "memory.stat": ""}
    if LEAK["what"] == "threads":
        files = {"pids.max": LEAK["room"], "pids.current": min(taken, LEAK["room"])}
    if is_killed:
        files["memory.events"] = f"oom_kill {resources.memory_kills() + 1}"
    for name, value in files.items():
        (group / f"{name}.new").write_text(f"{value}\n".lstrip())
        (group / f"{name}.new").replace(group / name)
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)
    if LEAK["what"] == "threads" and taken > LEAK["room"]:
        raise RuntimeError("can't start new thread")


def idle_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()


# For each, how to set the limit at `room` steps from now, and how to take one step's worth.
KINDS = {
    "files": (
        lambda room: limit(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + 4 * room),
        lambda: HELD.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(4)),
    ),
    "address_space": (
        lambda room: limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 4 * EACH * room),
        lambda: HELD.append(mmap.mmap(-1, 4 * EACH)),
    ),
    "gpu_memory": (
        lambda room: torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + EACH * room) / torch.cuda.mem_get_info()[1]
        ),
        lambda: HELD.append(torch.empty(EACH, dtype=torch.uint8, device="cuda")),
    ),
    "memory": (None, lambda: HELD.append(KEPT.append(bytes([len(HELD)]) * EACH))),
    "threads": (None, lambda: HELD.append(idle_thread())),
}


def leak(params, where):
    if int(os.environ.get("RANK", 0)) != params.world_size - 1:
        return
    set_limit, take = KINDS[LEAK["what"]]
    resources.CGROUPS, resources.OWN_GROUPS = params.exp_dir / "cgroup", params.exp_dir / "cgroup/own"
    if where != LEAK["where"]:
        return
    step = len(STEPS)
    STEPS.append(None)
    if not step and set_limit:
        set_limit(LEAK["room"])
    if LEAK.get("burst"):
        if step == LEAK["first"] and not toy.fired(params.exp_dir):
            (params.exp_dir / "fired.txt").write_text("burst\n")
            with contextlib.suppress(OSError, RuntimeError):
                while True:
                    take()
            take()
    elif LEAK.get("first", 0) <= step <= LEAK.get("last", step):
        take()
        if not set_limit:
            write_group(params, len(HELD))


def leaky_loss(params, model, batch, is_training, real=toy.compute_loss):
    if is_training:
        leak(params, "loss")
    return real(params, model, batch, is_training)


def leaky_load(data, index, real=toy.Data.__getitem__):
    if not data.params.num_workers or torch.utils.data.get_worker_info():
        leak(data.params, "load")
    return real(data, index)


toy.compute_loss, toy.Data.__getitem__ = leaky_loss, leaky_load

if __name__ == "__main__":
    torch.set_num_threads(1)
    if LEAK.get("decorated"):
        import safetrain

        toy.train_one_epoch = safetrain.guard(contiguous=False)(toy.train_one_epoch)
    toy.main()
