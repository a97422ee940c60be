"""What a dataset changes as it makes batches is restored or named, and its settings are left alone."""

import importlib
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch

from safetrain.data.workers import LoaderWorkers
from safetrain.state import rng, sources

BATCHES = 0


def count_batch():
    global BATCHES
    BATCHES += 1
    return BATCHES


def make_counter():
    count = 0

    def counter():
        nonlocal count
        count += 1
        return count

    return counter


class Counting:
    made = 0

    def __init__(self, language="en"):
        self.set_language(language)
        self.stats = SimpleNamespace(cuts=0)
        self.transforms = [make_counter()]

    def set_language(self, language):
        self.language = language

    def __getitem__(self, cut):
        cut.language = self.language
        self.stats.cuts += 2
        type(self).made += 3
        return self.stats.cuts, self.made, self.transforms[0](), count_batch(), cut.language


class Lazy:
    def __init__(self):
        self.is_open = False

    def __getitem__(self, index):
        if not self.is_open:
            self.table = [7]
            self.is_open = True
        return self.table[index]


def watching(dataset):
    generators = rng.Generators(torch.device("cpu"))
    generators.watch("dataset", dataset)
    return generators


def test_counts_come_back_wherever_they_live_and_a_new_setting_wins():
    first = Counting()
    first[SimpleNamespace()]
    saved = watching(first).capture()
    *counts, _ = first[SimpleNamespace()]
    second = Counting(language="de")
    watching(second).restore(saved)
    assert not rng.variables_not_kept(saved)
    assert second[SimpleNamespace()] == (*counts, "de")


def test_a_flag_is_not_restored_without_the_object_that_it_stands_for():
    first = Lazy()
    first[0]
    saved = watching(first).capture()
    second = Lazy()
    watching(second).restore(saved)
    assert rng.variables_not_kept(saved) == {"table"}
    assert second[0] == 7


TOP = """\
import functools
import random
import numpy as np
import torch
import other_file
from lhotse.dataset import PerturbSpeed

COUNT = 0
LATE = None
RNG = random.Random(1)
NUMPY = np.random.default_rng(2)
SEEN = []
BY_LANGUAGE = {"en": {"seen": [0, 0]}}
BY_WORD = dict.fromkeys(range(5000), 0)
HISTOGRAM = np.zeros((50, 50))
TOTALS = torch.zeros(3)
WEIGHTS = {"mask": np.full(4, np.nan), "scale": torch.ones(2), "names": [["a"], ["b"]]}
WEIGHTS["texts"] = np.array(["a" * 50, "b"], dtype="T" if hasattr(np, "strings") else object)
TABLE = {"a": 1}
BY_SPEAKER = {speaker: random.Random(speaker) for speaker in range(200)}
globals().update({f"TABLE_{number}": [number] for number in range(200)})


class Room:
    def __init__(self, rng):
        self.rng = rng


ROOMS = tuple(Room(random.Random(seed)) for seed in range(200))
HALLS = [Room(RNG) for _ in range(200)]


class Shelf:
    def __init__(self):
        self.books = []


class Stats:
    cuts = 0
    history = []

    def add(self):
        self.cuts += 1
        return self.cuts


STATS = Stats()


class Base:
    def draw(self):
        self.drawn = getattr(self, "drawn", 0) + 1
        return self.drawn


def late():
    global LATE
    LATE = LATE or random.Random(3)
    return LATE.random()


def make_noter():
    notes = []
    return lambda: notes.append(1)


noter = make_noter()


def draw_from(rng=random.Random(6)):
    return rng.random()


def make_drawer(rng):
    def drawer():
        nonlocal rng
        rng = rng or random.Random(7)
        return rng.random()

    return drawer


class Halved(random.Random):
    def random(self):
        return super().random() / 2


UNSEEDED, SEEDED = make_drawer(None), make_drawer(random.Random(8))
DRAW = random.Random(9).random
ADD = Stats().add
PARTIAL = functools.partial(draw_from, random.Random(10))
SPEED = PerturbSpeed(1.1, 0.5, random.Random(11))


class Dataset(Base):
    made = 0

    def __init__(self):
        self.borrowed = None
        self.shelves = [Shelf(), Shelf()]
        self.level = 0
        self.choose = random.Random(12).random

    @staticmethod
    def static():
        global COUNT
        COUNT += 1
        return COUNT

    @classmethod
    def of_class(cls):
        cls.made += 1
        return cls.made

    @property
    def next_number(self):
        self.number = getattr(self, "number", 0) + 1
        return self.number

    def own_generator(self):
        if not hasattr(self, "rng"):
            self.rng = random.Random(4)
        return self.rng.random()

    def __getitem__(self, index):
"""
KEPT = {
    "a static method": "return self.static()",
    "a class method": "return self.of_class()",
    "a property": "return self.next_number",
    "a base class": "return super().draw()",
    "a global generator": "return RNG.random() + NUMPY.random() + TABLE['a']",
    "a generator among many globals": "return RNG.random(), " + ", ".join(f"TABLE_{n}" for n in range(200)),
    "a generator that many objects share": "return RNG.random() + HALLS[150].rng.random()",
    "a global generator that is also an attribute": "self.borrowed = RNG; return self.borrowed.random()",
    "a global generator that is borrowed once": (
        "self.borrowed = self.borrowed or RNG; return self.borrowed.random(), RNG.random()"
    ),
    "torch's own generator as an attribute": (
        "self.borrowed = self.borrowed or torch.default_generator; "
        "return float(torch.rand((), generator=self.borrowed)), float(torch.rand(()))"
    ),
    "NumPy's own generator as an attribute": (
        "self.borrowed = self.borrowed or np.random.mtrand._rand; return self.borrowed.rand(), np.random.rand()"
    ),
    "a generator that is a default argument": "return draw_from()",
    "two closures of one function": "return UNSEEDED(), SEEDED()",
    "a generator's method as a global": "return DRAW()",
    "a generator's method as an attribute": "return self.choose()",
    "an object's method as a global": "return ADD()",
    "a partial function as a global": "return PARTIAL()",
    "one of lhotse's transforms as a global": "return SPEED.random.random()",
    "a global generator made on first use": "return late()",
    "an attribute made on first use": "return self.own_generator()",
    "a counter beside data that is only read": (
        "return self.next_number, len(WEIGHTS['mask']), float(WEIGHTS['scale'].sum()), BY_WORD[3], self.level"
    ),
    "a generator that is made through another name": (
        "other = self; other.borrowed = other.borrowed or random.Random(1); return self.borrowed.random()"
    ),
    "a global object": "return STATS.add()",
    "a named class": "Stats.cuts += 1; return Stats.cuts",
    "another file's global": "other_file.count += 1; return other_file.count",
    "another file's function": "return other_file.draw()",
}
NOT_KEPT = {
    "SEEN": "SEEN.append(index)",
    "BY_LANGUAGE": "BY_LANGUAGE['en']['seen'][1] += 1",
    "BY_WORD": "BY_WORD[4321] += 1",
    "HISTOGRAM": "HISTOGRAM[40, 2] += 1",
    "TOTALS": "TOTALS[2] += 1",
    "Dataset.level": "other = self; other.level = self.level + 1",
    "Stats.history": "STATS.history.append(index)",
    "notes": "noter()",
    "BY_SPEAKER": "BY_SPEAKER[150].random()",
    "ROOMS": "ROOMS[150].rng.random()",
    "borrowed": "self.borrowed = self.borrowed or Halved(1)",
}
OTHER_FILE = "import random\ncount = 0\nRNG = random.Random(5)\n\ndef draw():\n    return RNG.random()\n"


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Gives a function that imports a dataset's module anew, as a resumed process does."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "other_file.py").write_text(OTHER_FILE)

    def forget():
        for name in ("their_data", "other_file"):
            sys.modules.pop(name, None)

    def start(line):
        (tmp_path / "their_data.py").write_text(f"{TOP}        {line}\n")
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("their_data").Dataset()

    yield start
    forget()


