"""The reference that follows the options in ``--help``."""

FIT = """
Each dropped row is counted under the first reason that applies. The ranking's 'columns' leaves out the intercept. Two
formulas with the same terms are refused. The posterior is under the priors that ranked it, in the file's units. Notes
warn of an exact fit, correlated residuals of the best formula, columns that depend on each other, levels that left with
the dropped rows, and labels that differ only in case.

Compiled programs are kept in $XDG_CACHE_HOME/jbayes, by default ~/.cache/jbayes, or where JAX_COMPILATION_CACHE_DIR
says. So a second run on a table of the same shape is faster. The folder can be deleted at any time.

FILES. The path is taken literally: no pattern is expanded and nothing is downloaded. It is Parquet if it ends in
.parquet or .pq, a workbook if it ends in .xlsx, and otherwise delimited text with a header. Any line ends, empty rows,
padding, quoted fields, Excel's sep=; line and either Unicode form of accents are fine. Text is UTF-8, or UTF-16 with a
byte-order mark, or else Windows-1252 where that fits, with a note. A workbook's formula counts as its saved value.

The header is the row, among the first 200, that names most of the columns in use. A title above it and a row of units
below it are skipped, with a note. A row that has a number, or a label that recurs in its column, counts as data, and
just above the header it is an error. So is a line with too few or too many fields. A last row whose response is the sum
of the rest is an error if it is labelled as the total, and otherwise gets a note.

MISSING VALUES are empty cells, NA, na, N/A, n/a, n.a., #N/A, <NA>, NaN, nan, NaT, NULL and null. Among two-letter codes
such as eu, na is a level. In a text column, 'Na', '-', '?' and '.' are levels, with a note. TRUE and FALSE, in any
letter case, make a boolean column.

NUMBERS such as 12,5 or 1.234,5 or 1,234.5 or 1 234 are read with the one decimal mark that fits their whole column.
Where both fit, as in 1,234, the file's other columns settle it, with a note where that is in doubt; if they do not, an
error names --decimal. With semicolons, a comma in every value is a decimal comma. With neither semicolons nor decimal
commas, 1.234 has a decimal point.

One currency or percent sign throughout is left out, with a note: 12% is 12, and ($5) is -5. A cell that a workbook
shows in percent is its stored fraction, 0.12, and jbayes predict converts between the two. Where half or more of a
column looks numeric, a word, a unit or a second currency is an error: mend it, or write C(column). In C() and --by,
whole numbers keep every digit.

DATES such as 2024-01-31, 2024/01/31, 31 Jan 2024 or Jan 31, 2024 count as days since 1970-01-01. A time with no zone is
UTC. 14.03.2023 and 3/14/2023 are read if only one order of day and month fits the whole column. A year of two digits is
2000 to 2049, and from 50 on an error.

DURATIONS such as '1 days 06:00:00', a workbook's, and Parquet's intervals count in days. Those that pandas or Polars
wrote to Parquet are the whole numbers that are stored, such as microseconds.
"""

PREDICT = """
predicted_mean, _sd, _lower and _upper describe a new observation, and predicted_curve_sd its expected value.
predicted_extrapolated says whether a number or a date lies outside the fitted range, and rows far beyond the range of a
basis get a note. With group effects, predicted_new_group marks the labels that the fit has not seen, which are drawn
from the population.

An ordinal or categorical fit adds probability_LEVEL for each level, and a categorical one has no other figure. A row
that lacks an input gets empty cells and a note. Notes go to stderr. FILE is read as jbayes fit --help says.

The JSON has schema, file, response, level, unit, trustworthy, notes and predictions. Each prediction has its position,
mean, sd, lower, upper, curve_sd and extrapolated, which may be null; and where they apply, new_group and probabilities
by level.
"""
