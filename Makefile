# Each target sets up what it needs in .venv. SYSTEM_PYTHON must be Python 3.11 or later.
SYSTEM_PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON := $(BIN)/python
# The CUDA kernels take minutes to compile, so they are built only where there is a GPU.
export LEADNET_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo auto || echo 0)

.PHONY: setup demo test test-avx512 test-install bench lint format

setup: $(VENV)/installed $(VENV)/built

$(VENV)/installed: pyproject.toml
	test -x $(PYTHON) || $(SYSTEM_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install -q "setuptools>=77" cmake ninja pybind11 torch torchvision
	$(PYTHON) -m pip install -q --no-build-isolation -e ".[test,lint]"
	touch $@ $(VENV)/built

$(VENV)/built: setup.py CMakeLists.txt $(shell find csrc -type f) | $(VENV)/installed
	$(PYTHON) setup.py -q build_ext --inplace
	touch $@

demo: setup
	$(BIN)/leadnet demo

test: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# The tile sizes and lane counts of AVX-512, on a processor that has only AVX2.
test-avx512: setup
	tools/test_avx512.sh $(abspath $(PYTHON))

test-install: setup
	$(PYTHON) -m pytest -v -rP python_tests/install/check_install.py $(ARGS)

bench: setup
	$(PYTHON) -m pytest -q benchmarks --benchmark-quiet --benchmark-columns=median,rounds $(ARGS)

NATIVE_SOURCES = $(shell find csrc python_tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: setup
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)
	$(PYTHON) tools/api_reference.py

include tools/cuda.mk