@pytest.mark.parametrize("is_later_epoch", [False, True])
@pytest.mark.parametrize("way", KEPT)
def test_the_next_batch_after_a_resume_is_the_uninterrupted_one(new_process, way, is_later_epoch):
    first = new_process(KEPT[way])
    generators = watching(first)
    earlier = first[0]
    generators.after_batch()
    if is_later_epoch:
        generators.watch("dataset", first)
    saved = pickle.dumps(generators.capture())
    expected = first[1]

    second = new_process(KEPT[way])
    watching(second).restore(pickle.loads(saved))
    assert second[1] == expected != earlier
    assert not generators.variables_not_kept("dataset")


@pytest.mark.parametrize("name", NOT_KEPT)
def test_a_change_that_cannot_be_kept_is_named(new_process, name):
    dataset = new_process(NOT_KEPT[name])
    generators = watching(dataset)
    dataset[0]
    generators.after_batch()
    assert generators.variables_not_kept("dataset") == {name}


def test_a_change_in_one_of_several_objects_of_a_class_is_named(new_process):
    dataset = new_process("self.shelves[0].books.append(index)")
    generators = watching(dataset)
    dataset[0]
    generators.after_batch()
    assert generators.variables_not_kept("dataset") == {"Dataset.shelves", "Shelf.books"}


def test_a_generator_is_not_made_without_the_object_that_is_made_with_it(new_process):
    line = (
        "if not self.borrowed: self.borrowed = random.Random(0); self.table = [7]\n"
        "        return self.table[0], RNG.random()"
    )
    first = new_process(line)
    generators = watching(first)
    first[0]
    saved = generators.capture()
    expected = first[1]

    second = new_process(line)
    watching(second).restore(saved)
    assert second[1] == expected
    assert rng.variables_not_kept(saved) == {"table"}


def test_a_generator_that_is_made_on_first_use_is_kept_beside_a_cache(new_process):
    line = "SEEN.append(index); return self.own_generator()"
    first = new_process(line)
    generators = watching(first)
    first[0]
    generators.after_batch()

    second = new_process(line)
    watching(second).restore(generators.capture())
    assert second[1] == first[1]


def test_a_counter_is_kept_beside_generators_that_are_not(new_process):
    line = "return self.next_number, len(BY_SPEAKER)"
    first = new_process(line)
    generators = watching(first)
    first[0]
    generators.after_batch()

    second = new_process(line)
    watching(second).restore(generators.capture())
    assert second[1] == (2, 200)
    assert generators.variables_not_kept("dataset") == {"BY_SPEAKER"}


def test_the_installed_package_of_the_training_loop_is_the_users_also_in_a_spawned_worker(new_process, monkeypatch):
    monkeypatch.setattr(sources, "is_installed", lambda file: True)
    monkeypatch.setattr(sources, "training_packages", set())
    first = new_process(KEPT["a property"])
    assert not sources.is_own("their_data")
    sources.note_training_function(sys.modules["their_data"].late)
    sent = pickle.dumps(LoaderWorkers(first, launched=False))
    generators = watching(first)
    first[0]

    sources.training_packages.clear()
    worker = pickle.loads(sent)
    worker.restore({"rng": generators.capture()})
    assert worker._dataset[1] == 2
