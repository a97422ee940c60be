import json
from pathlib import Path

import click

from safetrain.text import one_line, printable


@click.command()
@click.argument("paths", metavar="INCIDENT_DIR [RECIPE.yaml] | RECIPE.yaml BAD_MODEL BATCH", nargs=-1, type=Path)
@click.option("--device", metavar="cpu|cuda:N", help="Where to run. By default, the incident's own GPU if it is here.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--trust", is_flag=True, help="Let files from elsewhere run code.")
def command(paths: tuple[Path, ...], device: str | None, as_json: bool, trust: bool) -> None:
    """Run a failed step again, and say what caused it."""
    from safetrain.diagnose.replay.cases import replay

    result = replay(paths, device, trust=trust)
    if as_json:
        click.echo(json.dumps(result, indent=1))
        return
    click.echo(f"verdict: {result['verdict']}" + ("" if result["confident"] else " (the evidence is thin)"))
    for line in result["evidence"] + [f"but {doubt}" for doubt in result["doubts"]]:
        click.echo(f"  {one_line(line, 500)}")
    if result["magnitudes"]:
        click.echo("largest finite magnitudes that led up to it:")
    for each in result["magnitudes"]:
        mark = "" if each["finite"] else "  <- NaN or inf"
        click.echo(f"  {each['max_abs']:10.3g}  {each['dtype']:8}  {each['what']} of {one_line(each['module'])}{mark}")
    if result["traceback"]:
        click.echo(printable(result["traceback"].rstrip()))
    click.echo(result["next"])
