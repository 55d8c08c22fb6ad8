# The CUDA back end compiled for the CPU: plain, with ASan and UBSan, and with TSan. Each variant
# gets a folder with libleadnet_simulated.so and the program `planted`.
cmake_minimum_required(VERSION 3.24)
project(leadnet_simulator LANGUAGES CXX)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../../..")
set(LEADNET_CUDA 0 CACHE STRING "")
set(LEADNET_PYTHON_MODULE OFF CACHE BOOL "")
add_subdirectory("${root}" leadnet EXCLUDE_FROM_ALL)  # for leadnet_torch

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(include "${root}/csrc")
# Fibers switch stacks behind the back of hardware shadow stacks and of fortified longjmp.
add_compile_options(-Wall -Werror=attributes -Wno-unknown-pragmas -Wno-class-memaccess -g1
                    -ffp-contract=off -fcf-protection=none -U_FORTIFY_SOURCE)

file(GLOB kernels CONFIGURE_DEPENDS "${root}/csrc/cuda/*.cu")
set_source_files_properties(${kernels} planted.cu PROPERTIES LANGUAGE CXX)

add_library(backend OBJECT "${root}/csrc/cuda/backend.cpp" torch_shims.cpp)
target_compile_definitions(backend PRIVATE USE_CUDA LEADNET_SIMULATED)
target_link_libraries(backend PUBLIC leadnet_torch)

function(add_variant name)
  add_library(runtime_${name} OBJECT runtime.cpp)
  string(TOUPPER "SIMULATOR_${name}" macro)
  target_compile_definitions(runtime_${name} PRIVATE ${macro})
  # Calls to the real memcpy and memset are how the sanitizers see asynchronous copies.
  target_compile_options(runtime_${name} PRIVATE -O2 -fno-builtin-memcpy -fno-builtin-memset)

  add_library(simulated_${name} SHARED ${kernels})
  target_link_libraries(simulated_${name} PRIVATE backend)
  target_link_options(simulated_${name} PRIVATE LINKER:-Bsymbolic
                      LINKER:--wrap=aoti_torch_empty_strided)
  set_target_properties(simulated_${name} PROPERTIES OUTPUT_NAME leadnet_simulated
                        LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${name}")
  add_executable(planted_${name} planted.cu)
  set_target_properties(planted_${name} PROPERTIES OUTPUT_NAME planted
                        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${name}")
  foreach(target simulated_${name} planted_${name})
    target_link_libraries(${target} PRIVATE runtime_${name})
    target_compile_options(${target} PRIVATE -O1 ${ARGN})
    target_link_options(${target} PRIVATE ${ARGN})
  endforeach()
  add_custom_target(${name} DEPENDS simulated_${name} planted_${name})
endfunction()

add_variant(plain)
add_variant(asan -fsanitize=address,undefined -fno-sanitize-recover=all)
add_variant(tsan -fsanitize=thread)
