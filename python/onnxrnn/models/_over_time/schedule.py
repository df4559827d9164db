"""Orders a frame's calls to run on all frames at once, and finds those that cannot."""

from collections import Counter

import networkx as nx

from .elements import Elements
from .recording import Call, Value
from .recurrence import Recurrence


class Schedule:
    def __init__(self, elements: Elements, results: list[Value], next_states: list[Value]) -> None:
        self._elements = elements
        self._needs: dict[Call, list[Value]] = {}
        read = [source for x in results for source in self._sources_of(x)]
        last = [source for x in next_states for source in elements.origins(elements.numbers(x))]
        self._visit(read + last)
        self._find_recurrences(read, next_states)

        graph = nx.DiGraph()
        graph.add_nodes_from(self._needs)
        graph.add_edges_from((x.maker, c) for c, xs in self._needs.items() for x in xs if x.maker)
        condensed = nx.condensation(graph)
        groups = {
            number: sorted(members, key=lambda call: call.position)
            for number, members in condensed.nodes(data="members")
        }
        order = nx.lexicographical_topological_sort(condensed, lambda n: groups[n][0].position)
        self.groups: list[list[Call]] = [groups[number] for number in order]
        self.cyclic = {g[0] for g in self.groups if len(g) > 1 or graph.has_edge(g[0], g[0])}
        self._uses = Counter([*read, *last, *(x for xs in self._needs.values() for x in xs)])

    def used_outside(self, calls: list[Call]) -> list[Value]:
        inside = Counter(x for call in calls for x in self._needs[call])
        return [x for call in calls for x in call.outputs if self._uses[x] > inside[x]]

    def _sources_of(self, value: Value) -> list[Value]:
        if value in self._elements.of_states:
            return self._elements.origins(self._elements.numbers(value))
        return [value]

    def _visit(self, wanted: list[Value]) -> None:
        while wanted:
            call = wanted.pop().maker
            if call and call not in self._needs:
                self._needs[call] = [source for x in call.inputs for source in self._sources_of(x)]
                wanted += self._needs[call]

    def _find_recurrences(self, read: list[Value], next_states: list[Value]) -> None:
        """One call gives only the last cell state, so nothing else may read that."""
        elements = self._elements
        read = list(read)
        for numbers in map(elements.numbers, next_states):
            read += elements.origins(numbers[numbers < elements.count])
        readers = Counter([*read, *(x for xs in self._needs.values() for x in xs)])
        self.recurrences: dict[Call, Recurrence] = {}
        for call, all_needs in self._needs.items():
            if found := Recurrence.read(call, elements):
                needs = [source for x in found.inputs for source in self._sources_of(x)]
                if all(readers[c] == all_needs.count(c) for c in call.outputs[2:]):
                    self.recurrences[call], self._needs[call] = found, needs
