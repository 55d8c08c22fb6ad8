// Registers the CUDA kernels with torch, and runs each call on its tensors' device and on that
// device's current stream.
#include <memory>

#include "cuda/kernels.h"
#include "ops/register.h"

namespace leadnet::cuda {
namespace {

class Backend final : Device {
 public:
  explicit Backend(const ops::Tensor& first) : call_(first, first.dim()) {
    const int32_t index = first.get_device_index();
    CUDAGuardHandle guard;
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(index, &guard));
    guard_.reset(guard);
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
    stream_ = static_cast<cudaStream_t>(stream);
    check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, index));
  }

  void attribute_forward(const AttributeArgs& a) { cuda::attribute_forward(*this, a); }
  void attribute_backward(const AttributeArgs& a) { cuda::attribute_backward(*this, a); }
  void prototypes_forward(const PrototypeArgs& a) { cuda::prototypes_forward(*this, a); }
  void prototypes_backward(const PrototypeArgs& a) { cuda::prototypes_backward(*this, a); }
  void left_out_forward(const LeftOutArgs& a) { cuda::left_out_forward(*this, a); }
  void left_out_backward(const LeftOutArgs& a) { cuda::left_out_backward(*this, a); }
  void unit_distances(const DistanceArgs& a) { cuda::unit_distances(*this, a); }
  int64_t count_triplets(const MineArgs& a) { return cuda::count_triplets(*this, a); }
  void list_triplets(const MineArgs& a) { cuda::list_triplets(*this, a); }
  void loss_forward(const LossArgs& a) { cuda::loss_forward(*this, a); }
  void loss_backward(const LossArgs& a) { cuda::loss_backward(*this, a); }
  void pool_forward(const PoolArgs& a) { cuda::pool_forward(*this, a); }
  void pool_backward(const PoolArgs& a) { cuda::pool_backward(*this, a); }
  void pairs_forward(const PairArgs& a) { cuda::pairs_forward(*this, a); }
  void pairs_backward(const PairArgs& a) { cuda::pairs_backward(*this, a); }
  void average_forward(const AverageArgs& a) { cuda::average_forward(*this, a); }
  void average_backward(const AverageArgs& a) { cuda::average_backward(*this, a); }

 private:
  // From torch's caching allocator, which works during graph capture. It may be freed while the
  // kernels are still queued, since it is reused only by later work on the same stream.
  void* allocate(int64_t bytes) override {
    return workspaces_.emplace_back(call_.flat(bytes, ops::ScalarType::Byte)).data_ptr();
  }

  ops::Call call_;
  std::unique_ptr<CUDAGuardOpaque, decltype(&aoti_torch_delete_cuda_guard)> guard_{
      nullptr, aoti_torch_delete_cuda_guard};
  std::vector<ops::Tensor> workspaces_;
};

}  // namespace
}  // namespace leadnet::cuda

// The simulator takes the CPU's place.
#ifdef LEADNET_SIMULATED
STABLE_TORCH_LIBRARY_IMPL(leadnet, CPU, m) {
#else
STABLE_TORCH_LIBRARY_IMPL(leadnet, CUDA, m) {
#endif
  leadnet::ops::register_kernels<leadnet::cuda::Backend>(m);
}
