import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from safetrain.backend import driver
from safetrain.cli import recipes
from safetrain.errors import UsageError
from safetrain.policy.alarms import Alarm
from safetrain.text import count, one_line, printable

if TYPE_CHECKING:
    from safetrain.diagnose.check.scan import Result


@click.command(context_settings=recipes.CONTEXT)
@click.argument(
    "words",
    metavar=f"{recipes.METAVAR} | CUTS.jsonl.gz... | SHAR_FOLDER...",
    nargs=-1,
    required=True,
)
@recipes.set_option
@click.option("--read", is_flag=True, help="Also read every feature file, or the audio of a cut that has none.")
@click.option("--output", "-o", type=Path, metavar="FILE", help="Write the good cuts of one manifest to a new file.")
@click.option("--bpe-model", type=Path, metavar="FILE", help="Count tokens with this SentencePiece model.")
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
    is_recipe, targets = recipes.is_recipe(named[0]), list(map(Path, named))
    if missing := [target for target in targets if not (target.is_file() or target.is_dir())]:
        raise UsageError(f"{missing[0]} is not a file or a folder")
    from tqdm import tqdm

    from safetrain.data.rules import Rules
    from safetrain.diagnose.check import corpus, scan, shar, whole
    from safetrain.launch.recipe_file import load_recipe

    if output is not None:
        scan.refuse_existing(output := output.absolute())
    bpe_model, noise = bpe_model and bpe_model.absolute(), []
    paths, rules = (
        [path for each in targets for path in (shar.manifests_in(each) if each.is_dir() else [each])],
        Rules(),
    )
    roles = None
    if overrides and not is_recipe:
        raise UsageError("--set needs a recipe")
    if is_recipe:
        if named[1:]:
            raise UsageError("give one recipe, or any number of manifests")
        recipe = load_recipe(targets[0], overrides, flags)
        if bpe_model and b"--bpe-model" in recipe.script.read_bytes():  # the script has a flag of that name too
            recipe.extra.extend(["--bpe-model", str(bpe_model)])
        paths, rules, roles = corpus.of_recipe(recipe, _note)
        paths.sort(key=lambda path: not corpus.is_speech(path))
        noise = [path for path in paths if not corpus.is_speech(path)]
        paths = paths if output is None else [path for path in paths if path not in noise]
        os.chdir(recipe.workdir)  # where the manifests' relative paths start
    if output is not None and any(map(shar.fields_of, paths)):
        raise UsageError("--output cannot clean a Shar shard, whose tar files must hold the same cuts as its manifest")
    if output is not None and len(paths) > 1:
        raise UsageError(
            f"--output would mix {len(paths)} manifests. Clean each by itself: {', '.join(map(str, paths))}"
        )
    rules = replace(
        corpus.with_usual_sizes(corpus.with_bpe_model(rules, bpe_model) if bpe_model else rules, paths[0]),
        ctc=rules.ctc if loss is None else loss == "ctc",
        subsampling=subsampling or rules.subsampling,
    )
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
        click.echo(f"\n{rule}: {reason.cuts}" + (f", {reason.seconds / 3600:.3g} hours" * (rule != UNLOADABLE)))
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
