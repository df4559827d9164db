"""Checks that includes in csrc run one way, and that the engine stays free of torch."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include only itself and those before it.
WITHOUT_TORCH = ["core", "cpu/kernels", "cpu/cells", "cpu", "feedforward", "program", "runtime"]
WITH_TORCH = ["portable", "ops", "program_ops", "python"]
FOLDERS = WITHOUT_TORCH + WITH_TORCH

TORCH_HEADERS = ("ATen/", "c10/", "caffe2/", "torch/")
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])(.+?)[>"]')


def faults_in(file: Path, root: Path) -> Iterator[str]:
    folder = file.parent.relative_to(root).as_posix()
    if folder not in FOLDERS:
        yield f"{file}: the folder {folder} is not listed in {Path(__file__).name}"
        return
    allowed = FOLDERS[: FOLDERS.index(folder) + 1]
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if not (match := INCLUDE.match(line)):
            continue
        bracket, header = match.groups()
        is_torch = header.startswith(TORCH_HEADERS)
        is_ours = not is_torch and (bracket == '"' or (root / header).exists())
        if is_torch and folder in WITHOUT_TORCH:
            yield f"{file}:{number}: {folder} must stay free of torch, got {header}"
        if is_ours and Path(header).parent.as_posix() not in allowed:
            yield f"{file}:{number}: {folder} may include only {allowed}, got {header}"


def main() -> None:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "csrc"
    files = sorted(file for file in root.rglob("*") if file.suffix in (".cpp", ".h"))
    if faults := [fault for file in files for fault in faults_in(file, root)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
