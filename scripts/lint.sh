#!/bin/bash
# The linters and mypy. `make lint` installs them and builds what clang-tidy needs.
set -euo pipefail
cd "$(dirname "$0")/.."

files() { git ls-files --cached --others --exclude-standard -- "$@"; }
tidy() { xargs -n 1 -P "$(nproc)" clang-tidy --quiet "$@"; }

ruff check .
ruff format --check .
mypy
files '*.cpp' '*.h' | xargs clang-format --dry-run --Werror

# One instruction set stands for all, or the kernels would be checked once for each.
kernels=(-std=c++20 -Icsrc -DONNXRNN_ISA=probe '-DONNXRNN_ISA_NAME="probe"')
if [[ $(uname -m) == x86_64 ]]; then
  kernels+=(-DONNXRNN_VECTOR_BYTES=32 -mavx2 -mfma -mf16c)
else
  kernels+=(-DONNXRNN_VECTOR_BYTES=16)
fi
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
{
  clang-tidy --quiet csrc/cpu/kernels/*.cpp csrc/feedforward/kernels.cpp \
    benchmarks/limits.cpp -- "${kernels[@]}"
  clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -isystem "$torch/include" \
    -isystem "$torch/include/torch/csrc/api/include"
} &
standalone=$!
files 'csrc/*.cpp' ':!csrc/cpu/kernels' ':!*/kernels.cpp' | tidy -p build/dev
files 'tests/cpp/*.cpp' | tidy -p build/tests
wait $standalone
