"""The narrowing of a graph as a probe. The book's side names it, and may have no torch to import."""

from __future__ import annotations

from casebook.worker.hunt.messages import Graph, NarrowedGraph, Recipe


def narrow_graph(graph: Graph, recipe: Recipe, saved: str, seconds: float) -> NarrowedGraph:
    from casebook.worker.hunt.graph_narrowing import narrow

    return narrow(graph, recipe, saved, seconds)
