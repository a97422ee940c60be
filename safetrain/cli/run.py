"""`safetrain run`."""

from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from safetrain.cli import completion, recipes


class _RunCommand(click.Command):
    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Offer safetrain's options only before the recipe, since what follows it goes to the script."""
        if isinstance(ctx.params.get("target"), Path):
            return []
        return super().shell_complete(ctx, incomplete)


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False, "ignore_unknown_options": False})
@recipes.set_option
@click.option("--fresh", is_flag=True, help="Set the old run aside, and start over.")
@click.option(
    "--resume-from",
    type=Path,
    metavar="FILE",
    shell_complete=completion.paths,
    help="A resume point, or icefall's checkpoint or bad model.",
)
@click.option("--trust", is_flag=True, help="Let a checkpoint run code while it is loaded.")
@click.option("--nnodes", type=click.IntRange(1), default=1, help="Machines in the run.")
@click.option("--nproc-per-node", "--nproc_per_node", type=click.IntRange(1), help="Ranks on each machine.")
@click.option(
    "--node-rank", "--node_rank", type=click.IntRange(0), help="This machine's rank, for a static rendezvous."
)
@click.option("--rdzv-endpoint", "--rdzv_endpoint", metavar="HOST:PORT", help="Where the machines meet.")
@click.option("--rdzv-backend", "--rdzv_backend", type=click.Choice(["c10d", "static"]), help="How they meet.")
@click.option("--rdzv-id", "--rdzv_id", default="safetrain", help="A name that the machines of one run share.")
@click.option(
    "--local-addr", "--local_addr", metavar="HOST", help="This machine's address, if its name does not resolve."
)
@click.argument("target", metavar="RECIPE.yaml|SCRIPT.py", type=Path, shell_complete=completion.paths)
@click.argument(
    "script_args", metavar="[SCRIPT ARGUMENTS]", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.paths
)
def command(
    overrides: tuple[str, ...],
    fresh: bool,
    resume_from: Path | None,
    trust: bool,
    target: Path,
    script_args: tuple[str, ...],
    **cluster_options: Any,
) -> None:
    """Train under the guard, or resume.

    Options go before the recipe. What follows it goes to the script.
    """
    from safetrain.commands import Invocation, holds_secret
    from safetrain.diagnose.doctor import environment
    from safetrain.launch import launcher, terminal
    from safetrain.launch.cluster import Cluster
    from safetrain.launch.recipe_file import load_recipe

    terminal.ignore_failed_writes()
    extra = script_args[1:] if script_args[:1] == ("--",) else script_args
    recipe = load_recipe(target, overrides, extra)
    for finding in environment.quick_checks(recipe):
        terminal.say(f"{finding.text} {finding.remedy}")
    cluster = Cluster(**cluster_options)
    shown_overrides = [override for override in overrides if not holds_secret(override)]
    options = ["--trust", *cluster.options()] if trust else cluster.options()
    invocation = Invocation(str(target), list(extra), shown_overrides, options)
    launcher.launch(recipe, launcher.Options(invocation, resume_from, trust, cluster, fresh))
