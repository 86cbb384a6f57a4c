"""Finds the nodes of the modules that `optimize` was told to leave alone."""

from __future__ import annotations

from torch.fx import Graph

from primcache.models import recognition


def mark_excluded(graph: Graph) -> None:
    """In a graph of optimised modules, they are those that could be taken and are not.

    This goes by classes, on which Dynamo guards, so it holds for each model that shares the graph.
    """
    stacks = {
        node: [cls for _, cls in node.meta.get("nn_module_stack", {}).values()]
        for node in graph.nodes
    }
    classes = {cls for stack in stacks.values() for cls in stack if isinstance(cls, type)}
    taken = {cls for cls in classes if recognition.is_taken(cls)}
    left = set(filter(recognition.can_take_class, classes - taken)) if taken else set()
    for node, stack in stacks.items() if left else ():
        if next((cls for cls in reversed(stack) if cls in taken or cls in left), None) in left:
            node.meta["is_excluded"] = True
