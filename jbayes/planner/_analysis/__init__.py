"""The traced model as a graph, and the facts that can be proved of it."""
