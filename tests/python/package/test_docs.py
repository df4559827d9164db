"""Runs the snippets of the README and the docs, and checks their links and commands."""

import re
import shlex
import shutil
import sys
import textwrap
import tomllib
import types
from dataclasses import dataclass

import pytest
import torch

from onnxrnn import _cli
from support.marks import HAS_TORCHSCRIPT
from support.shared_data import REPOSITORY, shared_path

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
for_each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY))
)

SHELL = {"sh", "bash", "shell"}
NOT_RUN = {"", "text", "cmake", "cpp"}
SOURCE_FOLDERS = ("benchmarks/", "csrc/", "docs/", "examples/", "scripts/", "tests/", ".ci/")


@dataclass
class Block:
    language: str
    code: str
    lines_before: int


def blocks_of(page):
    text = page.read_text()
    return [
        Block(match[1], textwrap.dedent(match[2]), text.count("\n", 0, match.start(2)))
        for match in re.finditer(r"^ *```(.*)\n((?s:.*?))^ *```$", text, re.MULTILINE)
    ]


def commands_of(block):
    """Each simple command's words, less the assignments before it and the program's folder."""
    if block.language not in SHELL:
        return
    for line in block.code.replace("\\\n", " ").splitlines():
        line = re.sub(r"^\w+=\$\((.*)\)$", r"\1", line)
        words = []
        for word in [*shlex.split(line, comments=True), "&&"]:
            if word in ("&&", "|"):
                if words:
                    yield words[2:] if words[:2] == ["python", "-m"] else words
                words = []
            elif words:
                words.append(word)
            elif not re.match(r"\w+=", word):
                words.append(re.sub(r"^\S*/bin/|(?<=python)3$", "", word))


def run_page(page, folder, monkeypatch):
    blocks = blocks_of(page)
    # A module with a file, as TorchScript and `accelerate` read source. Its lines are the page's.
    module, source = types.ModuleType("page"), folder / f"{page.stem}_md.py"
    module.__file__, text = str(source), ""
    for block in blocks:
        if block.language == "python":
            text += "\n" * (block.lines_before - text.count("\n")) + block.code
    source.write_text(text)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(folder)

    for block in blocks:
        if block.language == "python":
            exec(compile("\n" * block.lines_before + block.code, source, "exec"), vars(module))
        for program, *arguments in commands_of(block):
            if program == "python" and arguments[:1] == ["-c"]:
                exec(arguments[1], {})
            elif program == "onnxrnn":
                refused = not HAS_TORCHSCRIPT and any(word.endswith(".pt") for word in arguments)
                assert _cli.main(arguments) == int(refused), arguments


def unknown_names(program, arguments):
    """The files, targets, extras and options that a command names, and the repository lacks."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    line = " ".join(arguments)
    files = [word.split("::")[0] for word in (program, *arguments)]
    files = [word for word in files if word.startswith(SOURCE_FOLDERS)]
    unknown = [file for file in files if not any(REPOSITORY.glob(file.rstrip("/")))]
    named, known = [], ()
    if program == "make":
        makefile = (REPOSITORY / "Makefile").read_text()
        named = [word.partition("=")[0] for word in arguments if not word.startswith("-")]
        known = re.findall(r"^[\w-]+(?=:)|(?<=\$\()\w+", makefile, re.MULTILINE)
    elif program == "pip":
        extras = re.findall(r"(?:onnxrnn|\.|\.whl)\[([\w,]+)\]", line)
        named = re.findall(r"\w+", " ".join(extras + re.findall(r"--group (\w+)", line)))
        known = [*project["project"]["optional-dependencies"], *project["dependency-groups"]]
    elif program == "pytest":
        named = re.findall(r"-m (?:not )?(\w+)", line)
        markers = project["tool"]["pytest"]["ini_options"]["markers"]
        known = [marker.partition(":")[0] for marker in markers]
    elif program == "cmake":
        named = re.findall(r"-D(ONNXRNN_\w+)", line)
        patterns = ("CMakeLists.txt", "cmake/*", "tests/cpp/CMakeLists.txt")
        builds = [file for pattern in patterns for file in REPOSITORY.glob(pattern)]
        known = re.findall(r"\w+", " ".join(file.read_text() for file in builds))
    elif program == "python" and files and not unknown:
        # Scripts in one folder may share their options.
        scripts = (REPOSITORY / files[0]).parent.glob("*.py")
        named = re.findall(r"(?<!\S)--[\w-]+", line)
        known = re.findall(r'"(--[\w-]+)"', " ".join(script.read_text() for script in scripts))
    return unknown + [name for name in named if name not in known and name != "--help"]


def prose_of(page):
    return re.sub(r"^ *```.*\n(?s:.*?)^ *```$", "", page.read_text(), flags=re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Each link within the repository: as it is written, its file, and its anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path if path else page).resolve(), anchor


def broken_links(page):
    return [
        link
        for link, file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]


@for_each_page
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## `a(b)` C\n[1](#ab-c) [2](page.md#d) [3](e.md)\n```sh\n# d\n```")
    assert broken_links(page) == ["page.md#d", "e.md"]


def test_the_manual_lists_every_page():
    index = REPOSITORY / "docs/README.md"
    listed = {index.resolve(), *(file for _, file, _ in links_of(index))}
    assert [page for page in index.parent.rglob("*.md") if page.resolve() not in listed] == []


@for_each_page
@pytest.mark.quick("*README.md", "*/operators.md", "*/scan.md", "*/nn.md")
def test_the_python_blocks_and_onnxrnn_commands_run(
    page, tmp_path, monkeypatch, set_threads, compiling_once
):
    set_threads(1)  # and whatever a page sets is undone
    for file in shared_path("models").glob("*.*"):
        shutil.copyfile(file, tmp_path / file.name)
    torch.manual_seed(0)
    run_page(page, tmp_path, monkeypatch)


@for_each_page
def test_other_commands_name_what_exists(page):
    for block in blocks_of(page):
        assert block.language in {"python", *SHELL, *NOT_RUN}, f"line {block.lines_before}"
        for program, *arguments in commands_of(block):
            assert unknown_names(program, arguments) == [], f"line {block.lines_before}"


@pytest.mark.parametrize(
    ("line", "unknown"),
    [
        ("make setup && CI=1 make tset WAV=a.wav VAW=a.wav  # make it", ["tset", "VAW"]),
        ('python3 -m pip install "onnxrnn[verify,all] @ git+URL" --group none', ["all", "none"]),
        (".venv/bin/python scripts/check_installation.py --keep a \\\n --fast", ["--fast"]),
        ("python benchmarks/none.py", ["benchmarks/none.py"]),
        ("cmake -S examples/d -DONNXRNN_OPS=ON -DONNXRNN_OP=ON", ["examples/d", "ONNXRNN_OP"]),
        ("pytest -m gpu tests/python", ["gpu"]),
    ],
)
def test_a_wrong_name_is_found(line, unknown):
    commands = commands_of(Block("sh", line, 0))
    assert [name for program, *rest in commands for name in unknown_names(program, rest)] == unknown


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\na = 0\n```\n\n- In a list:\n  ```python\n  1 / a\n  ```", ZeroDivisionError),
        ("```sh\npython -m onnxrnn inspect absent.onnx\n```", AssertionError),
    ],
    ids=["python", "command"],
)
def test_a_failing_snippet_is_noticed(text, error, tmp_path, monkeypatch):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(error):
        run_page(tmp_path / "page.md", tmp_path, monkeypatch)
