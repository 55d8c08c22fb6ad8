// Kernels with one planted bug each, to show that the simulator finds it. Usage: planted BUG.
// Exits with 0 if the launch was accepted and the result is right.
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <string_view>
#include <vector>

extern __shared__ unsigned char dynamic_shared[];

namespace {

constexpr int kThreads = 64, kBlocks = 8;

struct alignas(16) Four {
  float value[4];
};

// Each block reverses its part of `in` through shared memory.
__global__ void reverse(std::string_view bug, const float* in, float* out) {
  float* tile = reinterpret_cast<float*>(dynamic_shared);
  const int thread = threadIdx.x, index = blockIdx.x * kThreads + thread;
  __pipeline_memcpy_async(tile + thread, in + index, sizeof(float));
  __pipeline_commit();
  if (bug != "missing-wait") __pipeline_wait_prior(0);
  if (bug == "divergent-barrier" && thread == 5) return;
  if (bug != "missing-barrier") __syncthreads();
  float value = tile[kThreads - 1 - thread];
  __pipeline_wait_prior(0);

  // Lanes store what is there already, so only a race detector can tell that the order is missing.
  if (bug != "missing-barrier" && bug != "harmless-looking-race") __syncthreads();
  tile[thread] = in[index];
  if (bug != "missing-syncwarp") __syncwarp();
  out[index] = tile[thread ^ 1];

  if (bug == "uninitialised-shared") value += 0 * tile[kThreads];
  if (bug == "shared-overrun" && thread == 0) tile[kThreads + 1] = 0;
  if (bug == "global-overrun") out[index] = in[index + 1];
  if (bug == "misaligned-vector") out[index] = reinterpret_cast<const Four*>(in + 1)->value[0];
  if (bug == "absent-lane" && thread != 3) value = __shfl_sync(~0u, value, thread);
  if (bug == "source-outside-mask" && thread < 16) value = __shfl_xor_sync(0xffff, value, 16);
  if (bug == "block-order" && blockIdx.x > 0) value += 0 * out[index - kThreads];
  out[index] = __shfl_xor_sync(~0u, __shfl_xor_sync(~0u, value, 7), 7);
}

}  // namespace

int main(int, char** arguments) {
  const std::string_view bug = arguments[1];
  std::vector<float> in(kBlocks * kThreads), out(in.size(), NAN);
  for (size_t i = 0; i < in.size(); ++i) in[i] = i;

  cudaLaunchConfig_t config{kBlocks, kThreads, (kThreads + 1) * sizeof(float),
                            simulator::current_stream()};
  cudaError_t error = cudaSuccess;
  if (bug == "too-many-threads") config.blockDim = 1025;
  if (bug == "empty-grid") config.gridDim = 0;
  if (bug == "tall-grid") config.gridDim.y = 65536;
  if (bug == "default-stream") config.stream = nullptr;
  if (bug == "no-opt-in" || bug == "opt-in") config.dynamicSmemBytes = 49 * 1024;
  if (bug == "opt-in" || bug == "opt-in-too-large") {
    error = cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 (bug == "opt-in" ? 49 : 65) * 1024);
  }
  if (error == cudaSuccess)
    error = cudaLaunchKernelEx(&config, reverse, bug, in.data(), out.data());
  if (error != cudaSuccess) return std::fprintf(stderr, "%s\n", cudaGetErrorString(error)), 1;
  for (size_t i = 0; i < out.size(); ++i) {
    if (out[i] != in[i ^ (kThreads - 1)]) return std::fputs("wrong result\n", stderr), 1;
  }
}
