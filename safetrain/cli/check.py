"""`safetrain check`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from safetrain.backend import driver
from safetrain.cli import completion, recipes
from safetrain.errors import UsageError
from safetrain.policy.alarms import Alarm
from safetrain.text import count, one_line, printable

if TYPE_CHECKING:
    from safetrain.diagnose.check.corpus import Corpus
    from safetrain.diagnose.check.scan import Result


@click.command(context_settings=recipes.CONTEXT)
@click.argument(
    "words",
    metavar=f"{recipes.METAVAR} | CUTS.jsonl.gz... | SHAR_FOLDER...",
    nargs=-1,
    required=True,
    shell_complete=completion.paths,
)
@recipes.set_option
@click.option("--read", is_flag=True, help="Also read every feature file, or the audio of a cut that has none.")
@click.option(
    "--output",
    "-o",
    type=Path,
    metavar="FILE",
    shell_complete=completion.paths,
    help="Write the good cuts of one manifest to a new file.",
)
@click.option(
    "--bpe-model",
    type=Path,
    metavar="FILE",
    shell_complete=completion.paths,
    help="Count tokens with this SentencePiece model.",
)
@click.option(
    "--loss",
    type=click.Choice(["ctc", "transducer"]),
    help="Whose length rule applies. By default the recipe's, or ctc.",
)
@click.option("--subsampling", type=click.IntRange(1), help="The encoder's factor. By default the recipe's, or 4.")
@click.option(
    "--buffer-size", type=click.IntRange(1), help="Cuts that the sampler mixes. By default the recipe's, or 20000."
)
@click.option("--keep-outliers", is_flag=True, help="Do not count outliers as bad.")
@click.option("--examples", type=click.IntRange(1), default=10, show_default=True, help="Cuts shown for each reason.")
@click.option("--jobs", "-j", type=click.IntRange(1, 256), help="Processes. By default one for each core, up to 16.")
def command(
    words: tuple[str, ...],
    overrides: tuple[str, ...],
    read: bool,
    output: Path | None,
    bpe_model: Path | None,
    loss: str | None,
    subsampling: int | None,
    buffer_size: int | None,
    keep_outliers: bool,
    examples: int,
    jobs: int | None,
) -> None:
    """Find bad cuts, and flaws of the whole corpus. Exits 1 if there are any."""
    os.environ.update(driver.only(driver.CPU, {}))
    named, flags = recipes.split(words)
    targets = [Path(word) for word in named]
    for target in targets:
        if not (target.is_file() or target.is_dir()):
            raise UsageError(f"{target} is not a file or a folder")
    from tqdm import tqdm

    from safetrain.diagnose.check import corpus, scan, shar, whole

    # The paths are made absolute, since a recipe changes the working folder.
    if output is not None:
        output = output.absolute()
        scan.refuse_existing(output)
    if bpe_model is not None:
        bpe_model = bpe_model.absolute()

    if recipes.is_recipe(named[0]):
        paths, rules, roles = _corpus_of_recipe(targets, overrides, flags, bpe_model)
        noise = [path for path in paths if not corpus.is_speech(path)]
        paths = [path for path in paths if path not in noise]
        if output is None:
            paths += noise
    elif overrides:
        raise UsageError("--set needs a recipe")
    else:
        paths, rules, roles = _corpus_of_manifests(targets)
        noise = []
    if output is not None:
        _require_one_plain_manifest(paths)

    if bpe_model is not None:
        rules = corpus.with_bpe_model(rules, bpe_model)
    rules = corpus.with_usual_sizes(rules, paths[0])
    if loss is not None:
        rules = replace(rules, ctc=loss == "ctc")
    if subsampling is not None:
        rules = replace(rules, subsampling=subsampling)

    looks_for_files = read or (roles is not None and roles.reads_features)
    if roles is None:
        speech = [path for path in paths if path not in noise and not shar.fields_of(path)]
        roles = whole.by_names(speech, whole.LHOTSES_BUFFER)
    for stream in roles.training:
        stream.buffer = buffer_size or stream.buffer
    if looks_for_files and (moved := list(whole.moved(roles))):
        _show_flaws(moved)  # No cut is to blame, so none is listed.
        sys.exit(1)
    size = sum(path.stat().st_size for path in paths)
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=size, unit="B", unit_scale=True, delay=1, mininterval=interval, leave=False) as bar:
        jobs = jobs or min(os.cpu_count() or 1, 16)
        result = scan.scan(
            paths,
            rules,
            read=read,
            jobs=jobs,
            outliers=not keep_outliers,
            examples=examples,
            noise=noise,
            progress=bar.update,
        )
    _show(result)
    flaws = list(whole.flaws(roles, rules))
    _show_flaws(flaws)
    if scan.UNLOADABLE in result.reasons and output is None:
        click.echo("Training would stop at this. --output FILE.jsonl.gz writes a manifest that lhotse loads.")
    if rules.tokenize is None:
        click.echo("No tokenizer is known, so each word counted as one token. Give --bpe-model for the exact rules.")
    if not read:
        click.echo("The feature and audio files were not checked. Add --read to find damaged ones.")
    if output is not None:
        click.echo(f"Wrote {count(scan.write_cleaned(result, output), 'cut')} to {output}")
    sys.exit(1 if result.reasons or flaws else 0)


def _corpus_of_recipe(
    targets: list[Path], overrides: tuple[str, ...], flags: list[str], bpe_model: Path | None
) -> "Corpus":
    """Find a recipe's manifests, and change to its workdir, where their relative paths start."""
    from safetrain.diagnose.check import corpus
    from safetrain.launch.recipe_file import load_recipe

    if len(targets) > 1:
        raise UsageError("give one recipe, or any number of manifests")
    recipe = load_recipe(targets[0], overrides, flags)
    if bpe_model and b"--bpe-model" in recipe.script.read_bytes():  # The script has a flag of that name too.
        recipe.extra.extend(["--bpe-model", str(bpe_model)])
    found = corpus.of_recipe(recipe, _note)
    os.chdir(recipe.workdir)
    return found


