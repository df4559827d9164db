"""What `torch.nn.Module`, its layers and FX keep in private attributes."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# Our modules derive from torch's, and use these members of their own base classes directly.
INHERITED = {
    "_all_weights": "the names of each direction's weights, in a form that TorchScript reads",
    "_apply": "the one method behind `to`, `half`, `cuda` and the like",
    "_buffers": "much faster than an attribute, which matters in a call of one frame",
    "_call_impl": "the call of a module with its hooks",
    "_flat_weights": "TorchScript cannot look a weight up by its name",
    "_flat_weights_names": "the names that go with those",
    "_graph": "an FX module's graph, behind the property that we override",
    "_init_flat_weights": "it lists computed weights too, which cannot be copied",
    "_load_from_state_dict": "it is reached when a parent loads, which `load_state_dict` is not",
    "_modules": "as `_buffers`",
    "_parameters": "as `_buffers`",
}


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table itself, which also lists an absent bias and may be changed."""
    return module._parameters


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The module's set itself. FX registers buffers with no way to leave one out of the state."""
    return module._non_persistent_buffers_set


def renew_uncounted_integers(module: nn.Module) -> None:
    """Before a load. Plans hold copies of packed weights and indices, and know a change by a
    tensor's identity and count of writes. One from inference mode keeps no count."""
    for name, x in module._buffers.items():
        if x is not None and x.is_inference() and not x.is_floating_point():
            module._buffers[name] = x.clone()


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def compiled_call_of(module: nn.Module) -> Any:
    """What `module.compile()` made, or None. It calls that module, never a copy."""
    return module._compiled_call_impl


def weight_names(layer: nn.RNNBase) -> Sequence[Sequence[str]]:
    """For each direction of each layer of the stack."""
    return layer._all_weights


def cached_weights(module: nn.Module) -> Sequence[Tensor]:
    """A recurrent layer's list for cuDNN, which may hold computed tensors."""
    return vars(module).get("_flat_weights", ())


def weights_in_use(layer: nn.RNNBase) -> list[Any]:
    """The list that torch's own `forward` would read now. Models replace weights there too."""
    layer._update_flat_weights()
    return layer._flat_weights


def lists_its_parameters(layer: nn.RNNBase) -> bool:
    """Then that list is up to date. Torch's own check takes as long as a small layer's step."""
    own = map(layer._parameters.get, layer._flat_weights_names)
    return all(map(operator.is_, own, layer._flat_weights))


def forget_lists_of_weights(layer: nn.RNNBase) -> None:
    for name in ("_all_weights", "_flat_weights", "_flat_weights_names", "_flat_weight_refs"):
        vars(layer).pop(name, None)


def take_weight_hooks(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Removes each hook of pruning or of a norm. Gives it, with the name of the weight it sets."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, prune.BasePruningMethod):
            yield hook._tensor_name, module._forward_pre_hooks.pop(key)
        elif isinstance(hook, SpectralNorm | WeightNorm):
            yield hook.name, module._forward_pre_hooks.pop(key)


def remove_state_dict_hooks(module: nn.Module) -> None:
    """Only the handle that registered one can do so otherwise."""
    module._state_dict_hooks.clear()
    module._load_state_dict_pre_hooks.clear()


def is_erased(node: fx.Node) -> bool:
    return node._erased
