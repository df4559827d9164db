"""What a comparison found."""

from dataclasses import dataclass

from .._read.names import printable


@dataclass(frozen=True)
class Comparison:
    """One output, on one set of inputs."""

    output: str
    input_shapes: dict[str, tuple[int, ...]]
    error: float  # the largest of |ours - theirs| / max(1, |theirs|)
    tolerance: float
    problem: str = ""  # why the values could not be compared
    is_rounding: bool = False  # over the tolerance only where ONNX Runtime is as unsteady itself

    def __bool__(self) -> bool:
        return self.error <= self.tolerance or self.is_rounding


@dataclass(frozen=True, repr=False)
class Report:
    """True if every output agrees. Print it for the details."""

    comparisons: list[Comparison]
    notes: list[str]

    def __bool__(self) -> bool:
        return all(self.comparisons)

    def __repr__(self) -> str:
        lines = [f"The module {'agrees with' if self else 'DIFFERS from'} ONNX Runtime."]
        shapes = None
        for each in self.comparisons:
            if each.input_shapes is not shapes:
                shapes = each.input_shapes
                lines.append("  " + ", ".join(f"{name} {list(s)}" for name, s in shapes.items()))
            verdict = "" if each.error <= each.tolerance else f", over {each.tolerance:g}"
            if each.is_rounding:
                verdict += " only where rounding the inputs moves ONNX Runtime about as much"
            lines.append(f"    {each.output}: {each.problem or f'error {each.error:.1e}{verdict}'}")
        return "\n".join(map(printable, lines + self.notes))
