"""Bridges to other libraries. Each loads its library, so importing jbayes imports none of them."""

__all__: list[str] = []
