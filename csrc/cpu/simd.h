// SIMD vectors of LEADNET_VECTOR_BYTES, in the vector extensions of GCC and Clang.
#pragma once

#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "math/view.h"

#define LEADNET_INLINE __attribute__((always_inline))
#define LEADNET_UNROLL _Pragma("GCC unroll 32")

namespace leadnet {
namespace cpu {
namespace {

constexpr int kVectorBytes = LEADNET_VECTOR_BYTES;
#if LEADNET_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;
// Integers as wide as T. A comparison of vectors gives -1 in each lane where it holds.
template <class T>
using IntOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using Mask = Vec<IntOf<T>>;

template <class T>
LEADNET_HD Vec<T> load(const T* from) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class T>
LEADNET_HD void store(T* to, Vec<T> v) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// Stops the compiler from loading a value again for each use.
template <class V>
LEADNET_HD V in_register(V v) {
#if defined(__AVX512F__) || (defined(__AVX2__) && LEADNET_VECTOR_BYTES == 32)
  asm("" : "+v"(v));
#endif
  return v;
}

template <class I, int Lanes = kLanes<I>>
LEADNET_HD Vec<I, Lanes> lane_numbers() {
  Vec<I, Lanes> lanes{};
  LEADNET_UNROLL for (int i = 0; i < Lanes; ++i) lanes[i] = I(i);
  return lanes;
}

template <class T>
LEADNET_HD Mask<T> first_lanes(int count) {
  return lane_numbers<IntOf<T>>() < count;
}

// The first `count` lanes; the others are 0, and their memory is not touched.
template <class T>
LEADNET_HD Vec<T> load(const T* from, int count) {
  if (count == kLanes<T>) return load(from);
  if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
#elif defined(__AVX2__) && LEADNET_VECTOR_BYTES == 32
    return _mm256_maskload_ps(from, __m256i(first_lanes<T>(count)));
#endif
  }
  Vec<T> v{};
  LEADNET_UNROLL for (int i = 0; i < kLanes<T>; ++i) v[i] = i < count ? from[i] : T(0);
  return v;
}

template <class T>
LEADNET_HD void store(T* to, Vec<T> v, int count) {
  if (count == kLanes<T>) return store(to, v);
  if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__)
    return _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), v);
#elif defined(__AVX2__) && LEADNET_VECTOR_BYTES == 32
    // In pieces, since AMD's processors take some 40 steps over a masked store.
    __m128 piece = _mm256_castps256_ps128(v);
    if (count & 4) _mm_storeu_ps(to, piece), to += 4, piece = _mm256_extractf128_ps(v, 1);
    if (count & 2) memcpy(to, &piece, 8), to += 2, piece = _mm_movehl_ps(piece, piece);
    if (count & 1) _mm_store_ss(to, piece);
    return;
#endif
  }
  LEADNET_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) to[i] = v[i];
  }
}

template <class T>
LEADNET_HD int lanes_left(int64_t at, int64_t end) {
  return end - at < kLanes<T> ? int(end - at) : kLanes<T>;
}

// Calls f(i) for the first `count` lanes, with each i a constant.
template <class T, class F>
LEADNET_HD void each_lane(int count, F f) {
  LEADNET_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) f(i);
  }
}

// Between 16-bit and 32-bit lanes. GCC would split the generic conversions of AVX2 in two.
LEADNET_HD Vec<uint32_t> widened(Vec<uint16_t, kLanes<float>> v) {
#if defined(__AVX2__) && LEADNET_VECTOR_BYTES == 32
  return Vec<uint32_t>(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, Vec<uint32_t>);
#endif
}

LEADNET_HD Vec<uint16_t, kLanes<float>> narrowed(Vec<uint32_t> v) {
  using Narrow = Vec<uint16_t, kLanes<float>>;
#if defined(__AVX2__) && LEADNET_VECTOR_BYTES == 32
  const __m256i all = __m256i(v);
  return Narrow(_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
#else
  return __builtin_convertvector(v, Narrow);
#endif
}

// Bit i is lane i.
template <class T>
LEADNET_HD unsigned lane_bits(Mask<T> mask) {
  if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__) && LEADNET_VECTOR_BYTES == 32
    return _mm256_movemask_ps(__m256(mask));
#elif defined(__SSE2__) && LEADNET_VECTOR_BYTES == 16
    return _mm_movemask_ps(__m128(mask));
#endif
  }
  unsigned bits = 0;
  LEADNET_UNROLL for (int i = 0; i < kLanes<T>; ++i) bits |= unsigned(mask[i] & 1) << i;
  return bits;
}

