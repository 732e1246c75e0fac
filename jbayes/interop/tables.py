"""What the command line needs of tables and designs. It stands apart since it loads the libraries that read them."""

from jbayes.interop._columns import read_like
from jbayes.interop._designs import MIN_ROWS, Design, Designs, build_designs
from jbayes.interop._new_rows import beyond_range, inputs_of, new_design, require_seen
from jbayes.interop._regression import Regression
from jbayes.interop._tables import Table, read_table

__all__: list[str] = []
