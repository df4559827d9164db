"""`freeze`: an inference copy of a module, on packed weights."""

import copy
import functools
import warnings
from itertools import chain
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from ..._packed import Packed, PackedFeedforward, check_storage_type, storage_type_of
from ..._program.module import Fused
from ..._torch.modules import has_forward_hooks, own_parameters, weight_names
from ..._torch.scripting import is_scripted
from ...nn._accelerate import is_recurrent, obstacle_in
from ...nn._cells import WEIGHTS, pack_cell
from ...nn._frozen import pack_stack
from ...nn._hints import layers_with_used_weights, questions_about, use_of_recurrent_weights
from ...nn._sealed import Sealed, load_tied, pack_feedforward
from .._copying import memo_for
from .._over_time import OverTime
from .._runtime import ConvertedModule, checkpoints
from .computed_weights import settle_weights
from .graphs import pack_graph
from .once_packed import pack_as_saved

_FEEDFORWARD = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


def freeze(module: nn.Module, *, weights: torch.dtype = torch.float32) -> Any:
    """Make an inference copy of a module, whose layers run on packed weights.

    Those are the recurrent layers, and the convolutions and linear layers that gain from it.

    Args:
        module: A float32 module on the CPU: one from `convert`, or any with recurrent layers of
            `torch.nn` or `onnxrnn.nn`. It is not changed. A layer that might behave differently
            once packed is copied as it is, with a warning that says why.
        weights: How the weights of recurrent and large linear layers are stored: float32, float16,
            bfloat16 or int8. Inputs, states and results are float32 in any case.

    Returns:
        The copy, in eval mode and without gradients.

    Raises:
        TypeError, ValueError: An argument, or a layer's dtype or device, is wrong.
    """
    return frozen_copy(module, weights, keeps_packed=False)


def frozen_copy(module: nn.Module, weights: torch.dtype, keeps_packed: bool) -> Any:
    """With `keeps_packed`, a layer that is packed in another type is no cause for a warning."""
    if not isinstance(module, nn.Module) or is_scripted(module):
        raise TypeError(
            f"module must be a torch.nn.Module that is not scripted, got {type(module).__name__}"
        )
    check_storage_type(weights)
    if any(isinstance(x, fx.GraphModule) and is_parametrized(x) for x in module.modules()):
        raise ValueError(
            "module must have no parametrized FX graph, as torch cannot copy one: call "
            "torch.nn.utils.parametrize.remove_parametrizations first"
        )
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        result = copy.deepcopy(module, memo_for(module))
        for each in [x for x in result.modules() if isinstance(x, ConvertedModule)]:
            if each._for_freezing:
                checkpoints.restore(each, each._for_freezing)
            if each._before_loops:
                checkpoints.forget_snapshots(each)
        result.eval()
        tied = _tied_weights(result)
        asked, doubts = questions_about(result, packs=True)
        for name, each in list(result.named_modules()):
            if keeps_packed and isinstance(each, Packed):
                continue
            if obstacle := _pack(each, result, weights, asked):
                place = f"'{name}'" if name else "the module"
                warnings.warn(f"onnxrnn.freeze did not pack {place}: {obstacle}", stacklevel=3)
        _pack_feedforward_layers(result, weights, asked)
    sealed = {name for name, each in result.named_modules() if isinstance(each, Sealed)}
    if tied := [keys for keys in tied if any(key.rpartition(".")[0] in sealed for key in keys)]:
        result.register_load_state_dict_pre_hook(functools.partial(load_tied, tied))
    if left := _left_for_their_users(result, asked):
        result.register_load_state_dict_pre_hook(functools.partial(pack_as_saved, left, weights))
    for doubt in sorted(doubts) if len(sealed) > _count_packed(module) else ():
        warnings.warn(
            f"{doubt}, and a layer that onnxrnn.freeze has packed is of a subclass, without its "
            "parameters. Compare the results.",
            stacklevel=3,
        )
    for member in result.modules():
        if isinstance(member, OverTime):
            member.forget_plans()
    for _, parameter in result.named_parameters():
        parameter.requires_grad, parameter.grad = False, None
    return result


