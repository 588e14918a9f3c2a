"""`flashlab bench`."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

import click
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from flashlab import __version__
from flashlab.bench import benchmark
from flashlab.bench.report import report
from flashlab.measure.results import FLASHLAB, LESSON, PEERS, PORTABLE, Results, save
from flashlab.staging import check_writable


@click.command()
@click.option(
    "--out",
    metavar="PREFIX",
    default="flashlab-bench",
    show_default=True,
    help="Write PREFIX.json and PREFIX.png. A run that is cut short leaves PREFIX.partial.json.",
)
@click.option("--force", is_flag=True, help="Replace those files if they exist.")
@click.option("--cpu", is_flag=True, help="Measure the CPU even if there is a GPU.")
@click.option(
    "--commit",
    metavar="HASH",
    help="The commit to record, for a copy with no .git. Add -dirty if the code differs from it.",
)
def bench(out: str, force: bool, cpu: bool, commit: str | None) -> None:
    """Check and time attention on this machine.

    Compares flashlab with naive attention and torch's kernels, in a minute on a CPU. A GPU also
    gets FlexAttention, FlashAttention-4 if it is installed, the attention of today's models,
    decoding and lesson 15's ladder. That takes a few minutes once everything has compiled, and
    much longer the first time.
    Exits with 1 if one of flashlab's own results is wrong.
    """
    from flashlab.viz.speed import speed  # matplotlib is slow to load

    if commit is not None and not re.fullmatch(r"[0-9a-fA-F]{7,64}(-dirty)?", commit):
        raise click.BadParameter(f"{commit!r} is not a commit's hash", param_hint="--commit")
    data, plot, partial = _outputs(out, force)

    def labelled(results: Results) -> Results:
        results = replace(results, versions={"flashlab": __version__, **results.versions})
        if commit is None:
            return results
        clean = commit.removesuffix("-dirty")
        return replace(results, commit=clean, dirty=clean != commit)

    def keep(so_far: Results) -> None:
        with contextlib.suppress(OSError):  # the last write says what is wrong, after the report
            save(labelled(so_far), partial, overwrite=True)

    console = Console(highlight=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as bar:
        task = bar.add_task("starting", total=None)

        def show(done: int, total: int, doing: str) -> None:
            bar.update(task, completed=done, total=total, description=doing)
            if not bar.console.is_terminal:  # where the bar is drawn only at the end
                click.echo(f"{done}/{total} {doing}", err=True)

        device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
        results = labelled(benchmark.run(device, progress=show, keep=keep))
    for part in report(results):
        console.print(part)
    try:
        save(results, data, overwrite=force)
        with plot.open("wb" if force else "xb") as file:
            file.write(speed(results, "both").png())
        partial.unlink(missing_ok=True)
    except OSError as error:
        raise click.ClickException(f"The results could not be written: {error}") from None
    click.echo(f"Wrote {data} and {plot}")
    ours = [row.status for row in results.rows if row.contender in (FLASHLAB, PORTABLE, LESSON)]
    ours += [timing.status for timing in results.timings if timing.contender not in PEERS]
    if {"wrong", "failed"} & set(ours):
        raise click.ClickException("flashlab's own attention was wrong or failed; see above.")


def _outputs(prefix: str, force: bool) -> tuple[Path, Path, Path]:
    """The files to write, once it is clear that they can be."""
    if os.path.basename(prefix) in ("", ".", ".."):
        example = os.path.join(prefix, "run")
        raise click.BadParameter(f"it needs a file name, as in {example}", param_hint="--out")
    suffixes = ".json", ".png", ".partial.json"
    data, plot, partial = (Path(prefix.removesuffix(".json") + suffix) for suffix in suffixes)
    try:
        check_writable(data.parent)
        for path in data, plot, partial:
            if path.is_symlink() or path.exists():
                if not force:
                    raise click.ClickException(
                        f"{path} exists. Name another with --out, or replace it with --force."
                    )
                path.open("ab").close()
    except OSError as error:
        raise click.ClickException(f"Cannot write {data} and {plot}: {error.strerror}") from None
    return data, plot, partial
