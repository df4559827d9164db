"""What users' code and files rely on, as lines of text, and the ways in which a line can break."""

import argparse
import ast
import importlib
import inspect
from pathlib import Path

import torch

from onnxrnn import _cli

SNAPSHOTS = Path(__file__).parent / "snapshots"
PUBLIC_MODULES = [
    "onnxrnn",
    "onnxrnn.importers",
    "onnxrnn.importers.onnx2fx",
    "onnxrnn.importers.onnx2torch",
    "onnxrnn.models",
    "onnxrnn.nd4j",
    "onnxrnn.nn",
]
PICKLED_MODULE = "onnxrnn.models._runtime"  # private, but torch.save writes its names into files


def schemas():
    """Private operators too, as traced graphs hold them; `_force_route` is only a test's switch."""
    return {
        str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("onnxrnn::") and schema.name != "onnxrnn::_force_route"
    }


def _is_ours(member):
    return callable(member) and (getattr(member, "__module__", None) or "").startswith("onnxrnn")


def _signature_line(name, function):
    parameters = inspect.signature(function).parameters.values()
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def signatures():
    lines = set()
    for module in map(importlib.import_module, [*PUBLIC_MODULES, PICKLED_MODULE]):
        defined = [
            name
            for name, member in vars(module).items()
            if _is_ours(member) and member.__module__ == module.__name__ and name[0] != "_"
        ]
        for name in getattr(module, "__all__", defined):
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(member):
                for method in ("__init__", "forward"):
                    if _is_ours(getattr(member, method, None)):
                        lines.add(_signature_line(f"{path}.{method}", getattr(member, method)))
            elif callable(member):
                lines.add(_signature_line(path, member))
    return lines


def options():
    (commands,) = (a for a in _cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"onnxrnn {name} {option}"
        for name, parser in commands.choices.items()
        for action in parser._actions
        for option in action.option_strings
    }


def keeps_schema(old, new):
    old, new = torch._C.parse_schema(old), torch._C.parse_schema(new)

    def describe(arguments):
        return [(a.name, str(a.real_type), a.kwarg_only, a.is_write) for a in arguments]

    kept, added = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
    return (
        describe(new.returns) == describe(old.returns)
        and describe(kept) == describe(old.arguments)
        and all(
            after.has_default_value() and after.default_value == before.default_value
            for before, after in zip(old.arguments, kept, strict=True)
            if before.has_default_value()
        )
        and all(argument.has_default_value() for argument in added)
    )


def _parameters(line):
    """The positional parameters' names, the keywords' names, and each one's default or None."""
    found = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    positional = [p.arg for p in found.posonlyargs + found.args]
    values = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [p.arg for p in found.kwonlyargs]
    defaults = {name: v and ast.unparse(v) for name, v in zip(names, values, strict=True)}
    keywords = set(names[len(found.posonlyargs) :])
    stars = {star for star, p in (("*", found.vararg), ("**", found.kwarg)) if p}
    return positional, keywords | stars, defaults


def keeps_signature(old, new):
    old_positional, old_keywords, old_defaults = _parameters(old)
    positional, keywords, defaults = _parameters(new)
    return (
        positional[: len(old_positional)] == old_positional
        and keywords >= old_keywords
        and all(defaults.get(name) == value for name, value in old_defaults.items() if value)
        and all(value for name, value in defaults.items() if name not in old_defaults)
    )


KINDS = {
    "schemas": (schemas, keeps_schema),
    "signatures": (signatures, keeps_signature),
    "options": (options, str.__eq__),
}


def recorded(kind):
    """The lines of every version."""
    paths = SNAPSHOTS.glob(f"*/{kind}.txt")
    return sorted({line for path in paths for line in path.read_text().splitlines()})


def breaks(old_lines, new_lines, keeps):
    """A message for each old line that is gone, or whose new form could fail an old caller."""
    by_name = {line.partition("(")[0]: line for line in new_lines}
    pairs = ((old, by_name.get(old.partition("(")[0])) for old in old_lines)
    return [
        f"was {old}\nnow {new or 'gone'}" for old, new in pairs if not (new and keeps(old, new))
    ]
