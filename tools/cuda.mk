# Checks of the CUDA kernels. The Makefile includes this; docs/cuda.md describes each target.

SIM := build/cuda-sim
SIM_VARIANTS := tsan asan plain
SIM_TESTS ?= python_tests/ops python_tests/cuda
CUDA_CHECK := build/cuda-check
GPU_PYTHON ?= python3

BUILD_TOOLS = $(abspath $(dir $(PYTHON)))
CONFIGURE = $(BUILD_TOOLS)/cmake -GNinja -DCMAKE_MAKE_PROGRAM=$(BUILD_TOOLS)/ninja \
	-DPython_EXECUTABLE=$(abspath $(PYTHON)) --log-level=WARNING

# Python is not built with a sanitizer, so the runtime is preloaded. The C++ library must follow it,
# or the runtime cannot intercept exceptions.
preload = LD_PRELOAD="$(foreach name,$(1) stdc++,$$($(CXX) -print-file-name=lib$(name).so))"
SIM_ENV_asan = $(call preload,asan) ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
SIM_ENV_tsan = $(call preload,tsan) TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1

.PHONY: test-cuda-sim $(SIM_VARIANTS:%=sim-%) check-cuda-build gpu-wheels gpu-check

test-cuda-sim: setup
	$(CONFIGURE) -S python_tests/cuda/simulator -B $(SIM)
	$(BUILD_TOOLS)/cmake --build $(SIM) --target $(SIM_VARIANTS)
	$(MAKE) --jobs=2 --output-sync --keep-going $(SIM_VARIANTS:%=sim-%)

# A sanitizer reports on file descriptor 2 and ends the process, so pytest must not capture that.
$(SIM_VARIANTS:%=sim-%): sim-%:
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 LEADNET_CUDA_SIM=$(SIM)/$*/libleadnet_simulated.so \
	$(SIM_ENV_$*) $(PYTHON) -m pytest -q -p python_tests.cuda.plugin --capture=sys \
		-m "not slow" $(SIM_TESTS)

check-cuda-build: setup
	TORCH_CUDA_ARCH_LIST="7.5 9.0 12.0" $(CONFIGURE) -S . -B $(CUDA_CHECK) -DLEADNET_CUDA=1 \
		-DLEADNET_CUDA_STRICT=ON -DLEADNET_PYTHON_MODULE=OFF \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(abspath $(CUDA_CHECK))
	$(BUILD_TOOLS)/cmake --build $(CUDA_CHECK) --target leadnet_cuda
	$(PYTHON) tools/check_cuda_library.py $(CUDA_CHECK)/libleadnet_cuda.so

# Run this where there is a network, and take wheels/ along to the GPU.
gpu-wheels:
	$(GPU_PYTHON) -m pip download --no-deps --only-binary=:all: --dest wheels pytorch-metric-learning

gpu-check:
	$(GPU_PYTHON) tools/gpu_check.py $(GPU_CHECK_OPTIONS)
