"""`safetrain report`."""

import json
import tracemalloc
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from safetrain.cli import main
from safetrain.diagnose.report import summary
from safetrain.records import metrics
from tests import toy
from tests.helpers import train_toy

HOSTILE = '</title></pre><script>alert(1)</script><img src=x onerror="y">\x1b[2J'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def run(*words):
    result = CliRunner().invoke(main, ["report", *map(str, words)], catch_exceptions=False)
    return result.exit_code, result.output


def test_hostile_text_is_escaped_and_half_written_lines_are_ignored(tmp_path):
    faults = [{"kind": "nan_input", "batch": 2}, {"kind": "model:oom", "batch": 4}, {"kind": "poison", "batch": 13}]
    train_toy(0, 1, tmp_path, {"checkpoint": {"every_steps": 5}}, faults=faults, batches=30)
    event = {"kind": "skip", "step": 9, "cause": HOSTILE, "message": HOSTILE, "device": HOSTILE, "incident": HOSTILE}
    event["culprits"] = [{"id": HOSTILE, "reason": HOSTILE}]
    with open(tmp_path / "safetrain/events.jsonl", "a") as file:
        file.write(json.dumps(event) + '\n{"version": 1, "kind": "sk')
    with open(tmp_path / "safetrain/metrics.csv", "a") as file:
        file.write("77,1,17\n78,1")
    code, output = run(tmp_path, "--html", tmp_path / "page.html")
    assert code == 0 and "\x1b" not in output
    for words in (
        "3 skipped steps, 1 rollback",
        toy.cut_id(0, 1, 2),
        "skip: oom (1)",
        "Make the batches smaller",
        "step 25, epoch 1",
    ):
        assert words in output
    page = Page(tmp_path / "page.html")
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "a"} and "<script>alert(1)" in page.text
    classes = [attributes.get("class") for _, attributes in page.tags]
    assert (classes.count("mark skip"), classes.count("mark rollback")) == (9, 3)  # on each of three charts


def write_run(folder, rows, happened=()):
    (folder / "safetrain").mkdir()
    lines = (f"{step},1,{time:.3f},1.0000,0.5,2,nan\n" for step, time in rows)
    (folder / "safetrain/metrics.csv").write_text(metrics.HEADER + "".join(lines))
    (folder / "safetrain/events.jsonl").write_text(
        "".join(json.dumps({"kind": k, "time": t, "step": 1}) + "\n" for k, t in happened)
    )


@pytest.mark.parametrize(("before", "share"), [("restart", "40.0% of 10 s"), ("preempt", "80.0% of 5 s")])
def test_useful_time_leaves_out_lost_steps_and_counts_no_time_in_the_queue(tmp_path, before, share):
    write_run(tmp_path, [(1, 101), (2, 102), (3, 103), (3, 109), (4, 110)], [(before, 104), ("resume", 107)])
    assert dict(summary.build(tmp_path).headline)["Useful training"] == share


def test_the_page_does_not_grow_with_the_run(tmp_path):
    write_run(tmp_path, ((step, step) for step in range(1, 100_000)))
    assert run(tmp_path, "--html", tmp_path / "page.html")[0] == 0
    assert (tmp_path / "page.html").stat().st_size < 100_000


def test_lost_time_is_charged_to_the_fault_that_caused_it(tmp_path):
    rows = [(1, 101), (2, 105), (3, 106), (4, 107), (3, 118), (4, 119), (5, 120), (4, 123)]
    write_run(tmp_path, rows, [("skip", 103), ("restart", 109), ("resume", 116), ("rollback", 121)])
    lost = {kind: time.split(",")[0] for kind, time in summary.build(tmp_path).lost}
    assert lost == {"restarts": "12 s", "rollbacks": "4 s", "skipped steps": "3 s"}


@pytest.mark.slow
def test_memory_and_the_page_do_not_grow_with_the_events(tmp_path):
    def measured(number):
        (folder := tmp_path / str(number)).mkdir()
        write_run(folder, [(1, 1), (number, number)])
        with open(folder / "safetrain/events.jsonl", "w") as file:
            for step in range(number):
                event = {"kind": "skip", "step": step, "time": step, "message": "m" * 300, "cut_ids": ["c" * 40] * 60}
                file.write(json.dumps({**event, "culprits": [{"id": f"cut-{step}", "reason": "is bad"}]}) + "\n")
        tracemalloc.start()
        assert run(folder, "--html", folder / "page.html")[0] == 0
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, (folder / "page.html").stat().st_size

    (memory, page), (more_memory, larger_page) = measured(7000), measured(21_000)
    assert more_memory < 1.4 * memory and larger_page < 1.3 * page < 500_000


def test_a_folder_without_a_run_is_a_usage_error(tmp_path):
    code, output = run(tmp_path)
    assert code == 2 and "holds no safetrain run" in output
