// Scratch memory, and rows of any dtype and stride as whole vectors of the accumulator's type.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "cpu/simd.h"
#include "ops/pages.h"

namespace leadnet::cpu {
namespace {

template <class T>
constexpr DType kDType = std::is_same_v<T, float> ? DType::f32 : DType::f64;

template <class T>
int64_t padded(int64_t width) {
  return round_up(width, kLanes<T>);
}

// Aligned, uninitialised memory.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) { reserve(count); }

  // Room for `count` elements. Growing loses the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      memory_.reset(new char[count * sizeof(T) + 64]);
      data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_.get()) + 63) & ~63ull);
      capacity_ = count;
      prefer_huge_pages(data_, count * sizeof(T));
    }
    return data_;
  }
  T* filled(int64_t count, T value = T{}) {
    std::fill_n(reserve(count), count, value);
    return data_;
  }
  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  std::unique_ptr<char[]> memory_;
  T* data_ = nullptr;
  int64_t capacity_ = -1;
};

// Calls f with the view's data as a typed pointer.
template <class F>
LEADNET_HD void with_storage(const View& view, F f) {
  switch (view.dtype) {
    case DType::f32:
      return f(view.as<float>());
    case DType::bf16:
      return f(view.as<BFloat16>());
    case DType::f16:
      return f(view.as<Half>());
    default:
      return f(view.as<double>());
  }
}

// Converts `width` elements. A last vector overlaps the one before it, which spares a scalar tail.
template <class To, class From>
LEADNET_HD void convert(const From* __restrict from, int64_t width, To* __restrict to) {
  constexpr int L = kLanes<float>;
  const auto some = [&](int64_t d) LEADNET_INLINE {
    if constexpr (std::is_same_v<From, BFloat16> && std::is_same_v<To, float>) {
      Vec<uint16_t, L> bits;
      memcpy(&bits, from + d, sizeof(bits));
      store(to + d, Vec<float>(widened(bits) << 16));
    } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, BFloat16>) {
      const Vec<float> x = load(from + d);
      const auto bits = narrowed(BFloat16::rounded(x, Vec<uint32_t>(x)));
      memcpy(static_cast<void*>(to + d), &bits, sizeof(bits));
    } else if constexpr (std::is_same_v<From, To>) {
      memcpy(to + d, from + d, L * sizeof(To));
    } else {
      _Pragma("GCC unroll 1") for (int i = 0; i < L; ++i) to[d + i] = To(from[d + i]);
    }
  };
  if (width < L) {
    _Pragma("GCC unroll 1") for (int64_t d = 0; d < width; ++d) to[d] = To(from[d]);
    return;
  }
  for (int64_t d = 0; d + L < width; d += L) some(d);
  some(width - L);
}

template <class T>
void read_row(const View& view, int64_t at, int64_t stride, int64_t width, T* __restrict to) {
  with_storage(view, [&](const auto* data) {
    if (stride == 1) return convert(data + at, width, to);
    for (int64_t d = 0; d < width; ++d) to[d] = T(data[at + d * stride]);
  });
}

// read_row, then zeros up to a whole vector.
template <class T>
void read_padded(const View& view, int64_t at, int64_t stride, int64_t width, T* to) {
  if (view.dtype == kDType<T> && stride == 1) {
    for (int64_t d = 0; d < width; d += kLanes<T>) {
      store(to + d, load(view.as<T>() + at + d, lanes_left<T>(d, width)));
    }
    return;
  }
  if (width % kLanes<T>) store(to + padded<T>(width) - kLanes<T>, Vec<T>{});
  read_row(view, at, stride, width, to);
}

template <class T>
void write_row(const View& view, int64_t at, int64_t width, const T* from) {
  with_storage(view, [&](auto* data) { convert(from, width, data + at); });
}

inline void fill(const View& dense, float value) {
  if (!dense) return;
  with_storage(dense, [&]<class S>(S* data) { std::fill_n(data, dense.numel(), S(value)); });
}

// Rows that can be read in whole vectors; what lies past their width is 0.
template <class T>
struct Rows {
  const T* data;
  int64_t stride;

  const T* operator[](int64_t row) const { return data + row * stride; }
};

template <class T>
bool has_vector_rows(const View& view, int64_t width, int64_t stride) {
  return view && view.dtype == kDType<T> && stride == 1 && width % kLanes<T> == 0;
}

// `count` rows of a view, in place if they already have that form, otherwise copied to `scratch`.
template <class T>
Rows<T> vector_rows(const View& view, int64_t at, int64_t count, int64_t row_stride, int64_t width,
                    int64_t stride, Buffer<T>& scratch) {
  if (has_vector_rows<T>(view, width, stride)) return {view.as<T>() + at, row_stride};
  const int64_t wide = padded<T>(width);
  T* to = scratch.reserve(count * wide);
  for (int64_t i = 0; i < count; ++i) {
    read_padded(view, at + i * row_stride, stride, width, to + i * wide);
  }
  return {to, wide};
}

}  // namespace
}  // namespace leadnet::cpu
