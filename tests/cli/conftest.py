import json

import pandas as pd
import pytest

from jbayes.cli import main
from tests.cli.test_fit_command import PENGUINS


@pytest.fixture
def run(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def report(run):
    def call(*arguments):
        status, out, err = run("fit", *arguments, "--json")
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)["fits"][0]

    return call


@pytest.fixture
def complete():
    """The penguins with no missing value. Tests keep to their shape, so that little is compiled."""
    return pd.read_csv(PENGUINS).dropna()
