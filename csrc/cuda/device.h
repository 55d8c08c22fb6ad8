// The host side of a launch: the stream, scratch memory and the limits. No torch types.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "math/view.h"

namespace leadnet::cuda {

// What every architecture gives a block without an opt-in. All tiles are planned to fit in it.
constexpr int kSharedBytes = 48 * 1024;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("leadnet_ext: CUDA error: ") + cudaGetErrorString(error));
  }
}

// Kernels count along one axis in 32 bits, and form every offset in 64.
inline int narrow(const char* what, int64_t extent) {
  if (extent > 1 << 30) {
    throw std::invalid_argument(std::string(what) + " must be at most 2^30 on CUDA, got " +
                                std::to_string(extent));
  }
  return int(extent);
}

// The smallest part size that cuts `total` into as few parts as a size of `most` does.
inline int balanced(int64_t total, int64_t most) {
  return int(ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1))));
}

// Calls f with a value of the accumulator's type.
template <class F>
void with_accumulator(DType accumulator, F f) {
  accumulator == DType::f64 ? f(double{}) : f(float{});
}

// One op call's access to its GPU.
class Device {
 public:
  int multiprocessors() const { return multiprocessors_; }

  // Uninitialised memory, aligned to 16 bytes, for the launches of this call.
  template <class T>
  T* workspace(int64_t count) {
    return static_cast<T*>(allocate(count * int64_t(sizeof(T))));
  }

  template <class Parameters>
  void launch(void (*kernel)(Parameters), int64_t blocks, int threads, size_t shared_bytes,
              const Parameters& parameters) const {
    if (blocks == 0) return;
    cudaLaunchConfig_t config{};
    config.gridDim = narrow("the number of thread blocks", blocks);
    config.blockDim = threads;
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, parameters));
  }

  void zero(void* data, int64_t bytes) const {
    if (bytes > 0) check(cudaMemsetAsync(data, 0, bytes, stream_));
  }

  // Waits for the stream.
  int64_t read(const int64_t* on_device) const {
    int64_t value;
    check(cudaMemcpyAsync(&value, on_device, sizeof(value), cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    return value;
  }

 protected:
  ~Device() = default;
  virtual void* allocate(int64_t bytes) = 0;

  cudaStream_t stream_ = nullptr;
  int multiprocessors_ = 0;
};

}  // namespace leadnet::cuda
