import pytest

from jbayes._tables import read_table
from jbayes.interop._design.designs import build_designs


@pytest.fixture
def build(tmp_path):
    """The designs of some formulas on a file with the given text or bytes."""

    def run(content, *formulas, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return build_designs(read_table(path, expected=["x", "y"], **options), formulas or ["y ~ x + tree"])

    return run
