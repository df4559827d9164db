#!/bin/bash
# The linters and mypy. `make lint` installs them and builds what clang-tidy needs.
set -euo pipefail
cd "$(dirname "$0")/.."

files() { git ls-files --cached --others --exclude-standard -- "$@"; }

# tidy_library BUILD TARGET_FOLDER checks a library's sources as one file, as they are compiled, so
# that their headers are read once. They are pasted, not included, because some checks look only at
# the main file. Lying beside CMake's own unit, that file gets the same flags.
tidy_library() {
  local pasted=$PWD/$1/$2.dir/Unity/pasted.cpp
  # The #undef stops an include from counting as a duplicate of the last file's.
  sed -n 's/^#include "\(.*\)"/\1/p' "${pasted%/*}/unity_0_cxx.cxx" | while read -r source; do
    echo "#undef NEXT_FILE  // $source"
    cat "$source"
  done >"$pasted"
  # Gives each finding its place in the sources.
  clang-tidy --quiet -p "$1" "$pasted" | awk -F: -v OFS=: -v pasted="$pasted" '
    FILENAME == pasted {
      if (sub("^#undef NEXT_FILE  // ", "")) { source = $0; start = FNR }
      place[FNR] = source ":" (FNR - start)
      next
    }
    $1 == pasted { $0 = place[$2] substr($0, length($1 ":" $2) + 1) }
    { print }' "$pasted" -
}

ruff check .
ruff format --check .
mypy
python scripts/check_includes.py
files '*.c' '*.cpp' '*.h' | xargs clang-format --dry-run --Werror

# One instruction set stands for all, or the kernels would be checked once for each.
kernels=(-std=c++20 -Icsrc -DONNXRNN_ISA=probe '-DONNXRNN_ISA_NAME="probe"')
if [[ $(uname -m) == x86_64 ]]; then
  kernels+=(-DONNXRNN_VECTOR_BYTES=32 -mavx2 -mfma -mf16c)
else
  kernels+=(-DONNXRNN_VECTOR_BYTES=16)
fi
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
{
  clang-tidy --quiet csrc/cpu/kernel_set.cpp csrc/cpu/kernels/*.cpp benchmarks/limits.cpp \
    -- "${kernels[@]}"
  clang-tidy --quiet benchmarks/frames.cpp -- -std=c++20 -Icsrc/runtime
  clang-tidy --quiet examples/c/*.c tests/python/package/*.c -- -Icsrc/runtime
  clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -isystem "$torch/include" \
    -isystem "$torch/include/torch/csrc/api/include"
} &
standalone=$!
for library in onnxrnn_core onnxrnn_cpu onnxrnn_feedforward onnxrnn_program onnxrnn_runtime \
  onnxrnn _C; do
  tidy_library build/dev "CMakeFiles/$library"
done
tidy_library build/tests tests/cpp/CMakeFiles/onnxrnn_tests
wait $standalone
