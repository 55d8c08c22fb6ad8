cmake_minimum_required(VERSION 3.24)
project(leadnet_ext LANGUAGES CXX)

set(LEADNET_VERSION "unknown" CACHE STRING "The package's version")
set(LEADNET_CUDA "auto" CACHE STRING "1: require the CUDA kernels, 0: skip them, auto: if possible")
option(LEADNET_EMULATE_AVX512 "For tests: build the 512-bit kernels from AVX2 instructions" OFF)
option(LEADNET_PYTHON_MODULE "Build leadnet_ext._C" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/leadnet_ext")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# torch is imported first and so already loaded: no path of the build machine goes into a library.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

if(LEADNET_PYTHON_MODULE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
endif()

# find_package(Torch) needs a full CUDA toolkit beside a CUDA build of torch; its folder does not.
function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "Building leadnet_ext needs ${name}: pip install ${name}")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
find_python_package(torch TORCH_DIR)

# libtorch's stable ABI: one build runs on torch 2.11 and later.
add_library(leadnet_torch INTERFACE)
target_include_directories(leadnet_torch INTERFACE csrc)
target_include_directories(leadnet_torch SYSTEM INTERFACE "${TORCH_DIR}/include")
target_compile_definitions(leadnet_torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
if(NOT CMAKE_CROSSCOMPILING)
  target_link_directories(leadnet_torch INTERFACE "${TORCH_DIR}/lib")
  target_link_libraries(leadnet_torch INTERFACE torch_cpu)
endif()

add_library(leadnet_cpu SHARED csrc/ops/schemas.cpp csrc/cpu/backend.cpp)
target_link_libraries(leadnet_cpu PRIVATE leadnet_torch)
target_compile_options(leadnet_cpu PRIVATE -Wall -Wextra)
target_compile_definitions(leadnet_cpu PRIVATE LEADNET_EMULATE_AVX512=$<BOOL:${LEADNET_EMULATE_AVX512}>)
target_link_options(leadnet_cpu PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/exports.map")

# Add the sets from oldest to newest. The linker keeps the first copy of a standard-library
# template that they share, which then runs on every processor that reaches it.
function(add_cpu_kernels isa vector_bytes)
  add_library(kernels_${isa} OBJECT csrc/cpu/kernels.cpp)
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_compile_definitions(kernels_${isa} PRIVATE
    LEADNET_KERNELS=${isa}_kernels LEADNET_VECTOR_BYTES=${vector_bytes})
  target_compile_options(kernels_${isa} PRIVATE
    ${ARGN} -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-trapping-math
    $<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)
  target_link_libraries(leadnet_cpu PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  add_dependencies(leadnet_cpu kernels_${isa})
endfunction()
add_cpu_kernels(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 32 -mavx2 -mfma)
  if(LEADNET_EMULATE_AVX512)
    add_cpu_kernels(avx512 64 -mavx2 -mfma -O1)
  else()
    add_cpu_kernels(avx512 64 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  endif()
endif()

if(LEADNET_PYTHON_MODULE)
  find_python_package(pybind11 PYBIND11_DIR)
  Python_add_library(_C MODULE WITH_SOABI csrc/module.cpp)
  target_include_directories(_C PRIVATE csrc)
  target_include_directories(_C SYSTEM PRIVATE "${PYBIND11_DIR}/include")
  target_compile_options(_C PRIVATE -O1)
  target_compile_definitions(_C PRIVATE LEADNET_VERSION="${LEADNET_VERSION}"
    LEADNET_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  target_link_libraries(_C PRIVATE leadnet_cpu)
endif()

# A library of its own, since one that links libtorch_cuda cannot load beside a CPU-only torch.
if(NOT LEADNET_CUDA STREQUAL "0" AND EXISTS "${TORCH_DIR}/lib/libtorch_cuda.so")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
      add_subdirectory(csrc/cuda)
    endif()
  else()
    unset(CMAKE_CUDA_COMPILER CACHE)  # look again next time
  endif()
endif()
if(NOT TARGET leadnet_cuda)
  set(needs "nvcc 12 or later on PATH, and a CUDA build of torch")
  if(LEADNET_CUDA STREQUAL "1")
    message(FATAL_ERROR "LEADNET_CUDA=1 needs ${needs}")
  elseif(LEADNET_PYTHON_MODULE)
    message(STATUS "Building the CPU kernels only. The CUDA kernels need ${needs}")
    file(REMOVE "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libleadnet_cuda.so")  # from older sources
  endif()
endif()
