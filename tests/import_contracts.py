"""A contract for ``lint-imports``, whose own cannot name a part of another library."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def private_uses(source, libraries):
    """The line and dotted name of each import or attribute that reaches an underscore name of these libraries."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [start + alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) and node.attr.startswith("_") else []
        for name in names:
            library, *parts = name.split(".")
            if library in libraries and any(part.startswith("_") and not part.endswith("__") for part in parts):
                yield node.lineno, name


class PublicApiOnly(Contract):
    libraries = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        found = [
            f"{path}:{line}: {name}"
            for package in self.session_options["root_packages"]
            for path in sorted(Path(package).rglob("*.py"))
            for line, name in private_uses(path.read_text(encoding="utf-8"), self.libraries)
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
