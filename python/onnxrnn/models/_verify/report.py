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
    is_tie: bool = False  # over it only as values half way between two steps fell the other way
    is_chaotic: bool = False  # rounding moves ONNX Runtime by 1% or more, and we are no further off
    is_random: bool = False  # so only the shape, type and spread were compared
    is_norm: bool = False  # the error is a share of the result's norm, as int8 products round
    their_error: float | None = None  # for a quantised model, both are from its float form

    def __bool__(self) -> bool:
        return self.error <= self.tolerance or self.is_rounding or self.is_tie or self.is_chaotic


@dataclass(frozen=True, repr=False)
class Report:
    """True if every output agrees. Print it for the details."""

    comparisons: list[Comparison]
    notes: list[str]

    def __bool__(self) -> bool:
        return all(self.comparisons)

    def __repr__(self) -> str:
        lines = [f"The module {'agrees with' if self else 'DIFFERS from'} ONNX Runtime."]
        if self and any(x.is_chaotic or x.is_random or x.is_tie for x in self.comparisons):
            lines[0] += " Some outputs can only be judged roughly."
        if any(each.their_error is not None for each in self.comparisons):
            lines[0] += (
                " The model is quantised, so the module need only be as near as ONNX Runtime to the"
                " float model on the dequantised weights."
            )
        shapes = None
        for each in self.comparisons:
            if each.input_shapes is not shapes:
                shapes = each.input_shapes
                lines.append("  " + ", ".join(f"{name} {list(s)}" for name, s in shapes.items()))
            verdict = "" if each.error <= each.tolerance else f", over {each.tolerance:g}"
            if each.is_rounding:
                verdict += " only where rounding the inputs moves ONNX Runtime about as much"
            if each.is_tie:
                verdict += " only as much as near ties in QuantizeLinear move ONNX Runtime"
            if each.is_chaotic:
                verdict += ", but rounding the inputs moves ONNX Runtime as much, so it says little"
            finding = f"error {each.error:.1e}{' of the norm' * each.is_norm}{verdict}"
            if each.their_error is not None:
                finding += f"; ONNX Runtime's is {each.their_error:.1e}"
            if each.is_random:
                finding = "random, so only its shape, type and spread were compared"
            lines.append(f"    {each.output}: {each.problem or finding}")
        return "\n".join(map(printable, lines + self.notes))
