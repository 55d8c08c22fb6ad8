// Prints one core's float32 multiply-adds per second: independent chains that touch no memory.
#include <algorithm>
#include <chrono>
#include <cstdio>

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

int main(int argc, char**) {
  constexpr int kChains = 12, kSteps = 100'000;
  Vector sums[kChains], factor = Vector{} + 0.5f * argc;
  for (int i = 0; i < kChains; ++i) sums[i] = Vector{} + float(i);
  double best = 1e9;
  for (int round = 0; round < 500; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::min(best, took.count());
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  std::printf("%g %g\n", double(kSteps) * kChains * (VECTOR_BYTES / 4) / best, sums[0][0]);
}
