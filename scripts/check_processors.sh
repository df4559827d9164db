#!/bin/bash
# Runs the built library on emulated processors without AVX-512 and without AVX2, and the C++ tests
# on AArch64. For x86-64 Debian, after `make test`, with these packages:
#   qemu-user g++-aarch64-linux-gnu googletest
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
unset OPENBLAS_CORETYPE  # NumPy must choose its kernels for the emulated processor

# Of a function that several object files hold, the linker keeps any one copy.
for name in avx2 avx512; do
  objects=(build/dev/CMakeFiles/onnxrnn_$name.dir/csrc/cpu/{kernel_set,kernels/arrays}.cpp.o)
  if nm --demangle --defined-only "${objects[@]}" | grep -E ' [TW] ' | grep -v "onnxrnn::cpu::$name::"; then
    echo "These functions of the $name kernels could be linked into code for other processors." >&2
    exit 1
  fi
done

for pair in Haswell:avx2 IvyBridge:baseline Nehalem:baseline; do
  emulate=(qemu-x86_64 -cpu "${pair%:*},check=off")
  echo "== ${pair%:*}"
  "${emulate[@]}" build/tests/tests/cpp/onnxrnn_tests --gtest_brief=1 --gtest_filter='-*Threads*'
  "${emulate[@]}" .venv/bin/python - "${pair#*:}" <<'PYTHON'
import copy, sys
import onnxrnn, torch

assert onnxrnn.build_info()["instruction_set"] == sys.argv[1], onnxrnn.build_info()
for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
    stock = kind(19, 37, bidirectional=True)
    ours = onnxrnn.accelerate(copy.deepcopy(stock))
    x = torch.randn(12, 5, 19)
    expected = stock.double()(x.double())[0]
    found = ours(x)[0]
    torch.testing.assert_close(found, expected.float())
    (expected.sum() + found.sum()).backward()
    for a, b in zip(ours.parameters(), stock.parameters()):
        torch.testing.assert_close(a.grad, b.grad.float(), atol=1e-4, rtol=1e-5)
print(f"The library runs on {sys.argv[1]}.")
PYTHON
done

echo "== AArch64"
cmake -S . -B build/aarch64 -GNinja --log-level=WARNING -DONNXRNN_OPS=OFF -DONNXRNN_TESTS=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DGOOGLETEST_SOURCE=/usr/src/googletest
cmake --build build/aarch64
qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/tests/cpp/onnxrnn_tests --gtest_brief=1
