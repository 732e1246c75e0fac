"""The public names and their arguments, which programs may rely on.

``python -m tests.test_interface`` records them anew. A line of that record may gain an optional argument, but never go.
"""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import typer

import jbayes
from jbayes.cli._app import app

RECORD = Path(__file__).with_name("interface.txt")


def arguments(function):
    """Without annotations, and with only those defaults that are plain values."""

    def bare(parameter):
        plain = parameter.default is parameter.empty or isinstance(parameter.default, str | float | int | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=parameter.default if plain else ...)

    return str(inspect.Signature([bare(p) for p in inspect.signature(function).parameters.values()]))


def described(name, value):
    if not inspect.isclass(value):
        return [name + (arguments(value) if callable(value) else "")]
    own = [base for base in value.__mro__ if base.__module__.startswith("jbayes")]
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    members = {key: member for base in reversed(own) for key, member in vars(base).items()} | dict.fromkeys(fields)
    hidden = issubclass(value, BaseException) or any(field.startswith("_") for field in fields)
    lines = [name + ("" if hidden else arguments(value))]
    for key, member in sorted(members.items()):
        if not key.startswith(("_", "set_")):
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            lines.append(f"{name}.{key}{arguments(getattr(value, key)) if is_method else ''}")
    return lines


def interface():
    modules = ["jbayes", *(found.name for found in pkgutil.walk_packages(jbayes.__path__, "jbayes."))]
    lines, seen = [], {}
    for module in (importlib.import_module(name) for name in modules if "._" not in name):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            first = seen.setdefault(id(value), name) if callable(value) else name
            lines += described(name, value) if first == name else [f"{name} is {first}"]
    for name, command in typer.main.get_command(app).commands.items():
        lines += [f"jbayes {name} {' '.join(option.opts + option.secondary_opts)}" for option in command.params]
    return lines


def test_the_interface_is_the_recorded_one():
    assert interface() == RECORD.read_text(encoding="utf-8").splitlines()


def test_a_key_comes_first():
    keyed = [line.partition("(")[2].removeprefix("self, ") for line in interface() if "(key" in line or " key," in line]
    assert len(keyed) > 20
    assert [line for line in keyed if not line.startswith("key")] == []


if __name__ == "__main__":
    RECORD.write_text("\n".join([*interface(), ""]), encoding="utf-8")
