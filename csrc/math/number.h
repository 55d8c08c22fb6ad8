// The arithmetic that formulas are written in. A formula is a template over V, which is float or
// double on CUDA and a SIMD vector of them on the CPU: both have the operators and `m ? a : b`.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define LEADNET_HD __host__ __device__ __forceinline__
#else
#define LEADNET_HD inline __attribute__((always_inline))
#endif

namespace leadnet {

// The functions that operators cannot express. cpu/simd.h adds the vector types.
template <class V>
struct Number;

template <>
struct Number<float> {
  using Scalar = float;
  static constexpr float lowest = -FLT_MAX;
  static LEADNET_HD float exp(float x) { return expf(x); }
  static LEADNET_HD float log(float x) { return logf(x); }
  static LEADNET_HD float sqrt(float x) { return sqrtf(x); }
};

template <>
struct Number<double> {
  using Scalar = double;
  static constexpr double lowest = -DBL_MAX;
  static LEADNET_HD double exp(double x) { return ::exp(x); }
  static LEADNET_HD double log(double x) { return ::log(x); }
  static LEADNET_HD double sqrt(double x) { return ::sqrt(x); }
};

template <class V>
using ScalarOf = typename Number<V>::Scalar;

// x in every lane. Subtracting zero keeps every bit of x, so it costs nothing.
template <class V>
LEADNET_HD V splat(ScalarOf<V> x) {
  return x - V{};
}

template <class V>
LEADNET_HD V minus_infinity() {
  return splat<V>(-INFINITY);
}

template <class V>
LEADNET_HD V not_a_number() {
  return splat<V>(NAN);
}

LEADNET_HD int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

LEADNET_HD int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A running log Σ e^x at one exponential per term. Terms of -inf add nothing; NaN spreads.
template <class V>
struct LogSumExp {
  V top = splat<V>(Number<ScalarOf<V>>::lowest);
  V sum = V{};

  // Adds `count` times e^x.
  LEADNET_HD void add(V x, V count = splat<V>(1)) {
    const auto higher = x > top;
    const V ratio = Number<V>::exp(higher ? top - x : x - top);
    sum = higher ? sum * ratio + count : count * ratio + sum;
    top = higher ? x : top;
  }
  // The same in two passes: look_at every term, then add_seen each, which returns e^(x - top).
  LEADNET_HD void look_at(V x) { top = x > top ? x : top; }
  LEADNET_HD V add_seen(V x) {
    const V ratio = Number<V>::exp(x - top);
    sum += ratio;
    return ratio;
  }
  LEADNET_HD void merge(const LogSumExp& other) { add(other.top, other.sum); }
  LEADNET_HD V value() const { return top + Number<V>::log(sum); }
  // log(sum) and 1 / sum, both 0 when there are no terms, so that no NaN comes of masking.
  LEADNET_HD V log_sum() const { return sum == V{} ? V{} : Number<V>::log(sum); }
  LEADNET_HD V inverse_sum() const { return sum == V{} ? V{} : 1 / sum; }
};

}  // namespace leadnet