// Adds a vector's halves until `Lanes` are left.
template <int Lanes, class V>
LEADNET_HD auto fold(V v) {
  constexpr int have = sizeof(v) / sizeof(v[0]);
  if constexpr (have <= Lanes) {
    return v;
  } else if constexpr (have == 16) {
    return fold<Lanes>(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
                       __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15));
  } else if constexpr (have == 8) {
    return fold<Lanes>(__builtin_shufflevector(v, v, 0, 1, 2, 3) +
                       __builtin_shufflevector(v, v, 4, 5, 6, 7));
  } else {
    return __builtin_shufflevector(v, v, 0, 1) + __builtin_shufflevector(v, v, 2, 3);
  }
}

template <class V>
LEADNET_HD auto sum_lanes(V v) {
  const auto pair = fold<2>(v);
  return pair[0] + pair[1];
}

// Lane l of the result is lane pick(l) of a and b laid end to end.
template <class V, class Pick>
LEADNET_HD V shuffled(V a, V b, Pick) {
  return [&]<int... L>(std::integer_sequence<int, L...>) LEADNET_INLINE {
    return __builtin_shufflevector(a, b, Pick{}(L)...);
  }(std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>{});
}

// Combines all lanes with f, and leaves the result in each.
template <int Step = 1, class V, class F>
LEADNET_HD V across_lanes(V v, F f) {
  if constexpr (Step == sizeof(v) / sizeof(v[0])) {
    return v;
  } else {
    return across_lanes<2 * Step>(f(v, shuffled(v, v, [](int l) { return l ^ Step; })), f);
  }
}

// Transposes a square of vectors, by swapping ever smaller blocks.
template <class T, int Block = kLanes<T> / 2>
LEADNET_HD void transpose(Vec<T> (&v)[kLanes<T>]) {
  constexpr int L = kLanes<T>;
  LEADNET_UNROLL for (int i = 0; i < L; ++i) {
    if (i & Block) continue;
    const Vec<T> a = v[i], b = v[i + Block];
    v[i] = shuffled(a, b, [](int l) { return l & Block ? L + l - Block : l; });
    v[i + Block] = shuffled(a, b, [](int l) { return l & Block ? L + l : l + Block; });
  }
  if constexpr (Block > 1) transpose<T, Block / 2>(v);
}

template <class T>
LEADNET_HD void store_strided(T* to, int64_t stride, Vec<T> v, int count) {
  if (stride == 1) return store(to, v, count);
  each_lane<T>(count, [&](int l) LEADNET_INLINE { to[l * stride] = v[l]; });
}

// to[l * stride + j] = vector(j)[l], for `count` lanes and `size` vectors.
template <class T, class F>
LEADNET_HD void store_transposed(T* to, int64_t stride, int count, int64_t size, F vector) {
  constexpr int L = kLanes<T>;
  int64_t j = 0;
  for (; j + L / 2 < size && count > 2; j += L) {
    const int width = lanes_left<T>(j, size);
    Vec<T> v[L];
    LEADNET_UNROLL for (int i = 0; i < L; ++i) v[i] = i < width ? vector(j + i) : Vec<T>{};
    transpose<T>(v);
    each_lane<T>(count, [&](int l) LEADNET_INLINE { store(to + l * stride + j, v[l], width); });
  }
  for (; j < size; ++j) store_strided(to + j, stride, vector(j), count);
}

// sum_lanes of each vector, bit for bit, with the shuffles of four floats shared.
template <int Count, class T>
LEADNET_HD void sum_each(const Vec<T>* v, T* sums) {
  constexpr int grouped = std::is_same_v<T, float> ? Count / 4 * 4 : 0;
  if constexpr (grouped > 0) {
    const auto halve = [](Vec<float, 4> a, Vec<float, 4> b) {
      return __builtin_shufflevector(a, b, 0, 1, 4, 5) + __builtin_shufflevector(a, b, 2, 3, 6, 7);
    };
    LEADNET_UNROLL for (int i = 0; i < grouped; i += 4) {
      const auto a = halve(fold<4>(v[i]), fold<4>(v[i + 1]));
      const auto b = halve(fold<4>(v[i + 2]), fold<4>(v[i + 3]));
      const auto four =
          __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
      memcpy(sums + i, &four, sizeof(four));
    }
  }
  LEADNET_UNROLL for (int i = grouped; i < Count; ++i) sums[i] = sum_lanes(v[i]);
}

