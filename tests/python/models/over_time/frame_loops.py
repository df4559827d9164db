"""The loop that `over_time` must equal."""

import json

import torch

import onnxrnn
from support.forms import listed, tensors
from support.shared_data import zoo_entries, zoo_entry

ONE_FRAME = ["silero_vad", "dtln_1", "gtcrn", "fastenhancer_t", "ulunas", "bsrnn_xxt"]
ONE_FRAME += ["dtln_aec_1"]


def looped(step, module, states, inputs):
    """`step` runs one frame; `module` only gives the names."""
    names = json.loads(module.onnx_source)
    given, rows = dict(zip(names["input_names"], inputs, strict=True)), []
    for t in range(len(next(x for name, x in given.items() if name not in states))):
        made = step(*(x if name in states else x[t] for name, x in given.items()))
        rows.append(dict(zip(names["output_names"], listed(made), strict=True)))
        given |= {name: rows[-1][output] for name, output in states.items()}
    return [
        last if name in states.values() else torch.stack([row[name] for row in rows])
        for name, last in rows[-1].items()
    ]


def real_model(name, **options):
    """The path, the module, its states, and a maker of seeded inputs for a number of frames."""
    (path, runs), entry = zoo_entry(name), zoo_entries()[name]
    example = dict(zip(runs[0], tensors(runs[0].values()), strict=True))

    def inputs_for(count):
        torch.manual_seed(count)
        return tuple(
            x.std() * torch.randn(x.shape if key in entry["states"] else (count, *x.shape))
            for key, x in example.items()
        )

    module = onnxrnn.convert(path, constants=entry.get("constants"), **options)
    return path, module, entry["states"], inputs_for


def assert_near(found, expected):
    torch.testing.assert_close(listed(found), listed(expected), rtol=1e-4, atol=1e-4)
