"""Decides for which inputs a session makes a program, and keeps a bounded number of them."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

_IN_A_ROW = 3  # calls, which suggest a stream
_FREE_PLANS = 3  # beyond these, planning has to be earned
_SHARE_OF_TIME = 0.1  # that planning may take
_FIRST_ESTIMATE = 0.5  # seconds for a plan
_MOST_PLANS = 16
_MOST_BYTES = 256 << 20  # of all programs but the newest, as each has its own copy of the weights
_MOST_HISTORIES = 256


@dataclass
class Plan:
    """For one kind of feed: a program, or the reason why the frozen module runs."""

    reason: str
    program: Any = None
    results: Any = None  # their structure, unless each is one array
    is_random: bool = False
    size: int = 0
    calls: int = 0  # since the last eviction


@dataclass
class History:
    calls: int = 0
    seconds: float = 0.0
    fastest: float = math.inf


class Plans:
    """Any thread may read `by_key`. The methods need the session's lock."""

    def __init__(self, has_fixed_sizes: bool) -> None:
        self.by_key: dict[Any, Plan] = {}
        self.histories: OrderedDict[Any, History] = OrderedDict()
        self._has_fixed_sizes = has_fixed_sizes
        self._last: tuple[Any, int] = None, 0  # a key, and how often in a row it came
        self._made, self._planning, self._running = 0, 0.0, 0.0

    def note_frozen_call(self, key: Any, seconds: float) -> History | None:
        """Returns the key's history if it is now worth a plan."""
        history = self.histories[key] = self.histories.pop(key, History())
        if len(self.histories) > _MOST_HISTORIES:
            self.histories.popitem(last=False)
        history.calls += 1
        history.seconds += seconds
        history.fastest = min(history.fastest, seconds)
        self._running += seconds
        self._last = key, self._last[1] + 1 if self._last[0] == key else 1

        is_stream = self._last[1] >= _IN_A_ROW or (self._has_fixed_sizes and not self._made)
        if is_stream and self._made < _FREE_PLANS:
            return history
        estimate = self._planning / self._made if self._made else _FIRST_ESTIMATE
        has_paid = history.calls >= _IN_A_ROW and history.seconds >= estimate
        # However little time is left for planning, a kind that has cost many plans gets its own.
        can_afford = self._planning + estimate <= _SHARE_OF_TIME * self._running
        return history if has_paid and (can_afford or history.seconds >= 4 * estimate) else None

    def add(self, key: Any, plan: Plan, seconds: float) -> None:
        self._made += 1
        self._planning += seconds
        plans = dict(self.by_key)
        while len(plans) >= _MOST_PLANS or sum(x.size for x in plans.values()) > _MOST_BYTES:
            del plans[min(plans, key=lambda each: plans[each].calls)]
            for each in plans.values():
                each.calls //= 2
        self.histories.pop(key, None)
        self.by_key = plans | {key: plan}
