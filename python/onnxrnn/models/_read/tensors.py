"""Element types and tensors, between ONNX, NumPy and PyTorch."""

from typing import Any

import numpy as np
import torch
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

TORCH_DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.BOOL: torch.bool,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
}
ONNX_DTYPES = {dtype: code for code, dtype in TORCH_DTYPES.items()}


def torch_dtype(code: int) -> torch.dtype:
    if code not in TORCH_DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code) if known else code  # type: ignore[arg-type]
        raise NotImplementedError(f"tensors of type {name} are not supported")
    return TORCH_DTYPES[code]


def dtype_name(dtype: torch.dtype | None) -> str:
    return "?" if dtype is None else str(dtype).removeprefix("torch.")


def from_numpy(array: Any) -> torch.Tensor:
    """A tensor with its own copy of the array's values."""
    array = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        bfloat16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
        return tensor.view(torch.int16).numpy().view(bfloat16)
    return tensor.numpy()


def from_proto(proto: TensorProto) -> torch.Tensor:
    try:
        torch_dtype(proto.data_type)
        return from_numpy(numpy_helper.to_array(proto))
    except (NotImplementedError, ValueError) as error:
        raise type(error)(f"tensor {proto.name!a} cannot be read: {error}") from None


def from_sparse_proto(proto: SparseTensorProto, most_bytes: int) -> torch.Tensor:
    values, indices = from_proto(proto.values), from_proto(proto.indices)
    shape = torch.Size(proto.dims)
    if np.prod(shape, dtype=object) * values.element_size() > most_bytes:
        raise ValueError(f"sparse tensor {proto.values.name!a} is over {most_bytes} bytes if dense")
    dense = values.new_zeros(shape)
    (dense.view(-1) if indices.dim() == 1 else dense)[tuple(torch.atleast_2d(indices.t()))] = values
    return dense
