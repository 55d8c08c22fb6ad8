// Between torch's tensors and the kernels' views.
//
// Python checks users' arguments first, with better messages. The checks here are the ones that
// memory safety needs, since anyone can call torch.ops.leadnet.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "math/arguments.h"
#include "ops/pages.h"

namespace leadnet::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Sizes = std::initializer_list<int64_t>;

// Python sees a ValueError.
inline void require(bool ok, const char* name, const char* problem) {
  if (!ok) throw std::invalid_argument(std::string(name) + " " + problem);
}

template <class Enum>
Enum enumerator(const char* name, int64_t value, Enum last) {
  require(value >= 0 && value <= int64_t(last), name, "is not a known option");
  return Enum(value);
}

inline ScalarType scalar_type(DType accumulator) {
  return accumulator == DType::f64 ? ScalarType::Double : ScalarType::Float;
}

inline DType accumulator_of(std::initializer_list<const View*> views) {
  for (const View* view : views) {
    if (view->dtype == DType::f64) return DType::f64;
  }
  return DType::f32;
}

// The length of an axis counted from the end.
inline int64_t extent(const char* name, const Tensor& t, int64_t from_end) {
  require(t.dim() >= from_end, name, "has too few dimensions");
  return t.sizes()[t.dim() - from_end];
}

// In a shape: the view has this axis and the tensor does not.
constexpr int64_t kAbsent = -1;

// One op call, on the device of its first tensor. Axis 0 of every shape is the batch, which
// tensors may leave out: inputs are aligned from the right, as in broadcasting.
class Call {
 public:
  Call(const Tensor& first, int64_t unbatched_rank)
      : first_(first), batched_(first.dim() > unbatched_rank) {
    cpu_ = first.is_cpu();
    index_ = cpu_ ? -1 : first.get_device_index();
  }

  int64_t batch() const { return batched_ ? first_.sizes()[0] : 1; }

  // A float tensor of exactly this shape.
  View exact(const char* name, const Tensor& t, Sizes shape) const {
    return floating(name, view(name, t, shape, false));
  }
  // An optional float tensor whose sizes of 1 broadcast.
  View broadcast(const char* name, const Optional& t, Sizes shape) const {
    return t ? floating(name, view(name, *t, shape, true)) : View{};
  }
  RowLabels row_labels(const Tensor& labels, const Optional& mask, int64_t rows) const {
    RowLabels out{view("labels", labels, {batch(), rows}, true), View{}};
    require(out.labels.dtype == DType::i64, "labels", "must be int64");
    if (mask) {
      out.mask = view("mask", *mask, {batch(), rows}, true);
      require(out.mask.dtype == DType::boolean, "mask", "must be bool");
    }
    return out;
  }
  // The data of a dense tensor that an earlier call made.
  template <class T = void>
  T* dense(const char* name, const Tensor& t, ScalarType type, int64_t numel) const {
    check_device(name, t);
    require(t.scalar_type() == type && t.numel() == numel && t.is_contiguous(), name,
            "is not what the forward call returned, or that call was made without gradients");
    return static_cast<T*>(t.data_ptr());
  }

  // A dense output. The batch axis is dropped if the first tensor has none.
  Tensor empty(Sizes shape, ScalarType type) const {
    int64_t sizes[4], rank = 0;
    for (const int64_t* size = shape.begin() + !batched_; size < shape.end(); ++size) {
      if (*size != kAbsent) sizes[rank++] = *size;
    }
    return allocate(sizes, rank, type);
  }
  Tensor flat(int64_t numel, ScalarType type) const { return allocate(&numel, 1, type); }
  Tensor scalar(ScalarType type) const { return allocate(nullptr, 0, type); }

  // If `needed`, appends an uninitialised gradient for `t` and returns its view.
  View gradient(std::vector<Tensor>& all, bool needed, const Optional& t, Sizes shape) const {
    if (!needed) return {};
    require(t.has_value(), "needs", "names an absent tensor");
    all.push_back(allocate(t->sizes().data(), t->dim(), t->scalar_type()));
    return view("gradient", all.back(), shape, true);
  }

 private:
  // Straight through the C shim: a boxed aten::empty costs several times as much.
  Tensor allocate(const int64_t* sizes, int64_t rank, ScalarType type) const {
    int64_t strides[4], step = 1;
    require(rank <= 4, "a tensor", "has too many dimensions");
    for (int64_t i = rank - 1; i >= 0; --i) {
      strides[i] = step;
      step *= sizes[i] > 0 ? sizes[i] : 1;
    }
    const int32_t dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
    const int32_t device = cpu_ ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
    AtenTensorHandle handle;
    if (aoti_torch_empty_strided(rank, sizes, strides, dtype, device, index_, &handle) != 0) {
      throw std::runtime_error("out of memory for a tensor of " + std::to_string(step) +
                               " elements");
    }
    Tensor t(handle);
    if (cpu_ && step > 1 << 16) prefer_huge_pages(t.data_ptr(), t.numel() * t.element_size());
    return t;
  }

  void check_device(const char* name, const Tensor& t) const {
    require(cpu_ ? t.is_cpu() : t.is_cuda() && t.get_device_index() == index_, name,
            "is on another device");
  }

  static View floating(const char* name, const View& view) {
    require(view.dtype <= DType::bf16, name, "must have a floating-point dtype");
    return view;
  }

  static DType dtype_of(const char* name, const Tensor& t) {
    switch (t.scalar_type()) {
      case ScalarType::Float:
        return DType::f32;
      case ScalarType::Double:
        return DType::f64;
      case ScalarType::Half:
        return DType::f16;
      case ScalarType::BFloat16:
        return DType::bf16;
      case ScalarType::Long:
        return DType::i64;
      case ScalarType::Bool:
        return DType::boolean;
      default:
        throw std::invalid_argument(std::string(name) + " has an unsupported dtype");
    }
  }

  View view(const char* name, const Tensor& t, Sizes shape, bool broadcasts) const {
    check_device(name, t);
    View out;
    out.dtype = dtype_of(name, t);
    const auto sizes = t.sizes(), strides = t.strides();
    int64_t left = int64_t(sizes.size());
    for (int64_t axis = int64_t(shape.size()) - 1; axis >= 0; --axis) {
      const int64_t expected = shape.begin()[axis];
      if (expected == kAbsent) continue;
      const int64_t size = left > 0 ? sizes[--left] : 1;
      require(size == expected || (broadcasts && size == 1), name, "has the wrong shape");
      out.size[axis] = size;
      out.stride[axis] = size == 1 ? 0 : strides[left];
    }
    require(left == 0, name, "has too many dimensions");
    out.data = out.numel() > 0 ? t.data_ptr() : nullptr;
    return out;
  }

  const Tensor& first_;
  bool batched_, cpu_;
  int32_t index_;
};

}  // namespace leadnet::ops
