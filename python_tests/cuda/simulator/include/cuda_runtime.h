// The part of CUDA that the kernels may use, for g++. It stands in for the toolkit's header of the
// same name, so anything that the simulator cannot run fails to compile. See runtime.cpp.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// Only the dynamic `extern __shared__` array is simulated. On a local variable this attribute is an
// error (-Werror=attributes), where an empty macro would quietly give each thread its own copy.
#define __shared__ __attribute__((visibility("hidden")))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

namespace simulator {

enum class Collective { kShuffle, kBallot, kSyncWarp };

// Waits for the lanes of `mask`. A shuffle returns the `value` of lane `source`.
uint64_t collective(Collective kind, unsigned mask, uint64_t value, int source);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);
cudaError_t opt_in(const void* kernel, int shared_bytes);
// The only stream on which a launch is accepted.
cudaStream_t current_stream();

}  // namespace simulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "kernel parameters exceed 4 KB");
  return simulator::launch(*config, reinterpret_cast<const void*>(kernel),
                           [&] { kernel(arguments...); });
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int value) {
  return simulator::opt_in(reinterpret_cast<const void*>(kernel), value);
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return stream == simulator::current_stream() ? cudaSuccess : cudaErrorInvalidValue;
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  std::memset(to, value, bytes);
  return cudaStreamSynchronize(stream);
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  std::memcpy(to, from, bytes);
  return cudaStreamSynchronize(stream);
}

void __syncthreads();

inline void __syncwarp(unsigned mask = ~0u) {
  simulator::collective(simulator::Collective::kSyncWarp, mask, 0, 0);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return simulator::collective(simulator::Collective::kBallot, mask, predicate != 0, 0);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = simulator::collective(simulator::Collective::kShuffle, mask, bits, source & 31);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Products that are never contracted into a fused multiply-add (the build turns contraction off).
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
