"""The commands and their options. What does the work is imported on use, so that ``--help`` is quick."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import jax
import typer
from typer import Argument, Option

from jbayes import storage
from jbayes.cli import _help
from jbayes.cli._csv import coefficients_csv, group_effects_csv, predictions_csv
from jbayes.cli._output import as_json, printable, show
from jbayes.errors import JbayesError, ModelError
from jbayes.interop import FAMILIES, checked_link
from jbayes.regression import Noise, Prior

# Typer takes this class from Click or from its own copy of Click, by version, and exports only the subclass.
_UsageError = typer.BadParameter.__mro__[1]

# The exit statuses besides 0.
_BAD_INPUT, _BAD_USAGE, _UNTRUSTWORTHY = 1, 2, 3
# What may name a column in a formula: anything in backticks, or a word that is no number, text or function.
_NAME = re.compile(r"""`([^`]+)`|"[^"]*"|'[^']*'|[\w.]+\s*\(|[\d.]+(?![\w.])|([\w.]+)""")

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _commands(context: typer.Context) -> None:
    """Bayesian regressions and multilevel models of a table."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


_File = Annotated[str, Argument(metavar="FILE", help="A local CSV, TSV, Parquet or xlsx file.")]
_Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
_Sep = Annotated[
    str | None,
    Option(
        metavar="CHAR",
        help="The field separator, or 'tab'. By default a tab for .tsv, or else the one of , ; | and tab that fits.",
    ),
]
_Decimal = Annotated[str | None, Option(metavar="CHAR", help="The decimal mark, '.' or ','. Found if not given.")]
_Skip = Annotated[
    int, Option(min=0, metavar="N", help="The number of lines to pass over at the top, empty ones included.")
]
_Encoding = Annotated[str | None, Option(metavar="NAME", help="Any that Python knows, if not Unicode or Windows-1252.")]
_Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook that has several.")]


@app.command(epilog=_help.FIT)
def fit(
    file: _File,
    formulas: Annotated[list[str], Argument(metavar="FORMULA...", help="Formulas for one response, each in quotes.")],
    family: Annotated[str, Option(metavar="NAME", help=f"The response's family: {', '.join(FAMILIES)}.")] = "gaussian",
    link: Annotated[str | None, Option(metavar="NAME", help="The link, if not the family's default.")] = None,
    noise: Annotated[Noise, Option(help="The distribution of the noise.")] = "gaussian",
    prior: Annotated[Prior, Option(help="The prior on the coefficients.")] = "gaussian",
    priors: Annotated[
        Literal["independent"] | None,
        Option(help="'independent' shrinks each column on its own, as jb.regression.integrate does."),
    ] = None,
    by: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Fit each group of this column on its own. Groups of like size run as one batch, and under "
            "Gaussian noise and weights their draws are exact and independent.",
        ),
    ] = None,
    crosscheck: Annotated[
        bool,
        Option(
            "--crosscheck",
            help="Compare the mean, sd and three quantiles of each parameter with NumPyro's NUTS, in up to four "
            "groups. It agrees, disagrees or is inconclusive.",
        ),
    ] = False,
    plot: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Draw the fit and its coefficients in a .png, .svg or .pdf file. It needs the extra 'plot'.",
        ),
    ] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the best fit, for jbayes predict.")] = None,
    coefficients: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write the best fit's summary as CSV: any label of --by, the term, and the figures of a summary "
            "in the JSON.",
        ),
    ] = None,
    group_effects: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write its group effects likewise, with the group and the level before the term."),
    ] = None,
    json: _Json = False,
    seed: Annotated[
        int,
        Option(
            min=0,
            max=2**32 - 1,
            metavar="N",
            help="The seed of the draws, by default 0. Under Gaussian noise and weights, a linear regression's "
            "rank does not depend on it.",
        ),
    ] = 0,
    progress: Annotated[bool | None, Option(help="Name each step on stderr. By default on a terminal.")] = None,
    sep: _Sep = None,
    decimal: _Decimal = None,
    skip: _Skip = 0,
    encoding: _Encoding = None,
    sheet: _Sheet = None,
) -> None:
    """Rank formulas by their evidence, and sample the best one's posterior.

    \b
    Example:
      jbayes fit penguins.csv 'body_mass_g ~ 1' 'body_mass_g ~ species + sex'
      jbayes fit herds.csv 'cbind(ill, size - ill) ~ age + (1 | herd)' --family binomial

    The exit status is 3 if a result is printed but cannot be trusted.
    """
    from jbayes._tables import read_table
    from jbayes.cli._entries import Options
    from jbayes.cli._figure import draw, require_drawable
    from jbayes.cli._report import distrust, fit_report
    from jbayes.interop.formula import split

    for formula in formulas:
        if "~" not in formula:
            _fail(f"{formula!r} has no ~. Put each whole formula in quotes, as in 'y ~ x + z'.", _BAD_USAGE)
    try:
        checked_link(family, link)
    except ModelError as error:
        _fail(str(error), _BAD_USAGE)
    if group_effects is not None and not any(split(formula).groups for formula in formulas):
        _fail("--group-effects needs a formula with a group term, such as (1 | g).", _BAD_USAGE)
    outputs = {"--plot": plot, "--save": save, "--coefficients": coefficients, "--group-effects": group_effects}
    _check_outputs(outputs, file)
    if plot is not None:
        require_drawable(plot)

    def step(text: str) -> None:
        if sys.stderr.isatty() if progress is None else progress:
            typer.echo(f"{printable(text)} ...", err=True)

    step(f"Reading {file}")
    names = [*filter(None, (by, *map("".join, _NAME.findall(" ".join(formulas)))))]
    table = read_table(Path(file), sep=sep, decimal=decimal, skip=skip, encoding=encoding, sheet=sheet, expected=names)
    options = Options(noise, prior, by, seed, crosscheck, step, priors, family, link)
    outcome = fit_report(file, table, formulas, options, bool(save or plot))
    if json:
        typer.echo(as_json(outcome.report))
    else:
        show(outcome.report)
    if save is not None:
        storage.save(save, outcome.saved)
    if coefficients is not None:
        coefficients.write_text(coefficients_csv(outcome.report), encoding="utf-8", newline="")
    if group_effects is not None:
        group_effects.write_text(group_effects_csv(outcome.saved), encoding="utf-8", newline="")
    if plot is not None:
        step(f"Drawing {plot}")
        draw(plot, table, outcome)
    if not outcome.report["trustworthy"]:
        _fail(distrust(outcome.report), _UNTRUSTWORTHY)


@app.command(epilog=_help.PREDICT)
def predict(
    saved: Annotated[Path, Argument(metavar="FIT", help="A file from jbayes fit --save.")],
    file: _File,
    level: Annotated[float, Option(metavar="P", help="The probability that an interval holds.")] = 0.9,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to this file, and not to stdout.")] = None,
    population: Annotated[bool, Option("--population", help="Set all group effects to 0.")] = False,
    json: _Json = False,
    sep: _Sep = None,
    decimal: _Decimal = None,
    skip: _Skip = 0,
    encoding: _Encoding = None,
    sheet: _Sheet = None,
) -> None:
    """Print a file's rows as CSV, with a saved fit's prediction for each.

    \b
    Example:
      jbayes predict fit.npz new.csv --out predictions.csv
    """
    from jbayes._tables import read_table
    from jbayes.cli._predict import first_fit, load_fits, predictions

    if not 0 < level < 1:
        _fail(f"--level must lie between 0 and 1, such as 0.9, not {level:g}.", _BAD_USAGE)
    _check_outputs({"--out": out}, file, saved)
    fits = load_fits(saved)
    names = [*filter(None, first_fit(fits)._encoding.header)]
    table = read_table(Path(file), sep=sep, decimal=decimal, skip=skip, encoding=encoding, sheet=sheet, expected=names)
    report = predictions(fits, table, level, population)
    for note in report["notes"]:
        typer.echo(f"Note: {printable(note)}", err=True)
    text = as_json({"file": file, **report}) + "\n" if json else predictions_csv(table, report)
    if out is None:
        sys.stdout.write(text)
    else:
        out.write_text(text, encoding="utf-8", newline="")
    if not report["trustworthy"]:
        _fail("Do not trust these predictions: their fit is not reliable.", _UNTRUSTWORTHY)


def _check_outputs(outputs: dict[str, Path | None], *inputs: str | Path) -> None:
    """Before any work is done."""
    taken = [Path(path).resolve() for path in inputs]
    for option, path in outputs.items():
        if path is None:
            continue
        if path.resolve() in taken:
            _fail(f"{option} would overwrite {path}, which this command also uses. Name another file.", _BAD_USAGE)
        if path.is_dir() or not path.parent.is_dir():
            _fail(f"{option} needs the name of a file in a folder that exists, not {path}.", _BAD_USAGE)
        taken.append(path.resolve())


def _keep_compiled_programs() -> None:
    """JAX's own setting, where there is one, says where."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jbayes")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"jbayes: {printable(message)}", err=True)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command on ``arguments``, or on those of the process, and exit with its status.

    Only a process of the command's own turns JAX's persistent cache on.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:
        _keep_compiled_programs()
    try:
        status = app(arguments, prog_name="jbayes", standalone_mode=False, windows_expand_args=False)
    except JbayesError as error:
        _fail(str(error), _BAD_INPUT)
    except OSError as error:
        _fail(f"{error.filename or 'The output'} cannot be used: {error.strerror}.", _BAD_INPUT)
    except _UsageError as error:  # type: ignore[misc]
        _fail(f"{error.format_message()} See --help.", _BAD_USAGE)
    sys.exit(status or 0)
