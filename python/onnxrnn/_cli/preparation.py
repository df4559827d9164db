"""What `convert` and `bench` both begin with."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..models import convert, freeze
from ..models._read.loading import load_model
from ..models._read.outputs import with_outputs
from ..models._read.signature import Signature
from ..models._verify.reference import Reference
from ..models._verify.samples import Inputs, Samples, find_samples
from ..models._verify.traits import Traits
from .console import step


@dataclass(frozen=True)
class Prepared:
    module: fx.GraphModule
    samples: Samples
    reference: Reference | None
    why_no_reference: str
    unfrozen: fx.GraphModule


def prepare(options: Namespace, wants_reference: bool = True, **settings: Any) -> Prepared:
    """`settings` are the reference's."""
    model = whole = load_model(source := options.model)
    if options.outputs:
        model = source = with_outputs(whole, options.outputs, for_runtime=True)
    signature = Signature.read(model.graph, options.constants, options.shapes)
    with step(f"Converting {options.model.name}"):
        module = unfrozen = convert(
            whole, constants=options.constants, input_shapes=options.shapes, outputs=options.outputs
        )
        if options.freeze:
            module = freeze(module, weights=getattr(torch, options.freeze))

    reference, why_not = None, "--no-verify was given"
    if wants_reference:
        try:
            reference = Reference(source, signature, Traits.read(model.graph), **settings)
        except (ImportError, ValueError) as error:
            why_not = str(error).splitlines()[0]

    def run_module(inputs: Inputs) -> None:
        with torch.no_grad():
            module.forward(*inputs.values())  # calling the module would print each failure

    with step("Making up inputs"):
        samples = find_samples(model.graph, signature.inputs, reference or run_module)
    return Prepared(module, samples, reference, why_not, unfrozen)
