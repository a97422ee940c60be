"""`safetrain check` on manifests."""

import contextlib
import gzip
import json

import pytest
from click.testing import CliRunner
from lhotse import RecordingSet, load_manifest, load_manifest_lazy
from lhotse.testing.dummies import dummy_recording

from safetrain.cli import main
from safetrain.demo import corpus, train
from safetrain.diagnose.check import manifests
from tests.helpers import cli


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    cuts = corpus.make_cuts(tmp_path_factory.mktemp("data"), "cut", 40, corpus.synthetic)
    cuts[1].supervisions[0].text = "语音 الصوت\u2028 \x1b[31m"
    return [json.dumps(cut.to_dict(), ensure_ascii=False) for cut in cuts]


def check(*words):
    result = CliRunner().invoke(main, ["check", *map(str, words)], catch_exceptions=False)
    return result.exit_code, result.output


def changed(line, text=None, **fields):
    cut = {**json.loads(line), **fields}
    for supervision in cut["supervisions"]:
        supervision.update(duration=cut["duration"], text=supervision["text"] if text is None else text)
    cut["features"].update(duration=cut["duration"], num_frames=round(100 * cut["duration"]))
    return json.dumps(cut)


@pytest.mark.parametrize(
    ("name", "start", "separator", "flaw"),
    [
        ("cuts.jsonl", "", "\r\n", None),
        ("cuts.jsonl.gz", "", "\n", None),
        ("cuts.jsonl.gz", "\ufeff", "\n", "line 1: starts with a byte-order mark"),
        ("cuts.jsonl", "", "\r\n\r\n", "line 2: is blank"),
        ("gzipped.jsonl", "", "\n", "is not named *.jsonl.gz"),
    ],
)
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_manifest_is_clean_only_if_lhotse_loads_it(tmp_path, lines, name, start, separator, flaw, jobs):
    data = (start + separator.join(lines) + separator).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    code, output = check("--read", "-j", jobs, tmp_path / name, "-o", tmp_path / "clean.jsonl.gz")
    assert output.startswith("40 cuts, 0.02 hours") and ": 0 bad" in output
    assert (code, "lhotse cannot load" in output) == (bool(flaw), bool(flaw)) and (flaw or "") in output
    with pytest.raises(ValueError) if flaw else contextlib.nullcontext():
        assert len(list(load_manifest_lazy(tmp_path / name))) == 40
    assert len(list(load_manifest_lazy(tmp_path / "clean.jsonl.gz"))) == 40


def test_each_reason_is_counted_with_its_line_and_the_rest_is_written(tmp_path, lines):
    bad = {
        3: (lines[2][:50], "broken line"),
        5: ("[1]", "broken line"),
        7: (json.dumps(dummy_recording(0).to_dict()), "broken line"),
        9: (changed(lines[8], text=" ", id="\x1b[2Jevil"), "empty text"),
        11: (changed(lines[10], duration=0.05), "no frames"),
        13: (changed(lines[12], text="A " * 500), "too many tokens"),
        15: (changed(lines[14], supervisions=[]), "no supervision"),
        17: (changed(lines[16], duration=60.0, text="ONE TWO " * 60), "duration outlier"),
        19: (changed(lines[18], text="X" * 900), "dense text outlier"),
        21: (changed(lines[20], channel=3), "invalid"),
    }
    dirty = [bad[number][0] if number in bad else line for number, line in enumerate(lines, 1)]
    (tmp_path / "cuts.jsonl").write_bytes("\n".join(dirty).encode() + b"\n\xff\xfe\n")
    code, output = check(tmp_path / "cuts.jsonl", "-o", tmp_path / "clean.jsonl.gz")
    assert code == 1 and "\x1b" not in output and "\\x1b[2Jevil" in output
    sections = {part.split(":")[0]: part for part in output.split("\n\n")}
    for number, (_, rule) in {**bad, 41: (None, "broken line")}.items():
        assert f"line {number}:" in sections[rule]
    assert "duration outlier: 1, 0.0167 hours" in output
    assert [cut.id for cut in load_manifest(tmp_path / "clean.jsonl.gz")] == [
        f"cut-{n - 1:05d}" for n in range(1, 41) if n not in bad
    ]
    assert "outlier" not in check(tmp_path / "cuts.jsonl", "--keep-outliers")[1]