// Covers `width`, in whole vectors, with calls of f(number of vectors as a constant, first column).
template <class T, int W = kRegisters / 4, class F>
LEADNET_HD void strips(int64_t width, F&& f, int64_t h = 0) {
  for (; h + W * kLanes<T> <= width; h += W * kLanes<T>) f(std::integral_constant<int, W>{}, h);
  if constexpr (W > 1) strips<T, 1>(width, f, h);
}

// Calls f(std::integral_constant<int, value>) for a value in First..Last.
template <int First, int Last, class F>
LEADNET_HD void with_constant(int64_t value, F&& f) {
  if constexpr (First < Last) {
    if (value != Last) return with_constant<First, Last - 1>(value, f);
  }
  f(std::integral_constant<int, Last>{});
}

}  // namespace
}  // namespace cpu

template <>
struct Number<cpu::Vec<double>> {
  using Scalar = double;
  using V = cpu::Vec<double>;

  template <class F>
  static LEADNET_HD V each(V x, F f) {
    for (int i = 0; i < cpu::kLanes<double>; ++i) x[i] = f(x[i]);
    return x;
  }
  static LEADNET_HD V exp(V x) {
    return each(x, [](double y) { return ::exp(y); });
  }
  static LEADNET_HD V log(V x) {
    return each(x, [](double y) { return ::log(y); });
  }
  static LEADNET_HD V sqrt(V x) {
    return each(x, [](double y) { return ::sqrt(y); });
  }
};

// exp and log are good to about one unit in the last place.
template <>
struct Number<cpu::Vec<float>> {
  using Scalar = float;
  using V = cpu::Vec<float>;
  using Bits = cpu::Vec<uint32_t>;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;

  // 2^n e^r with |r| <= ln(2) / 2. Results below 3e-38 are 0, so that none is subnormal.
  static LEADNET_HD V exp(V x) {
    constexpr float kRound = 0x1.8p23f;
    const V low = -86.5f - V{}, high = 89.f - V{};
    V y = low > x ? low : x;
    y = high < y ? high : y;
    const V shifted = y * 1.44269504f + kRound, n = shifted - kRound;
    const V r = y - n * kLn2High - n * kLn2Low;
    // 2 e^r, in pairs of terms: the chain of dependent steps is what takes the time.
    const V r2 = r * r,
            high_terms = (r * (2.f / 5040) + 2.f / 720) * r2 + (r * (2.f / 120) + 2.f / 24);
    const V twice = (high_terms * r2 + (r * (2.f / 6) + 1)) * r2 + (r + r) + 2;
    return x < low ? V{} : twice * V((Bits(shifted) + 126) << 23);
  }

  // e ln(2) + 2 atanh((m - 1) / (m + 1)) with x = 2^e m and m near 1.
  static LEADNET_HD V log(V x) {
    const auto tiny = x < FLT_MIN;
    const Bits bits = Bits(tiny ? x * 0x1p24f : x);
    const auto exponent = cpu::Mask<float>(bits - 0x3f3504f3) >> 23;
    const V f = V(bits - (Bits(exponent) << 23)) - 1;
    const V e = __builtin_convertvector(exponent + (tiny & -24), V), s = f / (f + 2), z = s * s;
    const V series = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
    const V out = e * kLn2High + (e * kLn2Low + (f - s * (f - series)));
    const V edge = x == 0 ? -INFINITY - V{} : x > 0 ? x : NAN - V{};
    return ((x > 0) & (x < INFINITY)) ? out : edge;
  }

  static LEADNET_HD V sqrt(V x) {
    V root;
    for (int i = 0; i < cpu::kLanes<float>; ++i) root[i] = __builtin_sqrtf(x[i]);
    return root;
  }
};

}  // namespace leadnet
