"""Everyday edits to a training script. Each names the places of tests/oracle/scripts.py that it adds lines to.

`seen` is an expression for the state that the edit has made, which is compared at the end. Most edits also feed their
state into the loss, so that a difference reaches the weights. `inexact` marks those that safetrain must speak up about.
"""

_NOISY_DATA = """\
NOISE = random.Random(1)


class NoisyData(kit.Data):
    rng, own_rng, made = None, None, 0

    def __getitem__(self, name):
        self.rng = self.rng or NOISE
        self.own_rng = self.own_rng or random.Random(2)
        self.made += 1
        batch = super().__getitem__(name)
        noise = self.rng.random() + 2 * NOISE.random() + self.own_rng.random() + self.made
        return {**batch, "inputs": batch["inputs"] + 0.001 * noise}
"""

HEADERS = {
    "enumerate": {"header": "for batch_idx, batch in enumerate(train_dl):"},
    "enumerate from 1": {"header": "for batch_idx, batch in enumerate(train_dl, start=1):"},
    "own count": {"above": "batch_idx = -1", "header": "for batch in train_dl:\n    batch_idx += 1"},
    "tqdm outside": {"header": "for batch_idx, batch in tqdm(enumerate(train_dl), disable=True):"},
    "tqdm inside": {"header": "for batch_idx, batch in enumerate(tqdm(train_dl, disable=True)):"},
    "progress bar in a variable": {
        "above": "bar = tqdm(enumerate(train_dl), disable=True)",
        "header": "for batch_idx, batch in bar:\n    bar.set_description('training')",
    },
    "islice": {"header": "for batch_idx, batch in enumerate(itertools.islice(train_dl, 8)):"},
    "zip with a range": {"header": "for batch_idx, batch in zip(range(8), train_dl):"},
    "while True": {
        "above": "batches = iter(train_dl)\nbatch_idx = 0",
        "header": "while True:\n    batch_idx += 1\n    try:\n        batch = next(batches)\n"
        "    except StopIteration:\n        break",
    },
    "while with a walrus": {
        "above": "batches, batch_idx = iter(train_dl), 0",
        "header": "while (batch := next(batches, None)) is not None:\n    batch_idx += 1",
    },
    "a number of steps, over a loader that starts again": {
        "above": "batches = iter(train_dl)\npasses = 0",
        "header": "for batch_idx in range(13):\n    try:\n        batch = next(batches)\n    except StopIteration:\n"
        "        passes += 1\n        train_dl.sampler.set_epoch(10 * passes + params.cur_epoch)\n"
        "        batches = iter(train_dl)\n        batch = next(batches)",
        "below": "params.passes = passes",
        "no_rollback": True,
    },
    "a choice between two loaders": {
        "arguments": {"other_dl": "kit.loader(rank, 1, 40)", "chooser": "random.Random(7)"},
        "epoch_top": "other_dl.sampler.set_epoch(epoch)",
        "above": "sources = [iter(train_dl), iter(other_dl)]\nbatch_idx = 0",
        "header": "while True:\n    source = chooser.choices(sources, [3, 1])[0]\n    batch = next(source, None)\n"
        "    if batch is None:\n        break\n    batch_idx += 1",
        "no_rollback": True,
    },
    "one loader after another": {
        "arguments": {"first_dl": "kit.loader(rank, 1, 3)"},
        "epoch_top": "first_dl.sampler.set_epoch(epoch)",
        "header": "for batch_idx, batch in enumerate(itertools.chain(first_dl, train_dl)):",
    },
    "a loop over loaders": {
        "arguments": {"first_dl": "kit.loader(rank, 1, 3)"},
        "epoch_top": "first_dl.sampler.set_epoch(epoch)",
        "header": "for loader in (first_dl, train_dl):\n    for batch_idx, batch in enumerate(loader):",
        "depth": 2,
    },
    "a generator of the user's": {
        "helpers": "def numbered(loader):\n    for number, batch in enumerate(loader):\n        yield number, batch",
        "header": "for batch_idx, batch in numbered(train_dl):",
        "inexact": True,
    },
    "the next batch at the bottom": {
        "above": "batches = iter(train_dl)\nbatch = next(batches)\nbatch_idx = 0",
        "header": "while batch is not None:\n    batch_idx += 1",
        "bottom": "batch = next(batches, None)",
        "refused": True,
    },
}

