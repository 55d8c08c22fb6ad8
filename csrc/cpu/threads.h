// torch's thread pool, behind two functions so that kernels need no torch header.
#pragma once

#include <cstdint>

namespace leadnet::cpu {

int64_t thread_count();

// Calls run(part, context) for each part in 0..parts-1.
void run_parts(int64_t parts, void (*run)(int64_t, const void*), const void* context);

}  // namespace leadnet::cpu
