# libleadnet_cuda.so. The top-level project adds this folder when it finds nvcc.
option(LEADNET_CUDA_STRICT "Fail on warnings, register spills and local memory" OFF)

# TORCH_CUDA_ARCH_LIST in torch's own notation, such as "8.0;9.0+PTX" or "Ampere Hopper".
set(requested "$ENV{TORCH_CUDA_ARCH_LIST}")
if(requested STREQUAL "")
  # Machine code also runs on later minor versions, and the PTX on every GPU from Ampere on.
  set(requested "7.5;8.0+PTX;9.0")
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND requested 10.0 12.0)
  endif()
endif()
string(REGEX REPLACE "[ ,]+" ";" requested "${requested}")
foreach(family IN ITEMS Turing=7.5 Ampere=8.0 Ada=8.9 Hopper=9.0 "Blackwell=10.0;12.0")
  string(REGEX MATCH "(.*)=(.*)" family "${family}")
  string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" requested "${requested}")
endforeach()
foreach(entry ${requested})
  if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST: expected entries like 9.0 or 9.0+PTX, got ${entry}")
  endif()
  list(APPEND architectures "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
  if(CMAKE_MATCH_3)
    list(APPEND architectures "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual")
  endif()
endforeach()
list(REMOVE_DUPLICATES architectures)

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
add_library(leadnet_cuda SHARED backend.cpp ${kernels})
set_target_properties(leadnet_cuda PROPERTIES
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 20
  CUDA_VISIBILITY_PRESET hidden)
target_compile_definitions(leadnet_cuda PRIVATE USE_CUDA)
target_include_directories(leadnet_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(leadnet_cuda PRIVATE leadnet_torch torch_cuda)
# The static CUDA runtime stays private, so that it never stands in for torch's.
target_link_options(leadnet_cuda PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/exports.map")
# fusion.cuh says why.
set_source_files_properties(fusion_forward.cu fusion_backward.cu PROPERTIES
  COMPILE_OPTIONS --fmad=false)

if(LEADNET_CUDA_STRICT)
  target_compile_options(leadnet_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;\
-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error>")
endif()
