"""The commands and their options. What does the work is imported on use, so that ``--help`` is quick."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from jbayes.cli._output import as_json, printable, show
from jbayes.errors import JbayesError

# Typer takes this class from Click or from its own copy of Click, by version, and exports only the subclass.
_UsageError = typer.BadParameter.__mro__[1]

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _commands(context: typer.Context) -> None:
    """Bayesian regression on a table."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@app.command()
def fit(
    file: Annotated[str, Argument(metavar="FILE", help="A local CSV, TSV or Parquet file.")],
    formulas: Annotated[list[str], Argument(metavar="FORMULA...", help="Formulas for one response, each in quotes.")],
    crosscheck: Annotated[bool, Option("--crosscheck", help="Compare the draws with NumPyro's NUTS.")] = False,
    json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The seed of the random draws.")] = 0,
    sep: Annotated[
        str | None, Option(metavar="CHAR", help="The field separator, or 'tab'. Found if not given.")
    ] = None,
    decimal: Annotated[str | None, Option(metavar="CHAR", help="The decimal mark, '.' or ','.")] = None,
    skip: Annotated[int, Option(min=0, metavar="N", help="The number of lines above the header.")] = 0,
    encoding: Annotated[str, Option(metavar="NAME", help="The text encoding, such as cp1252.")] = "utf-8",
) -> None:
    """Rank formulas by their evidence, and sample the best one's posterior.

    \b
    Example:
      jbayes fit penguins.csv 'body_mass_g ~ 1' 'body_mass_g ~ species + sex'
    """
    from jbayes.cli._report import fit_report
    from jbayes.interop._tables import read_table

    for formula in formulas:
        if "~" not in formula:
            _fail(f"{formula!r} has no ~. Put each whole formula in quotes, as in 'y ~ x + z'.", 2)
    table = read_table(Path(file), sep=sep, decimal=decimal, skip=skip, encoding=encoding)
    report = fit_report(file, table, formulas, seed, crosscheck)
    if json:
        typer.echo(as_json(report))
    else:
        show(report)


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"jbayes: {printable(message)}", err=True)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command on ``arguments``, or on those of the process, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(arguments, prog_name="jbayes", standalone_mode=False, windows_expand_args=False)
    except JbayesError as error:
        _fail(str(error), 1)
    except _UsageError as error:  # type: ignore[misc]
        _fail(f"{error.format_message()} See --help.", 2)
    sys.exit(status or 0)
