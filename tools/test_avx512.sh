#!/usr/bin/env bash
# Builds a copy of the package whose 512-bit kernels are made of AVX2 instructions, and runs the
# op tests on them. Usage: test_avx512.sh PYTHON
set -euo pipefail
python=$1 bin=$(dirname "$1") copy=$PWD/build/avx512
mkdir -p "$copy"
cp -r leadnet_ext python_tests benchmarks pyproject.toml "$copy"
rm -f "$copy"/leadnet_ext/*.so
"$bin/cmake" -S . -B "$copy/cmake" -GNinja -DCMAKE_MAKE_PROGRAM="$bin/ninja" \
  -DPython_EXECUTABLE="$python" -DLEADNET_CUDA=0 -DLEADNET_EMULATE_AVX512=ON \
  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$copy/leadnet_ext"
"$bin/cmake" --build "$copy/cmake"
cd "$copy"
LEADNET_CPU_ISA=avx512 "$python" -m pytest -q python_tests/ops -k avx512
