"""One node with its input values, as handlers see it."""

from dataclasses import dataclass, field
from typing import Any

from onnx import NodeProto, TypeProto, helper

from .values import known_constant


@dataclass(frozen=True)
class Operation:
    node: NodeProto
    opset: int
    inputs: list[Any]  # a Value each, or None for a blank
    inferred: list[TypeProto | None] = field(default_factory=list)  # for each output
    trainable: bool = False  # whether the module is meant for training
    read: set[str] = field(default_factory=set)  # the attributes asked for; copies share it

    @property
    def type(self) -> str:
        return self.node.op_type

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        return default

    def hand_over(self) -> NodeProto:
        """The node, for code that heeds or refuses each attribute by itself."""
        self.read.update(attribute.name for attribute in self.node.attribute)
        return self.node

    def choice(self, name: str, *choices: str) -> str:
        """A string attribute, whose default is the first choice."""
        value = self.attribute(name) or choices[0]
        if value not in choices:
            raise ValueError(f"{name} must be one of {list(choices)}, got {value!a}")
        return value

    def fixed_ints(self, name: str, position: int) -> list[int] | None:
        """Integers that are an attribute in early opsets and a constant input in later ones."""
        if self.input(position) is None:
            return self.attribute(name)
        return known_constant(self.inputs[position]).reshape(-1).tolist()

    def with_blanks(self, results: list[Any]) -> list[Any]:
        """One entry for each output, from the results for those that have a name."""
        named = iter(results)
        return [next(named) if name else None for name in self.node.output]

    def wants(self, output: int) -> bool:
        return output < len(self.node.output) and bool(self.node.output[output])
