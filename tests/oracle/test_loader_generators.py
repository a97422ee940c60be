"""A resume is exact when a loader has a generator of its own, shares one, or keeps its workers between passes."""

import re

import pytest

from tests.data.speech import ending_workers
from tests.helpers import differences, on_ranks
from tests.oracle import judge, scripts
from tests.oracle.edits import EDITS

HELPERS = """\
from torch.utils.data import DataLoader, SubsetRandomSampler

G = torch.Generator().manual_seed(5)


def loader_of(rank, sampler, **options):
    if options.get("num_workers"):
        options["multiprocessing_context"] = "fork"  # Only a forked worker knows the plan of faults.
    return DataLoader(kit.Data(rank), None, sampler=sampler, collate_fn=dict, **options)


def shuffled(generator):
    return SubsetRandomSampler(list(kit.Sampler(2, 6)), generator)


class Shuffled(kit.Sampler):
    def __init__(self, source, count, generator):
        super().__init__(source, count)
        self.generator = generator

    def __iter__(self):
        names = list(super().__iter__())
        return iter([names[each] for each in torch.randperm(len(names), generator=self.generator)])


class Drawing(kit.Sampler):
    def __init__(self, source, count):
        super().__init__(source, count)
        self.rng = random.Random(3)

    def __iter__(self):
        for name in super().__iter__():
            yield name
            if self.rng.random() < 0.5:
                yield (3, *name[1:])


def first_two(loader):
    for number, batch in enumerate(loader):
        yield batch
        if number == 1:
            break
"""


def validating(loader, *, batches="dev_dl", **more):
    """Every validation loss is kept, so one that differs shows at the end."""
    return {
        "helpers": HELPERS,
        "arguments": {"dev_dl": loader},
        "after": f"if batch_idx % 3 == 2:\n    scores.append(validate(params, model, {batches}, world_size))",
        "globals": "scores = []",
        "seen": "scores",
        **more,
    }


def training_on(loader):
    return {"helpers": HELPERS, "setup": f"train_dl = {loader}"}


SHARED_WITH_TRAINING = "train_dl = loader_of(rank, train_dl.sampler, generator=G, num_workers=WORKERS)"
PERSISTENT = "loader_of(rank, kit.Sampler(2, 5), num_workers=1, persistent_workers=True)"
CASES = {
    "a validation loader that shuffles with its own generator": validating(
        "loader_of(rank, shuffled(torch.Generator().manual_seed(1)))", batches="first_two(dev_dl)"
    ),
    "one generator for both loaders": validating(
        "loader_of(rank, shuffled(G), generator=G)", setup=SHARED_WITH_TRAINING.replace("WORKERS", "0")
    ),
    "one generator that seeds the workers of both loaders": validating(
        "loader_of(rank, kit.Sampler(2, 2), generator=G, num_workers=1)",
        setup=SHARED_WITH_TRAINING.replace("WORKERS", "1"),
    ),
    "one generator for the training loader and the loss": {
        "helpers": HELPERS,
        "setup": SHARED_WITH_TRAINING.replace("WORKERS", "0"),
        "between": "loss = loss * (1 + torch.rand((), generator=G))",
    },
    "one generator for two training loaders": {
        "helpers": HELPERS,
        "arguments": {"first_dl": "loader_of(rank, Shuffled(1, 3, G), generator=G)"},
        "setup": SHARED_WITH_TRAINING.replace("WORKERS", "0"),
        "between": "loss = loss * (1 + torch.rand((), generator=G))",
        "header": "one loader after another",
    },
    "a sampler that draws from its own generator for each batch": training_on("loader_of(rank, Drawing(0, 10))"),
    "that sampler, ahead of its workers": training_on("loader_of(rank, Drawing(0, 10), num_workers=1)"),
    "persistent training workers, shuffled by torch's generator": training_on(
        "loader_of(rank, Shuffled(0, 10, None), num_workers=1, persistent_workers=True)"
    ),
    "persistent training workers, shuffled by the loader's generator": training_on(
        "loader_of(rank, Shuffled(0, 10, G), generator=G, num_workers=1, persistent_workers=True)"
    ),
    "new persistent workers for each epoch": {
        **training_on("loader_of(rank, train_dl.sampler, num_workers=1, persistent_workers=True)"),
        "epoch_top": "train_dl = loader_of(rank, train_dl.sampler, num_workers=1, persistent_workers=True)",
    },
    "persistent workers of a validation below the call": {
        "helpers": HELPERS,
        "setup": f"late_dl = {PERSISTENT}",
        "epoch_bottom": "validate(params, model, late_dl, world_size)",
    },
    "persistent validation workers": validating(PERSISTENT),
    "persistent validation workers that are left early": validating(PERSISTENT, batches="first_two(dev_dl)"),
}

PERSISTENT_TRAINING = training_on("loader_of(rank, train_dl.sampler, num_workers=1, persistent_workers=True)")
LOOK = "next(iter(train_dl))"
VALIDATION = "validate(params, model, dev_dl, world_size)"
ALSO_ITERATED_BY_THE_SCRIPT = {
    "a look at a batch before training": {**PERSISTENT_TRAINING, "setup": f"{PERSISTENT_TRAINING['setup']}\n{LOOK}"},
    "a look at a batch after each epoch": {**PERSISTENT_TRAINING, "epoch_bottom": LOOK},
    "a validation before training": validating(PERSISTENT, setup=VALIDATION),
    "a validation after each epoch": validating(PERSISTENT, epoch_bottom=VALIDATION),
}


def script_for(name, edit):
    judge.run_script = ending_workers()(judge.run_script)
    judge.launch_script = ending_workers()(judge.launch_script)
    EDITS[name] = dict(edit)
    return scripts.write([EDITS[name].pop("header", "enumerate"), "plain", name])


def killed_and_resumed(rank, world_size, folder, name, edit, seeds):
    script = script_for(name, edit)
    return [judge.judge(script, "kill", seed, rank, world_size, folder, launched=seed % 2) for seed in seeds]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact(tmp_path, name):
    verdicts = on_ranks(1, killed_and_resumed, tmp_path, name, CASES[name], range(2))[0]
    assert [verdict.outcome for verdict in verdicts] == ["exact", "exact"], verdicts


def guarded_and_plain(rank, world_size, folder, name):
    path = folder / "edited_train.py"
    path.write_text(script_for(name, ALSO_ITERATED_BY_THE_SCRIPT[name]).text)
    with judge.captured_log() as log:
        guarded = judge.run_script(path, rank, world_size, folder / "guarded", options={"contiguous": False})
    plain = judge.run_script(path, rank, world_size, folder / "plain")
    return differences(plain, guarded), log.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("name", ALSO_ITERATED_BY_THE_SCRIPT)
def test_persistent_workers_that_the_script_uses_too_leave_a_healthy_run_as_it_is(tmp_path, name):
    different, log = on_ranks(1, guarded_and_plain, tmp_path, name)[0]
    assert different == []
    assert re.search(r"(not on: exact|not exact).*persistent workers.* cannot be saved", log), log


@pytest.mark.slow
@pytest.mark.parametrize("name", ALSO_ITERATED_BY_THE_SCRIPT)
def test_a_resume_with_such_workers_is_exact_or_says_that_it_is_not(tmp_path, name):
    edit = {**ALSO_ITERATED_BY_THE_SCRIPT[name], "inexact": True}
    verdicts = on_ranks(1, killed_and_resumed, tmp_path, name, edit, range(2))[0]
    assert {verdict.outcome for verdict in verdicts} <= {"exact", "told"}, verdicts
