"""Layers of torch.nn whose weights `freeze` has packed. `torch.save`'s files name what is here.

What the packed bytes have taken in can no longer be read or set, and no attempt goes unnoticed.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from onnxrnn._packed import Packed, PackedFeedforward, storage_type_of
from onnxrnn._packed.feedforward import Feedforward
from onnxrnn._torch.capture import is_compiling
from onnxrnn._torch.modules import own_parameters, renew_uncounted_integers
from onnxrnn.nn._classes import put_in_front

_WEIGHT = re.compile(r"(weight|bias)(_(ih|hh|hr)(_l\d+)?(_reverse)?)?|_flat_weights")
# In a state dict, also what pruning, a norm or a parametrization computes a weight from.
_KEY = re.compile(rf"({_WEIGHT.pattern})(_(orig|mask|g|u|v))?|parametrizations\..*")
_REMEDY = "Do that on the original, and freeze it again."


class Sealed(nn.Module):
    __jit_ignored_attributes__ = ("_lost_weights",)
    _SETTINGS: Any = ()  # those that are part of the packed bytes

    # Version 0.2.0 saved layers without these two.
    _lost_weights: Any = ()
    _is_part_of_model = False

    def _packed_state(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The layer's state dict, for these weights of the original."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name in self._lost_weights:  # hasattr would take an AttributeError for an answer
            raise RuntimeError(
                f"{name} cannot be read, as the layer's weights are packed. Read the original's, "
                "or freeze only the other parts of the model."
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_weight = _WEIGHT.fullmatch(name) and name not in self._SETTINGS
        if is_weight or (name in self._SETTINGS and value != vars(self).get(name)):
            raise AttributeError(f"{name} cannot be set, as the layer is packed. {_REMEDY}")
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        raise RuntimeError(f"a packed layer cannot be initialised. {_REMEDY}")

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        return Packed.requires_grad_(self, requires_grad)  # type: ignore[arg-type]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """There are no gradients."""

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Models ask a layer's first parameter for its dtype and device, which are still known."""
        if not (self._is_part_of_model and recurse) or is_compiling():
            yield from super().parameters(recurse)
            return
        yield nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"), requires_grad=False)
        raise RuntimeError("a packed layer's parameters cannot be listed. List the original's.")

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        """The original's weights are packed as they come."""
        given = {
            name: state.pop(prefix + name) for name in self._lost_weights if prefix + name in state
        }
        if any(_KEY.fullmatch(key, len(prefix)) for key in state if key.startswith(prefix)):
            raise RuntimeError(
                f"the state dict holds weights that {prefix[:-1] or 'the layer'} cannot pack. Load "
                "it into the original module, and freeze that again."
            )
        if given and (missing := [name for name in self._lost_weights if name not in given]):
            raise RuntimeError(
                f"the state dict must hold all the weights of a packed layer or none, but it has "
                f"{prefix}{min(given)} and lacks {prefix}{missing[0]}"
            )
        if given:
            floats = {name: x.detach().to("cpu", torch.float32) for name, x in given.items()}
            state.update({prefix + key: x for key, x in self._packed_state(floats).items()})
        renew_uncounted_integers(self)
        super()._load_from_state_dict(state, prefix, *others)


def seal(layer: nn.Module, front: type, weights: list[str], is_part: bool) -> None:
    """Drops the layer's `weights`. The caller has given it the packed bytes."""
    for name in weights:
        del own_parameters(layer)[name]
    # functional_call and register_parameter would fill an absent bias's slot, past __setattr__.
    for name in [name for name, x in own_parameters(layer).items() if x is None]:
        vars(layer)[name] = own_parameters(layer).pop(name)
    put_in_front(layer, front)
    vars(layer).update(_lost_weights=tuple(weights), _is_part_of_model=is_part)


def load_tied(
    groups: list[list[str]], model: nn.Module, state: dict[str, Any], prefix: str, *others: Any
) -> None:
    """A hook before loading. A group's keys named one weight, which a packed layer has copied.

    As in the original, the last one given holds for all.
    """
    for group in groups:
        keys = [prefix + key for key in group]
        packed = tuple(key.removesuffix(key.rpartition(".")[2]) + "packed" for key in keys)
        given = [state[key] for key in keys if key in state]
        if given and not any(key.startswith(packed) for key in state):
            state.update(dict.fromkeys(keys, given[-1]))


class FrozenFeedforward(Sealed, PackedFeedforward):
    _SETTINGS = ("stride", "padding", "dilation", "groups", "output_padding", "padding_mode")

    def _packed_state(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        storage: Any = storage_type_of(self.packed)
        if (packed := _packed_form(self, weights, storage)) is None:
            shapes = {name: list(x.shape) for name, x in weights.items()}
            raise RuntimeError(
                f"{self} cannot hold these weights, of shapes {shapes}, as {storage}"
            )
        return {"packed": packed.packed, "empty": own_parameters(self)["empty"]}


def pack_feedforward(layer: Any, storage: torch.dtype, is_part: bool) -> None:
    """Turns a convolution or linear layer into a packed one, in place, if it gains from that."""
    weights = {name: x for name, x in own_parameters(layer).items() if x is not None}
    if packed := _packed_form(layer, weights, storage):
        # Models ask their first parameter for the dtype and the device, so an empty one stays.
        layer.empty, layer.form = nn.Parameter(layer.weight.new_empty(0)), packed.form
        layer.register_buffer("packed", packed.packed)
        seal(layer, FrozenFeedforward, list(weights), is_part)


def _packed_form(layer: Any, weights: Any, storage: torch.dtype) -> PackedFeedforward | None:
    """From the attributes that torch's `forward` reads."""
    if isinstance(layer, nn.Linear):
        read = Feedforward.read(**weights)
    else:
        names = "stride", "padding", "dilation", "groups"
        if isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d):
            names += ("output_padding",)  # type: ignore[assignment]
        read = Feedforward.read(**weights, **{name: getattr(layer, name) for name in names})
    return read and read.pack(storage, channels_last=False)  # type: ignore[return-value]
