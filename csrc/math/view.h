// Tensors as kernels see them: no torch types, any strides, and a dtype known at run time.
#pragma once

#include <cstring>

#include "math/number.h"

namespace leadnet {

enum class DType : int { f32, f64, f16, bf16, i64, boolean };

template <class To, class From>
LEADNET_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  LEADNET_HD explicit BFloat16(float x) : bits(uint16_t(rounded(x, bit_cast<uint32_t>(x)))) {}
  // The nearest bfloat16's bits, for a float x with the bits u, or for vectors of them.
  template <class V, class U>
  static LEADNET_HD U rounded(V x, U u) {
    return x != x ? U{} + 0x7fc0 : (u + 0x7fff + ((u >> 16) & 1)) >> 16;
  }
  LEADNET_HD operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
#ifdef __CUDA_ARCH__
  LEADNET_HD explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  LEADNET_HD operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
#else
  // Branch-free, so that loops over rows vectorise.
  LEADNET_HD explicit Half(float x) {
    const uint32_t u = bit_cast<uint32_t>(x), size = u & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - (126u << 23);
    const uint32_t special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const uint32_t finite = size < (113u << 23) ? subnormal : normal;
    bits = uint16_t((size >= (143u << 23) ? special : finite) | ((u >> 16) & 0x8000));
  }
  LEADNET_HD operator float() const {
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224u : 112u) << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
    return bit_cast<float>((size < 0x400 ? subnormal : normal) | (uint32_t(bits & 0x8000) << 16));
  }
#endif
};

// Up to four axes, named by the op. An absent or broadcast axis has size 1 and stride 0. A view of
// a gradient is dense, and must receive the sum over such axes. `data` is null for an absent or
// empty tensor.
struct View {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t size[4] = {1, 1, 1, 1};
  int64_t stride[4] = {0, 0, 0, 0};

  LEADNET_HD explicit operator bool() const { return data != nullptr; }
  LEADNET_HD int64_t numel() const { return size[0] * size[1] * size[2] * size[3]; }
  LEADNET_HD int64_t offset(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
  template <class S>
  LEADNET_HD S* as() const {
    return static_cast<S*>(data);
  }
  template <class T>
  LEADNET_HD T load(int64_t at) const {
    if (dtype == DType::f32) return T(as<float>()[at]);
    if (dtype == DType::bf16) return T(float(as<BFloat16>()[at]));
    if (dtype == DType::f16) return T(float(as<Half>()[at]));
    return T(as<double>()[at]);
  }
  template <class T>
  LEADNET_HD void store(int64_t at, T x) const {
    if (dtype == DType::f32) {
      as<float>()[at] = float(x);
    } else if (dtype == DType::bf16) {
      as<BFloat16>()[at] = BFloat16(float(x));
    } else if (dtype == DType::f16) {
      as<Half>()[at] = Half(float(x));
    } else {
      as<double>()[at] = double(x);
    }
  }
};

// Labels and the optional mask, both [B, M].
struct RowLabels {
  View labels, mask;

  LEADNET_HD int64_t operator()(int64_t b, int64_t m) const {
    return labels.as<int64_t>()[labels.offset(b, m)];
  }
  LEADNET_HD bool same_in_every_episode() const { return !labels.stride[0] && !mask.stride[0]; }
  LEADNET_HD bool kept(int64_t b, int64_t m) const {
    return !mask || mask.as<uint8_t>()[mask.offset(b, m)];
  }
};

}  // namespace leadnet