_STEP = "OPTIMIZER.step()\nOPTIMIZER.zero_grad()"
_EVERY_THIRD = "if batch_idx % 3 == 2:\n    OPTIMIZER.step()\n    OPTIMIZER.zero_grad()"

UPDATES = {
    "plain": {"update": f"loss.backward()\n{_STEP}"},
    "zero_grad before backward": {"update": "OPTIMIZER.zero_grad()\nloss.backward()\nOPTIMIZER.step()"},
    "zero_grad at the top": {
        "top": "OPTIMIZER.zero_grad(set_to_none=False)",
        "update": "loss.backward()\nOPTIMIZER.step()",
    },
    "clipping": {"update": f"loss.backward()\nnn.utils.clip_grad_norm_(model.parameters(), 0.5)\n{_STEP}"},
    "accumulation, zero_grad above": {
        "above": "OPTIMIZER.zero_grad()",
        "update": f"(loss / 3).backward()\n{_EVERY_THIRD}",
    },
    "accumulation over the epoch's end": {"update": f"(loss / 3).backward()\n{_EVERY_THIRD}"},
    "accumulation with no_sync": {
        "top": "is_quiet = world_size > 1 and batch_idx % 3 != 2",
        "context": "model.no_sync() if is_quiet else contextlib.nullcontext()",
        "update": f"loss.backward()\n{_EVERY_THIRD}",
    },
    "the step at the top": {
        "top": "if params.batch_idx_train:\n    OPTIMIZER.step()\n    OPTIMIZER.zero_grad()",
        "update": "loss.backward()",
    },
    "backward in a helper": {
        "helpers": "def update(loss, optimizer):\n    try:\n        loss.backward()\n    except:\n"
        "        kit.note('a bad model')\n        raise\n    optimizer.step()\n    optimizer.zero_grad()",
        "update": "update(loss, OPTIMIZER)",
    },
    "a scaler": {
        "arguments": {"amp": "torch.amp.GradScaler('cpu', init_scale=8.0, growth_interval=3)"},
        "update": "amp.scale(loss).backward()\namp.step(OPTIMIZER)\namp.update()\nOPTIMIZER.zero_grad()",
        "seen": "amp.state_dict()",
        "has_scaler": True,
    },
    "an error that the loop swallows": {
        "update": f"try:\n    loss.backward()\nexcept BaseException:\n    kit.note('swallowed')\n{_STEP}",
    },
}

_EMA = """class Ema:
    def __init__(self, model):
        self.shadow = {name: each.detach().clone() for name, each in model.named_parameters()}
        self.updates = 0

    def update(self, model):
        self.updates += 1
        for name, each in model.named_parameters():
            self.shadow[name].mul_(0.9).add_(each.detach(), alpha=0.1)"""
_METER = """class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total += value
        self.count += 1"""
_TEACHER = "copy.deepcopy(net).requires_grad_(False)"
_DISTIL = "loss = loss + 0.1 * (info['output'] - teacher(batch['inputs'], None)).square().mean()"
_FOLLOW = "for own, new in zip(teacher.parameters(), model.parameters()):\n    "

