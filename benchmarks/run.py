"""Runs benchmarks, each in a process of its own. Other options are passed on to them."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import onnxrnn

USUAL = ["inference", "packed", "int8", "training", "layers", "family", "programs", "scan"]
USUAL += ["over_time", "autocast"]
ALL = [*USUAL, "avx2", "variants", "loops", "sweep", "scaling", "gpu"]
# ONNX Runtime has no such switch.
AVX2_CAPS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all, or some of {ALL}; by default {USUAL}")
    options, passed_on = parser.parse_known_args()
    names = ALL if options.names == ["all"] else options.names or USUAL
    if unknown := set(names) - set(ALL):
        parser.error(f"names must be among {ALL}, got {sorted(unknown)}")
    print(onnxrnn.build_info(), flush=True)
    for name in names:
        script = Path(__file__).with_name(f"{name}.py")
        environment = os.environ | (AVX2_CAPS if name == "avx2" else {})
        subprocess.run([sys.executable, script, *passed_on], env=environment, check=True)


if __name__ == "__main__":
    main()
