"""Puts the operators that programs know in the place of other spellings."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Graph, Node

from primcache.models.graph import nodes, spelling
from primcache.models.graph.nodes import calls


def spell_plainly(graph: Graph) -> None:
    for node in list(graph.nodes):
        if any(node.target is it for it in (torch.cat, torch.concat, torch.concatenate)):
            node.target = torch.cat
            node.kwargs = {"dim" if key == "axis" else key: it for key, it in node.kwargs.items()}
        elif calls(node, "glu") and _is_a_plain_gate(node):
            spelling.spell_out(node, _glu)


def _is_a_plain_gate(node: Node) -> bool:
    """In 16 bits, the two steps would round twice."""
    bound = nodes.bind(node, "input", dim=-1)
    if not (bound and type(bound["dim"]) is int and nodes.is_inferred(node)):
        return False
    return nodes.example(node).dtype == torch.float32 and not nodes.has_uncertain_layout(node)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value.mul(gate.sigmoid())
