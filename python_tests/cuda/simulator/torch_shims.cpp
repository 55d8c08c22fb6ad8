// Stands in for what the CUDA back end asks of torch: a device guard, a stream and memory.
#include <cuda_runtime.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" {

AOTITorchError aoti_torch_create_cuda_guard(int32_t, CUDAGuardHandle* guard) {
  *guard = nullptr;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_delete_cuda_guard(CUDAGuardHandle) { return AOTI_TORCH_SUCCESS; }

AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = simulator::current_stream();
  return AOTI_TORCH_SUCCESS;
}

decltype(aoti_torch_empty_strided) __real_aoti_torch_empty_strided;

// Every output and workspace starts as NaN, or as -1 in an integer type.
AOTITorchError __wrap_aoti_torch_empty_strided(int64_t rank, const int64_t* sizes,
                                               const int64_t* strides, int32_t dtype,
                                               int32_t device_type, int32_t device_index,
                                               AtenTensorHandle* tensor) {
  const AOTITorchError error = __real_aoti_torch_empty_strided(rank, sizes, strides, dtype,
                                                               device_type, device_index, tensor);
  if (error != AOTI_TORCH_SUCCESS) return error;
  void* data;
  int64_t bytes;
  aoti_torch_get_data_ptr(*tensor, &data);
  aoti_torch_get_storage_size(*tensor, &bytes);
  if (bytes > 0) std::memset(data, 0xff, bytes);
  return AOTI_TORCH_SUCCESS;
}
}
