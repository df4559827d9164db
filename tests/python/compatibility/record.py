"""Records what this version promises. From tests/python: python -m compatibility.record

It writes snapshots/<version>, and makes the files that saved/<version> lacks. Make
those with the oldest supported torch: a newer one reads its files, but not the other way round.
"""

import copy
import io
import re
import subprocess
import sys
import zipfile

import torch

import onnxrnn
from compatibility import promises, saved_modules


def record_snapshots():
    (folder := promises.SNAPSHOTS / onnxrnn.__version__).mkdir(exist_ok=True)
    for kind, (current, keeps) in promises.KINDS.items():
        path, lines = folder / f"{kind}.txt", sorted(current())
        if broken := promises.breaks(promises.recorded(kind), lines, keeps):
            sys.exit("\n".join([f"These {kind} are broken, and were not recorded:", *broken]))
        path.write_text("".join(f"{line}\n" for line in lines))


def write_torchscript(module, example, path):
    """Without the debug records, which hold the sources' paths."""
    whole = io.BytesIO()
    if isinstance(module, saved_modules.Scanning):  # which torch.jit.script cannot compile
        T, N = torch.export.Dim("T"), torch.export.Dim("N")
        torch.jit.save(onnxrnn.to_torchscript(module, example, ({0: T, 1: N}, {0: N})), whole)
    else:
        torch.jit.save(torch.jit.script(module), whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry, source.read(entry))


def write_program(module, example, path):
    """Without the stack traces, which hold the sources' paths."""
    T, N = torch.export.Dim("T"), torch.export.Dim("N")
    program = torch.export.export(module, example, dynamic_shapes=({0: T, 1: N}, {0: N}))
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def write_package(module, example, path):
    """Without the generated sources and the debug records, and with the folders' names blanked."""
    T, N = torch.export.Dim("T"), torch.export.Dim("N")
    onnxrnn.to_aoti(module, example, path, ({0: T, 1: N}, {0: N}))
    folders = rb"/(?:[\w.+-]+/)+(?=[\w.-]+\.(?:h|cpp|py)\b)"
    with (
        zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".so"):
                (library := path.with_suffix(".so")).write_bytes(content)
                subprocess.run(["strip", library], check=True)
                content = re.sub(folders, lambda found: b" " * len(found[0]), library.read_bytes())
                library.unlink()
            # torch 2.11 finds the metadata by the name of a source, so the names stay.
            target.writestr(name, b"" if name.endswith(".cpp") else content)


def record_files(case, folder):
    torch.manual_seed(0)
    module = saved_modules.CASES[case]().eval()
    example = saved_modules.make_inputs(5, 3)
    x, lengths = saved_modules.make_inputs(7, 2)
    with torch.no_grad():
        # Other sizes than the example's, and either sign, for both sides of a branch on the sum.
        calls = [(inputs, list(module(*inputs))) for inputs in ((x, lengths), (-x, lengths))]

    folder.mkdir(parents=True)
    torch.save(calls, folder / "calls.pth")
    torch.save(module.state_dict(), folder / "state_dict.pth")
    if case not in saved_modules.PICKLED_ONLY:
        write_torchscript(copy.deepcopy(module), example, folder / "script.pt")
        write_program(module, example, folder / "program.pt2")
    if case == "frozen_convolutions":  # which calls each of the library's C functions
        write_package(module, example, folder / "package.pt2")
    if isinstance(module, torch.fx.GraphModule):
        torch.save(module, folder / "pickled_module.pth")
    elif children := dict(module.named_children()):
        torch.save(children, folder / "pickled_children.pth")


if __name__ == "__main__":
    record_snapshots()
    for name in saved_modules.CASES:
        destination = saved_modules.SAVED / onnxrnn.__version__ / name
        if not destination.exists():
            record_files(name, destination)
