from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_without_a_warning_and_is_kept_with_its_outputs(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    kept, fresh = nbformat.read(path, 4), nbformat.read(path, 4)
    fresh.cells.insert(0, nbformat.v4.new_code_cell("import warnings, jbayes"))
    fresh.cells[0].source += "\nwarnings.simplefilter('error', jbayes.errors.JbayesWarning)"
    NotebookClient(fresh, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_figures(kept) == count_figures(fresh) > 0
    assert [output for output in outputs(kept) if output.output_type == "error" or output.get("name") == "stderr"] == []