def _corpus_of_manifests(targets: list[Path]) -> "Corpus":
    from safetrain.data.rules import Rules
    from safetrain.diagnose.check import corpus, shar

    paths: list[Path] = []
    for target in targets:
        paths += shar.manifests_in(target) if target.is_dir() else [target]
    return corpus.Corpus(paths, Rules())


def _require_one_plain_manifest(paths: list[Path]) -> None:
    from safetrain.diagnose.check import shar

    if any(map(shar.fields_of, paths)):
        raise UsageError("--output cannot clean a Shar shard, whose tar files must hold the same cuts as its manifest")
    if len(paths) > 1:
        names = ", ".join(map(str, paths))
        raise UsageError(f"--output would mix {len(paths)} manifests. Clean each by itself: {names}")


def _note(text: str) -> None:
    click.echo(f"safetrain: {one_line(text, 600)}", err=True)


def _show_flaws(flaws: list[Alarm]) -> None:
    for flaw in flaws:
        click.echo(f"{flaw.cause}: {printable(flaw)}\n")


def _show(result: "Result") -> None:
    from safetrain.data.rules import BY_NAME
    from safetrain.diagnose.check.scan import UNLOADABLE

    bad = sum(reason.cuts for rule, reason in result.reasons.items() if rule != UNLOADABLE)
    where = ", ".join(path.name for path in result.paths)
    click.echo(f"{count(result.cuts, 'cut')}, {result.seconds / 3600:.2f} hours, in {one_line(where, 400)}: {bad} bad")
    for rule, reason in sorted(result.reasons.items(), key=lambda item: -item[1].cuts):
        hours = "" if rule == UNLOADABLE else f", {reason.seconds / 3600:.3g} hours"
        click.echo(f"\n{rule}: {reason.cuts}{hours}")
        for example in reason.examples:
            cut = "" if example.cut_id is None else f"cut {one_line(example.cut_id)} "
            line = f", line {example.line}:" if example.line else ""
            click.echo(f"  {one_line(result.paths[example.file].name)}{line} {cut}{example.reason}")
        if reason.cuts > len(reason.examples):
            click.echo(f"  and {reason.cuts - len(reason.examples)} more")
        if rule in BY_NAME:
            click.echo(f"  {BY_NAME[rule].remedy}")
            click.echo(f"    cuts = {BY_NAME[rule].code}")
    click.echo()
