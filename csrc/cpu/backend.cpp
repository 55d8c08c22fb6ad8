// Registers the CPU kernels with torch, and picks their instruction set at run time.
#include <algorithm>
#include <atomic>
#include <exception>
#include <string_view>

#include "cpu/isa.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "ops/register.h"

namespace leadnet::cpu {
namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  if (avx2 && (avx512 || LEADNET_EMULATE_AVX512)) found.push_back({"avx512", &avx512_kernels});
  if (avx2) found.push_back({"avx2", &avx2_kernels});
#endif
  found.push_back({"baseline", &baseline_kernels});
  return found;
}

const std::vector<Isa> available = detect();
std::atomic<const Isa*> current = available.data();

struct Backend : Kernels {
  explicit Backend(const ops::Tensor&) : Kernels(*current.load()->kernels) {}
};

}  // namespace

int64_t thread_count() { return torch::stable::get_num_threads(); }

void run_parts(int64_t parts, void (*run)(int64_t, const void*), const void* context) {
  // torch's C interface would replace an exception, such as bad_alloc, with an error code.
  std::atomic_flag failed;
  std::exception_ptr failure;
  torch::stable::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    try {
      for (int64_t part = begin; part < end; ++part) run(part, context);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

STABLE_TORCH_LIBRARY_IMPL(leadnet, CPU, m) { ops::register_kernels<Backend>(m); }

}  // namespace leadnet::cpu

using leadnet::cpu::available;
using leadnet::cpu::current;

const char* leadnet_available_isa(int index) {
  return size_t(index) < available.size() ? available[index].name : nullptr;
}

const char* leadnet_current_isa() { return current.load()->name; }

bool leadnet_select_isa(const char* name) {
  const auto isa = std::ranges::find(available, std::string_view(name), &leadnet::cpu::Isa::name);
  if (isa != available.end()) current = &*isa;
  return isa != available.end();
}
