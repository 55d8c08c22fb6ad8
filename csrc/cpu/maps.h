// Reads queries and keys, and takes them into an attribute space.
#pragma once

#include "cpu/parallel.h"
#include "math/arguments.h"

namespace leadnet::cpu {
namespace {

// One mapped row's dropout factors.
template <class T>
LEADNET_HD Vec<T> dropout_factors(const Dropout& dropout, uint32_t row_key, int64_t d) {
  const auto columns = lane_numbers<uint32_t, kLanes<T>>() + uint32_t(d);
  if constexpr (std::is_same_v<T, float>) {
    return dropout.factor(row_key, columns, splat<Vec<T>>(T(dropout.gain)));
  } else {
    Vec<T> factors;
    for (int i = 0; i < kLanes<T>; ++i)
      factors[i] = dropout.factor(row_key, columns[i], dropout.gain);
    return factors;
  }
}

// The diagonal maps of one call. An absent scale is 1 and an absent shift is 0.
template <class T>
class Maps {
 public:
  explicit Maps(const AttributeArgs& a)
      : a_(a), width(padded<T>(a.D)), identity(!a.in.scale && !a.in.shift && !a.dropout.seed) {
    T* neutral = neutral_.filled(2 * width);
    std::fill_n(neutral, width, T(1));
    ones = neutral, zeros = neutral + width;
    const auto rows = [&](const View& map, const T* absent, Buffer<T>& scratch) {
      return map ? vector_rows(map, 0, a.C, map.stride[2], a.D, map.stride[3], scratch)
                 : Rows<T>{absent, 0};
    };
    scale = rows(a.in.scale, ones, scales_);
    shift = rows(a.in.shift, zeros, shifts_);
  }

  uint32_t dropout_key(Side side, int64_t b, int64_t row, int64_t c) const {
    const int64_t rows = side == Side::query ? a_.Q : a_.N;
    return a_.dropout.seed ? dropout_row_key(*a_.dropout.seed, side, (b * rows + row) * a_.C + c)
                           : 0;
  }

  // Calls f(d, vector) along the mapped row, from a whole vector's start on.
  template <class F>
  LEADNET_HD void map_row(const T* x, Side side, int64_t b, int64_t row, int64_t c, Range columns,
                          F f) const {
    const T *s = scale[c], *t = shift[c];
    const auto along = [&, end = std::min(a_.D, columns.end)](auto mapped) LEADNET_INLINE {
      int64_t d = columns.begin;
      for (; d + kLanes<T> <= end; d += kLanes<T>) f(d, mapped(d, load(x + d)));
      if (d < end) f(d, mapped(d, load(x + d, int(end - d))));
    };
    if (identity) return along([](int64_t, Vec<T> v) { return v; });
    const auto affine = [&](int64_t d, Vec<T> v) { return v * load(s + d) + load(t + d); };
    if (!a_.dropout.seed) return along(affine);
    const Dropout dropout = a_.dropout;
    const uint32_t key = dropout_key(side, b, row, c);
    along([&](int64_t d, Vec<T> v) { return affine(d, v) * dropout_factors<T>(dropout, key, d); });
  }

 private:
  const AttributeArgs& a_;
  Buffer<T> neutral_, scales_, shifts_;

 public:
  const int64_t width;  // D in whole vectors
  const bool identity;
  const T *ones, *zeros;
  Rows<T> scale, shift;
};

// Some rows of the queries or of the keys. They are read once for all attributes, unless each
// attribute has its own.
template <class T>
class Source {
 public:
  Source(const AttributeArgs& a, Side side)
      : view_(side == Side::query ? a.in.query : a.in.key),
        width_(a.D),
        shared(a.C > 1 && view_.size[2] == 1),
        ragged(!shared && view_ && view_.dtype == kDType<T> && view_.stride[3] == 1) {}

  Rows<T> rows(int64_t b, Range range, int64_t c) {
    const int64_t at = view_.offset(b, range.begin, c);
    changed = at != at_ || range.size() != count_;
    if (changed) {
      rows_ = ragged ? Rows<T>{view_.as<T>() + at, view_.stride[1]}
                     : vector_rows(view_, at, range.size(), view_.stride[1], width_,
                                   view_.stride[3], scratch_);
      at_ = at, count_ = range.size();
    }
    return rows_;
  }

 private:
  const View& view_;
  int64_t width_, at_ = -1, count_ = -1;
  Rows<T> rows_{};
  Buffer<T> scratch_;

 public:
  const bool shared;     // several attributes read the same rows
  const bool ragged;     // rows are read in place, so they end at their width
  bool changed = false;  // the last call gave other rows than the one before
};

}  // namespace
}  // namespace leadnet::cpu
