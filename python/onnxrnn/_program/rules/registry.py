"""A rule takes the lowering, the operator's real result or results, and then its arguments.

It returns the result's value or places, or a list for several. None is a result that nothing may
read, and NotImplemented leaves the call to torch's decomposition. The rule of `add` serves all its
overloads, and `add_` too.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
# Decompositions in torch's operators, where torch has none.
FORMULAS: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
