"""What a dataset changes as it makes batches is restored or named, and its settings are left alone."""

from types import SimpleNamespace

from safetrain.state.dataset_variables import DatasetVariables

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


def test_counts_come_back_wherever_they_live_and_a_new_setting_wins():
    first = Counting()
    first[SimpleNamespace()]
    saved = DatasetVariables(first, "dataset").capture()
    *counts, _ = first[SimpleNamespace()]
    second = Counting(language="de")
    DatasetVariables(second, "dataset").restore(saved)
    assert saved["not_kept"] == []
    assert second[SimpleNamespace()] == (*counts, "de")


def test_a_flag_is_not_restored_without_the_object_that_it_stands_for():
    first = Lazy()
    first[0]
    saved = DatasetVariables(first, "dataset").capture()
    second = Lazy()
    DatasetVariables(second, "dataset").restore(saved)
    assert saved["not_kept"] == ["table"]
    assert second[0] == 7