EDITS = {
    # The loss
    "a penalty on the weights": {
        "between": "loss = loss + 1e-3 * sum(p.square().sum() for p in model.parameters())",
        "uses_every_layer": True,
    },
    "a loss that is changed in place": {"between": "loss *= 0.5\nloss += 0.1 * info['output'].abs().mean()"},
    "a weight from the batch": {"between": "loss = loss / batch['inputs'].shape[1]"},
    "a weight from the count": {"between": "loss = loss * (1 + batch_idx / 10)"},
    "a random weight": {"between": "loss = loss * (0.5 + random.random() + np.random.rand())"},
    "a term that begins later": {
        "between": "if params.batch_idx_train > 12:\n    loss = loss + 0.01 * net_of(model).first.weight.sum()"
    },
    "a second forward pass": {
        "between": "loss = loss + 0.1 * net_of(model)(batch['inputs'].flip(1), None).square().mean()",
        "uses_every_layer": True,
    },
    "a learned weight of the loss": {
        "arguments": {"log_weight": "nn.Parameter(torch.zeros(()))"},
        "setup": "OPTIMIZER.add_param_group({'params': [log_weight]})",
        "between": "loss = loss * torch.exp(-log_weight) + kit.spoil('nan_outside', batch, log_weight)",
        "seen": "log_weight",
        "places": ["nan_outside"],
    },
    "a second head with its own optimizer": {
        "globals": "HEAD = nn.Linear(2, 1)\nHEAD_OPTIMIZER = torch.optim.Adam(HEAD.parameters(), 0.01)",
        "between": "loss = loss + 0.1 * kit.in_backward({**batch, 'name': None}, HEAD(info['output'])).square().mean()",
        "after": "HEAD_OPTIMIZER.step()\nHEAD_OPTIMIZER.zero_grad()",
        "seen": "HEAD.state_dict(), HEAD_OPTIMIZER.state_dict()['state']",
    },
    "a probe that is trained first": {
        "arguments": {"probe": "nn.Linear(4, 1)", "probe_opt": "torch.optim.SGD(probe.parameters(), 0.01, 0.9)"},
        "top": "probe_opt.zero_grad()\nprobe(batch['inputs']).square().mean().backward()\nprobe_opt.step()",
        "seen": "probe.state_dict(), probe_opt.state_dict()['state']",
    },
    "a mask of -inf": {
        "setup": "train_dl.collate_fn = lambda batch: {**batch, 'mask': torch.tensor([0, -math.inf]).repeat(4, 1)}",
    },
    "a scripted function": {
        "helpers": "def product(first: torch.Tensor, second: torch.Tensor):\n    return torch.matmul(first, second)",
        "above": "scripted = torch.jit.script(product)",
        "between": "loss = loss + 1e-3 * scripted(info['output'], torch.ones(2, 1)).sum()",
    },
    # The batch
    "an entry that is replaced": {"top": "batch['inputs'] = batch['inputs'] * 1.5"},
    "noise in place": {"top": "batch['inputs'].add_(0.1 * torch.randn_like(batch['inputs']))"},
    "a mix with the last batch": {
        "above": "last = None",
        "top": "if last is not None:\n    batch['inputs'] = batch['inputs'] + 0.1 * last\n"
        "last = batch['inputs'].mean(1, True)",
    },
    "a continue for short batches": {"early": "if batch['inputs'].shape[1] == 3 and batch_idx > 4:\n    continue"},
    "a look at the first batch": {"above": "params.width = next(iter(valid_dl_of(0)))['inputs'].shape[2]"},
    # Local variables
    "totals in a tuple": {
        "above": "total, frames = 0.0, 0",
        "between": "total, frames = total + loss.item(), frames + info['frames']",
        "below": "params.tuple_loss = total / frames",
    },
    "a running tensor": {
        "above": "level = torch.ones(())",
        "between": "level = 0.9 * level + 0.1 * loss.detach()\nloss = loss / level",
    },
    "a tensor that changes in place": {
        "above": "energy = torch.zeros(4)",
        "top": "energy += batch['inputs'].square().mean((0, 1))",
        "between": "loss = loss * (1 + 0.01 * energy.sum())",
    },
    "a list of losses": {
        "above": "losses = []",
        "between": "losses.append(loss.item())\nloss = loss * (1 + 0.01 * len(losses))",
        "below": "params.median = sorted(losses)[len(losses) // 2]",
    },
    "a window": {
        "above": "window = collections.deque(maxlen=3)",
        "between": "window.append(loss.detach())\nloss = loss / torch.stack(list(window)).mean()",
    },
    "meters made on the way": {
        "helpers": _METER,
        "above": "meters = {}",
        "top": "meters.setdefault(batch['inputs'].shape[1], Meter()).add(float(batch['inputs'].sum()))",
        "below": "params.meters = {key: vars(each) for key, each in meters.items()}",
    },
    "a variable that is set now and then": {
        "top": "if batch_idx % 4 == 1:\n    gain = 1 + random.random()",
        "between": "if batch_idx > 1:\n    loss = loss * gain",
        "conflicts": ["a continue for short batches"],
    },
    "a closure": {
        "above": "calls = 0\ndef count():\n    nonlocal calls\n    calls += 1\n    return calls",
        "between": "loss = loss * (1 + 0.01 * count())",
    },
    "the step at the epoch's start": {
        "above": "first_step = params.batch_idx_train",
        "between": "loss = loss * (1 + 0.01 * (params.batch_idx_train - first_step))",
    },
    "an anchor at the epoch's start": {
        "above": "anchor = net_of(model).last.weight.detach().clone()",
        "between": "loss = loss + (net_of(model).last.weight - anchor).square().sum()",
    },
    "the last count, below the loop": {"below": "params.last_index = batch_idx"},
    "a timer": {"above": "began = time.time()", "after": "assert time.time() - began < 600"},
    "a generator of weights": {
        "above": "weights = (1 + 0.1 * number for number in itertools.count())",
        "between": "loss = loss * next(weights)",
        "inexact": True,
    },
    # params and globals
    "a count in params": {"setup": "params.frames_seen = 0", "top": "params.frames_seen += batch['inputs'].shape[1]"},
    "a history in params": {
        "setup": "params.history = []",
        "between": "params.history.append((batch_idx, loss.item()))",
    },
    "a new key in params": {"top": "params[f'length_{batch[\"inputs\"].shape[1]}'] = batch['name']"},
    "a global count": {
        "globals": "CALLS = 0",
        "loss_top": "global CALLS\nCALLS += is_training",
        "between": "loss = loss * (1 + 0.01 * CALLS)",
        "seen": "CALLS",
    },
    "global statistics": {
        "globals": "STATS = collections.defaultdict(float)\nLENGTHS = collections.Counter()\nNAMES = set()",
        "loss_bottom": "STATS['loss'] += loss.item()\nLENGTHS[batch['inputs'].shape[1]] += 1\nNAMES.add(batch['name'])",
        "seen": "dict(STATS), dict(LENGTHS), sorted(NAMES)",
    },
    "a NumPy histogram": {
        "globals": "HISTOGRAM = np.zeros(8)",
        "top": "HISTOGRAM[batch['inputs'].shape[1]] += 1",
        "seen": "HISTOGRAM.tolist()",
    },
    "generators of the script's own": {
        "globals": "NOISE = np.random.default_rng(1)\nTORCH_NOISE = torch.Generator().manual_seed(2)",
        "between": "loss = loss * (1 + NOISE.random() + torch.rand((), generator=TORCH_NOISE))",
    },
    "a class attribute": {
        "helpers": "class Ramp:\n    steps = 0\n\n    @classmethod\n    def next(cls):\n        cls.steps += 1\n"
        "        return min(1, cls.steps / 15)",
        "between": "loss = loss * Ramp.next()",
    },
    "a mutable default": {
        "helpers": "def smooth(value, memory=[1.0]):\n    memory[0] = 0.8 * memory[0] + 0.2 * value\n"
        "    return memory[0]",
        "between": "loss = loss / smooth(loss.item())",
    },
    "a function that was made by a function": {
        "helpers": "def make_decay():\n    rate = 1.0\n\n    def decay():\n        nonlocal rate\n"
        "        rate *= 0.98\n"
        "        return rate\n\n    return decay",
        "arguments": {"decay": "make_decay()"},
        "between": "loss = loss * decay()",
    },
    "a dataclass with slots": {
        "helpers": "@dataclasses.dataclass(slots=True)\nclass Progress:\n    cuts: int = 0\n    worst: float = 0.0",
        "arguments": {"progress": "Progress()"},
        "between": "progress.cuts += 4\nprogress.worst = max(progress.worst, loss.item())",
        "seen": "dataclasses.astuple(progress)",
    },
    "a table of thousands of cuts": {
        "globals": "TABLE = {f'cut-{number}': 0.0 for number in range(3000)}",
        "between": "TABLE[f'cut-{batch_idx}'] += loss.item()",
        "seen": "TABLE",
    },
    # Averages and teachers
    "an EMA in a global": {
        "helpers": _EMA,
        "globals": "AVERAGES = {}",
        "setup": "AVERAGES['ema'] = Ema(model)",
        "after": "AVERAGES['ema'].update(model)",
        "seen": "vars(AVERAGES['ema'])",
    },
    "an EMA before the loss": {
        "helpers": _EMA,
        "arguments": {"ema": "Ema(model)"},
        "top": "ema.update(model)",
        "seen": "vars(ema)",
    },
    "torch's AveragedModel": {
        "arguments": {"swa": "torch.optim.swa_utils.AveragedModel(net)"},
        "after": "swa.update_parameters(net_of(model))",
        "seen": "swa.state_dict()",
    },
    "a teacher that follows after the step": {
        "arguments": {"teacher": _TEACHER},
        "between": _DISTIL,
        "after": _FOLLOW + "own.lerp_(new.detach(), 0.1)",
        "seen": "teacher.state_dict()",
    },
    "a teacher that follows through .data, now and then": {
        "arguments": {"teacher": _TEACHER},
        "top": "if batch_idx % 2:\n    " + _FOLLOW + "    own.data.mul_(0.9).add_(new.data, alpha=0.1)",
        "between": _DISTIL,
        "seen": "teacher.state_dict()",
        "conflicts": ["a teacher that follows after the step"],
    },
    "a teacher that is made during training": {
        "globals": "LATE = {}",
        "after": "if params.batch_idx_train == 3:\n    LATE['teacher'] = copy.deepcopy(net_of(model))",
        "seen": "[each.state_dict() for each in LATE.values()]",
        "inexact": True,
    },
    # The model and the optimizer
    "noise on the weights": {"top": "net_of(model).first.weight.data.add_(1e-3 * params.batch_idx_train % 0.002)"},
    "a decay under no_grad": {
        "top": "if params.batch_idx_train:\n    with torch.no_grad():\n        net_of(model).last.weight.mul_(0.999)",
        "first_use_is_inexact": True,
    },
    "a dropout schedule": {
        "top": "if batch_idx % 4 == 0:\n    net_of(model).dropout.p = 0.1 + params.batch_idx_train / 100"
    },
    "a norm that is frozen on the way": {"top": "if batch_idx == 3:\n    net_of(model).norm.eval()"},
    "a layer that is frozen on the way": {
        "top": "if params.batch_idx_train == 6:\n    net_of(model).rare.requires_grad_(False)",
        "one_rank": True,
    },
    "a cache in the model": {
        "model_init": "self.recent = []",
        "model_forward": "if self.training:\n    self.recent = [*self.recent[-2:], float(x.detach().mean())]\n"
        "    x = x + 0.1 * sum(self.recent)",
    },
    "a hook": {
        "globals": "PEAKS = []",
        "setup": "net.first.register_forward_hook(lambda module, x, y: PEAKS.append(float(y.detach().max())))",
        "seen": "PEAKS",
    },
    "a rate that is set by hand": {"top": "for group in OPTIMIZER.param_groups:\n    group['lr'] *= 0.99"},
    "a scheduler before the loss": {
        "arguments": {"decay_lr": "torch.optim.lr_scheduler.ExponentialLR(OPTIMIZER, 0.98)"},
        "top": "decay_lr.step()",
    },
    "a scheduler above the loop": {
        "arguments": {"schedule": "torch.optim.lr_scheduler.StepLR(OPTIMIZER, 1, 0.7)"},
        "above": "schedule.step()",
    },
    # Other ranks, and validation
    "a loss over all ranks' frames": {
        "between": "all_frames = torch.tensor(float(info['frames']))\nif world_size > 1:\n"
        "    dist.all_reduce(all_frames)\nloss = loss * 20 / all_frames",
    },
    "a barrier now and then": {"top": "if world_size > 1 and batch_idx % 4 == 3:\n    dist.barrier()"},
    "a validation before the loss": {
        "arguments": {"val_dl": "valid_dl_of(rank)"},
        "top": "if batch_idx % 3 == 0:\n    params.early_valid = validate(params, model, val_dl, world_size)",
    },
    "a validation after the step": {
        "arguments": {"held_out": "valid_dl_of(rank)"},
        "after": "if batch_idx % 3 == 1:\n    params.late_valid = validate(params, model, held_out, world_size)",
    },
    "a validation set that draws and counts": {
        "helpers": _NOISY_DATA,
        "arguments": {"dev_dl": "valid_dl_of(rank)"},
        "setup": "dev_dl.dataset.__class__ = NoisyData",
        "after": "if batch_idx % 3 == 2:\n    params.noisy_valid = validate(params, model, dev_dl, world_size)",
    },
    "a dataset that borrows a global generator": {
        "helpers": _NOISY_DATA,
        "setup": "train_dl.dataset.__class__ = NoisyData\ntrain_dl.dataset.rng = None",
        "no_rollback": True,
    },
    "a dataset that opens a table when it makes its generator": {
        "helpers": "class LazyData(kit.Data):\n    def __getitem__(self, name):\n        if self.rng is None:\n"
        "            self.rng, self.table = random.Random(0), [1.0]\n"
        "        return {**super().__getitem__(name), 'weight': self.table[0]}",
        "setup": "train_dl.dataset.__class__ = LazyData\ntrain_dl.dataset.rng = None",
        "inexact": True,
        "conflicts": ["a new loader for each epoch"],
    },
    # The epoch loop
    "early stopping": {
        "setup": "best, stale = math.inf, 0",
        "epoch_bottom": "score = validate(params, model, valid_dl_of(rank), world_size) + epoch\n"
        "best, stale = (score, 0) if score < best else (best, stale + 1)\nif stale == 2:\n    params.stopped = epoch",
        "epoch_top": "if stale == 2:\n    break",
        "seen": "best, stale",
    },
    "a history of the returned losses": {
        "above": "tracker = kit.Tracker()",
        "between": "tracker['loss'] += loss.item()",
        "result": "return tracker, loss.detach()",
        "setup": "returned = []",
        "epoch_top": "if epoch > 1:\n    params.last_returned = returned[-1]",
        "epoch_bottom": "returned.append((dict(result[0]), float(result[1])))",
        "seen": "returned",
    },
    "a log of the last epoch's loss": {
        "below": "params.train_loss = loss.item()",
        "epoch_top": "if epoch > 1:\n    params.logged_first = f'{params.train_loss:.9f}'",
        "epoch_bottom": "params.logged = f'{params.train_loss:.9f}'",
    },
    "the best weights in a variable": {
        "setup": "best_weights = None",
        "epoch_bottom": "if epoch != 3:\n    best_weights = copy.deepcopy(net.state_dict())",
        "seen": "dict(best_weights)",
    },
    "an average over epochs": {
        "setup": "over_epochs = torch.optim.swa_utils.AveragedModel(net)",
        "epoch_bottom": "over_epochs.update_parameters(net)",
        "seen": "over_epochs.state_dict()",
    },
    "a scheduler that the loop is not given": {
        "setup": "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(OPTIMIZER, patience=0)",
        "epoch_bottom": "plateau.step(epoch % 2 + epoch)",
    },
    "a rate that decays at each epoch's top": {
        "epoch_top": "for group in OPTIMIZER.param_groups:\n    group['lr'] *= 0.8",
    },
    "an argument from the optimizer": {
        "arguments": {"rate": "0.0"},
        "epoch_top": "rate = OPTIMIZER.param_groups[0]['lr'] + len(OPTIMIZER.state)",
        "between": "loss = loss * (1 + rate)",
    },
    "an argument that is drawn for each epoch": {
        "arguments": {"drawn": "None"},
        "epoch_top": "drawn = [random.random(), torch.rand(())]",
        "between": "loss = loss * (1 + drawn[0] + drawn[1])",
    },
    "a count of epochs": {
        "arguments": {"rounds": "0"},
        "epoch_top": "rounds += 1",
        "between": "loss = loss * rounds",
        "seen": "rounds",
    },
    "settings that are made in one epoch": {
        "globals": "MODE = {'weight': 1.0}",
        "epoch_top": "if epoch == 1:\n    MODE['weight'] = 0.5\n    net.dropout.p = 0.3\n"
        "if epoch == 2:\n    params.late = True\n    train_dl.dataset.gain = 2.0",
        "between": "loss = loss * MODE['weight']",
    },
    "a layer that is frozen in the first epoch": {
        "epoch_top": "if epoch == 1:\n    net.last.bias.requires_grad_(False)",
        "one_rank": True,
    },
    "a teacher for each epoch": {
        "arguments": {"mentor": "None"},
        "epoch_top": "mentor = copy.deepcopy(net).requires_grad_(False)",
        "between": _DISTIL.replace("teacher", "mentor"),
        "conflicts": ["a hook"],
    },
    "a teacher that is set in the first epoch": {
        "arguments": {"fixed": _TEACHER},
        "epoch_top": "if epoch == 1:\n    fixed.last.weight.data.mul_(2)",
        "between": _DISTIL.replace("teacher", "fixed"),
    },
    "a new loader for each epoch": {
        "epoch_top": "train_dl = kit.loader(rank)\ntrain_dl.sampler.set_epoch(epoch)",
        "conflicts": [
            "settings that are made in one epoch",
            "a mask of -inf",
            "a transform that is added in one epoch",
        ],
    },
    "a transform that is added in one epoch": {
        "epoch_top": "if epoch == 1:\n    train_dl.collate_fn = lambda batch: {**batch, 'inputs': batch['inputs'] + 1}",
        "inexact": True,
    },
    "exports through a file object": {
        "helpers": "def export(net, path):\n    path.parent.mkdir(exist_ok=True)\n    with open(path, 'wb') as file:\n"
        "        torch.save(net.last.weight.detach(), file)",
        "epoch_top": "export(net, exp_dir / f'before-{epoch}-{rank}.bin')",
        "epoch_bottom": "export(net, exp_dir / f'after-{epoch}-{rank}.bin')",
        "seen": "[torch.load(each) for each in sorted(exp_dir.glob(f'*-{rank}.bin'))]",
    },
    "a global that a helper below the call counts": {
        "globals": "EVALUATIONS = 0",
        "helpers": "def evaluate():\n    global EVALUATIONS\n    EVALUATIONS += 1\n    return EVALUATIONS",
        "epoch_bottom": "params.evaluation = evaluate()",
    },
    "a new name for an old object": {
        "setup": "tallies = {'cuts': [0]}",
        "arguments": {"sizes": "[]"},
        "top": "sizes.append(batch['inputs'].shape[1])",
        "epoch_top": "if epoch > 1:\n    alias.append(0)\n    a_tally[0] += len(alias)",
        "epoch_bottom": "alias, a_tally = sizes, tallies['cuts']",
        "seen": "sizes, tallies",
    },
    "a note for each finished epoch": {"epoch_bottom": "kit.note(f'epoch {epoch} has ended')"},
    "two calls in an epoch": {
        "second_call": "train_dl.sampler.set_epoch(epoch + 5)\nparams.between_calls = params.batch_idx_train\n"
        "result = train_one_epoch(KEYWORDS)",
        "no_rollback": True,
    },
    # The function
    "arguments with misleading names": {
        "arguments": {"iter_limit": "100", "optim_every": "2", "scheduler_name": "'eden'", "valid_dls": "0"},
        "after": "assert batch_idx < iter_limit * optim_every",
    },
    "another decorator": {
        "helpers": "def timed(function):\n    @functools.wraps(function)\n    def wrapper(*args, **kwargs):\n"
        "        return function(*args, **kwargs)\n\n    return wrapper",
        "decorator": "@timed",
    },
    "a limit on the steps": {"after": "if batch_idx == 8:\n    break"},
}