def _tied_weights(model: nn.Module) -> list[list[str]]:
    """The keys of each parameter that is held in several places."""
    keys: dict[int, list[str]] = {}
    for place, module in model.named_modules():
        for key, parameter in module.named_parameters(place, recurse=False, remove_duplicate=False):
            keys.setdefault(id(parameter), []).append(key)
    return [group for group in keys.values() if len(group) > 1]


def _left_for_their_users(model: nn.Module, asked: dict[nn.Module, str]) -> dict[str, str]:
    """By name, why layers were left that version 0.2.0 may have packed."""
    reasons = {
        name: asked.get(layer) or _taken_name(layer)
        for name, layer in model.named_modules()
        if isinstance(layer, (nn.RNNBase, nn.RNNCellBase, *_FEEDFORWARD))
        and not isinstance(layer, Sealed)
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _count_packed(model: nn.Module) -> int:
    return sum(isinstance(each, Sealed) for each in model.modules())


def _pack(
    part: nn.Module, whole: nn.Module, weights: torch.dtype, asked: dict[nn.Module, str]
) -> str | None:
    """In place. Returns the reason if it cannot."""
    if part in asked and is_recurrent(part) and not isinstance(part, Sealed):
        return asked[part]
    if isinstance(part, fx.GraphModule | nn.RNNBase | nn.RNNCellBase):
        settle_weights(part)
    if isinstance(part, fx.GraphModule):
        pack_graph(part, weights)
    elif (
        isinstance(part, Packed)
        and not isinstance(part, PackedFeedforward | Fused)
        and (stored := storage_type_of(part.packed)) != weights
    ):
        if stored == torch.int8:  # as in a quantised model, which has no other form
            return None
        return f"it is already packed, as {stored}; freeze the original"
    elif is_recurrent(part) and not isinstance(part, Sealed):
        if obstacle := obstacle_in(part) or _taken_name(part) or _use_of_weights(part, whole):
            return obstacle
        pack = pack_cell if isinstance(part, nn.RNNCellBase) else pack_stack
        pack(part, weights, part is not whole)
    return None


def _taken_name(layer: nn.Module) -> str | None:
    """Saved files fix the names of a packed layer's members."""
    names = ["form", "packed"] if isinstance(layer, nn.RNNCellBase) else ["empty", "form", "packed"]
    for name in ["packed_layers"] if isinstance(layer, nn.RNNBase) else names:
        if hasattr(layer, name):
            return f"it has its own {name}, a name that a packed layer needs"
    return None


def _use_of_weights(layer: nn.Module, whole: nn.Module) -> str | None:
    names = set(chain(*weight_names(layer)) if isinstance(layer, nn.RNNBase) else WEIGHTS)
    if assigned := names - own_parameters(layer).keys():
        return f"its {min(assigned)} is set from outside"
    return use_of_recurrent_weights(layer, names, whole)


def _pack_feedforward_layers(
    model: nn.Module, weights: torch.dtype, asked: dict[nn.Module, str]
) -> None:
    kept = layers_with_used_weights(model) | asked.keys()
    for layer in list(model.modules()):
        if type_before_parametrizations(layer) in _FEEDFORWARD and layer not in kept:
            settle_weights(layer)
            if _is_as_torch_made_it(layer) and not _taken_name(layer):
                pack_feedforward(layer, weights, layer is not model)


def _is_as_torch_made_it(layer: Any) -> bool:
    has_own_method = any(callable(getattr(type(layer), name, None)) for name in vars(layer))
    if has_own_method or own_parameters(layer).keys() != {"weight", "bias"}:
        return False
    # A kernel with the channels last makes torch's results so too.
    is_plain = isinstance(layer, nn.Linear) or (
        layer.padding_mode == "zeros" and layer.weight.is_contiguous()
    )
    return is_plain and not has_forward_hooks(layer)