@pytest.mark.parametrize(("name", "value"), [("start", float("inf")), ("start", None), ("duration", "1.5")])
def test_a_time_that_is_no_finite_number_is_named(tmp_path, lines, name, value):
    first = json.dumps({**json.loads(lines[0]), name: value})
    (tmp_path / "cuts.jsonl").write_text("\n".join([first, *lines[1:]]), encoding="utf-8")
    code, output = check("--read", tmp_path / "cuts.jsonl")
    assert code == 1 and ": 1 bad" in output and f"line 1: cut cut-00000 has the {name} {json.dumps(value)}," in output


def test_a_truncated_gzip_is_reported_and_what_it_holds_is_checked(tmp_path, lines):
    (tmp_path / "cuts.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode())[:-200])
    code, output = check(tmp_path / "cuts.jsonl.gz")
    assert code == 1 and "cut short" in output and 20 < int(output.split()[0]) < 40


def test_line_numbers_run_on_across_chunks(tmp_path, lines):
    (tmp_path / "cuts.jsonl").write_text("\n\n".join(lines), encoding="utf-8")
    found = [pair for chunk in manifests.chunks(tmp_path / "cuts.jsonl", 700) for pair in chunk.lines()]
    assert found == [(1 + 2 * number, line.encode()) for number, line in enumerate(lines)]


def test_bad_usage_is_exit_2_and_overwrites_nothing(tmp_path, lines):
    manifest = tmp_path / "cuts.jsonl"
    manifest.write_text("\n".join(lines), encoding="utf-8")
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "wide.jsonl").write_text(lines[0], encoding="utf-16")
    cases = {
        "exists": [manifest, "-o", manifest],
        "is not a file": [tmp_path / "absent"],
        "no cut": [tmp_path / "empty.jsonl"],
    }
    for words, arguments in {**cases, "UTF-16": [tmp_path / "wide.jsonl"]}.items():
        code, output = check(*arguments)
        assert code == 2 and words in output
    assert manifest.read_text(encoding="utf-8") == "\n".join(lines)


@pytest.mark.parametrize("name", ["cuts.json", "cuts.json.gz", "cuts.yaml", "cuts.yaml.gz"])
def test_each_format_that_lhotse_reads_gives_the_same_result(tmp_path, lines, name):
    (tmp_path / "cuts.jsonl").write_text("\n".join([*lines[:8], changed(lines[8], text=" ")]), encoding="utf-8")
    load_manifest(tmp_path / "cuts.jsonl").to_file(tmp_path / name)
    code, output = check("--read", tmp_path / name, "-o", tmp_path / "clean.jsonl")
    assert code == 1 and output.startswith("9 cuts") and ": 1 bad" in output and "line 9: cut cut-00008" in output
    assert len(load_manifest(tmp_path / "clean.jsonl")) == 8


def test_a_manifest_of_recordings_is_named_for_what_it_is(tmp_path):
    RecordingSet.from_recordings([dummy_recording(0)]).to_file(tmp_path / "audio.json")
    code, output = check(tmp_path / "audio.json")
    assert code == 2 and "it holds a Recording, not a cut" in output


def test_a_recipe_is_known_in_any_letter_case(tmp_path):
    corpus.prepare(tmp_path, size=12)
    (tmp_path / "recipe.YAML").write_text(f"script: {train.__file__}\nargs: {{manifest-dir: ., exp-dir: exp}}")
    assert "15 cuts" in cli("check", tmp_path / "recipe.YAML").output
