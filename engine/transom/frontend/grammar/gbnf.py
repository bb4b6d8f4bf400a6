"""From llama.cpp's GBNF to llguidance's Lark."""

import contextlib
import graphlib
from collections.abc import Iterator

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RuleNode, RuleRefNode, is_lark_syntax, resolve


def as_lark(source: str) -> str:
    """`source` is in either notation."""
    if is_lark_syntax(source):
        return source
    rules = _used_before_users(GrammarParser().parse(source))
    resolve(rules)
    return "\n".join(["%llguidance {}", *map(str, rules.values()), ""])


def _used_before_users(rules: dict[str, RuleNode]) -> dict[str, RuleNode]:
    """llguidance finds terminals by passing over all rules until nothing changes. In this order, one pass does it."""
    sorter = graphlib.TopologicalSorter({name: list(_references(rule)) for name, rule in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # a rule in a cycle is no terminal, and may stand anywhere
        sorter.prepare()
    ordered = {}
    while ready := sorter.get_ready():
        ordered.update({name: rules[name] for name in ready if name in rules})
        sorter.done(*ready)
    return ordered | rules


def _references(node: ASTNode) -> Iterator[str]:
    if isinstance(node, RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)
