from typing import TypeVar

_Size = TypeVar("_Size")

compiler: str

def instruction_set() -> str: ...
def output_shapes(
    x_shape: tuple[_Size, ...], hidden_size: _Size, direction: str, layout: int
) -> tuple[tuple[_Size | int, ...], tuple[_Size | int, ...]]: ...
