"""Tables as people keep them, in files and data frames, read as columns of numbers, dates or categories."""

from jbayes._tables.columns import Column, as_numbers, level_index, quoted, read_column, read_labels, read_like
from jbayes._tables.files import read_table
from jbayes._tables.frames import table_of
from jbayes._tables.layout import excerpt, tidy
from jbayes._tables.table import Table
