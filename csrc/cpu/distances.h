// Distances between unit rows.
#pragma once

#include "cpu/pairs.h"
#include "cpu/parallel.h"
#include "math/arguments.h"

namespace leadnet::cpu {
namespace {

// The rows of one episode, normalised.
template <class T>
struct UnitRows {
  int64_t width = 0;
  Buffer<T> values, inverse_norms, shortfalls;

  void read(const View& view, const RowLabels& labels, int64_t b, int64_t count, int64_t D,
            bool threaded) {
    width = padded<T>(D);
    values.reserve(count * width), inverse_norms.reserve(count),
        shortfalls.filled(count + kLanes<T>);
    parallel_ranges(count, threaded ? kCopyCost * count * D : 0, [&](Range range) {
      const int64_t end = width;
      for (int64_t m = range.begin; m < range.end; ++m) {
        T* row = &values[m * end];
        if (labels.kept(b, m)) {
          read_padded(view, view.offset(b, m), view.stride[2], D, row);
        } else {
          std::fill_n(row, end, T(0));
        }
        Vec<T> squares{};
        for (int64_t d = 0; d < end; d += kLanes<T>) squares += load(row + d) * load(row + d);
        const T sum = sum_lanes(squares), inverse = inverse_norm(sum);
        for (int64_t d = 0; d < end; d += kLanes<T>) store(row + d, load(row + d) * inverse);
        inverse_norms[m] = inverse, shortfalls[m] = unit_shortfall(sum, inverse);
      }
    });
  }

  Rows<T> from(int64_t row) const { return {&values[row * width], width}; }
};

// Copies the blocks above the diagonal of a square matrix to their places below it.
template <class T>
void mirror(T* matrix, int64_t size, int64_t block, int64_t parts) {
  constexpr int L = kLanes<T>;
  parallel(parts, [&](int64_t part) {
    const auto edge = [&](int64_t i) {  // of shares with equal areas
      return round_up(int64_t(size * std::sqrt(double(i) / parts)), L);
    };
    for (int64_t r = edge(part); r < std::min(size, edge(part + 1)); r += L) {
      const int count = lanes_left<T>(r, size);
      store_transposed(matrix + r * size, size, count, r - r % block,
                       [&](int64_t m)
                           LEADNET_INLINE { return load(matrix + m * size + r, count); });
    }
  });
}

// One episode's matrix. Each of `parts` threads takes a run of blocks, and so has pages of its own.
// A symmetric matrix is computed on one side of the diagonal.
template <class T>
void fill_distances(const DistanceArgs& a, const UnitRows<T>& rows, const UnitRows<T>& refs, T* out,
                    int64_t parts) {
  constexpr int64_t kBlock = 32;
  const int64_t down = ceil_div(a.M, kBlock), across = ceil_div(a.R, kBlock);
  parallel(parts, [&](int64_t part) {
    const Range own = split(a.self ? down * (down + 1) / 2 : down * across, parts, part);
    T sums[kBlock * kBlock] = {};
    int64_t block = 0;
    for (int64_t m0 = 0; m0 < a.M; m0 += kBlock) {
      for (int64_t r0 = a.self ? m0 : 0; r0 < a.R; r0 += kBlock, ++block) {
        if (block < own.begin || block >= own.end) continue;
        const int64_t lines = std::min(kBlock, a.M - m0), columns = std::min(kBlock, a.R - r0);
        pair_sums<true>(refs.from(r0), columns, rows.from(m0), 0, lines, rows.width, sums, kBlock);
        for (int64_t m = 0; m < lines; ++m) {
          for (int64_t r = 0; r < columns; r += kLanes<T>) {
            const Vec<T> sum = load(sums + m * kBlock + r);
            const Vec<T> shortfalls = load(&refs.shortfalls[r0 + r]) + rows.shortfalls[m0 + m];
            store(out + (m0 + m) * a.R + r0 + r, unit_distance(a.distance, sum, shortfalls),
                  lanes_left<T>(r, columns));
          }
        }
      }
    }
  });
  if (a.self && a.M > kBlock) mirror(out, a.M, kBlock, parts);
}

template <class T>
void unit_distances(const DistanceArgs& a) {
  const double work = double(a.M) * a.R * (a.D + 16);
  const int64_t blocks = ceil_div(a.M, 32) * ceil_div(a.R, 32);
  const bool by_episode = a.B >= std::min(threads_for(work), blocks);
  parallel_ranges(a.B, by_episode ? a.B * work : 0, [&](Range episodes) {
    UnitRows<T> rows, refs;
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      rows.read(a.rows, a.self ? a.labels : RowLabels{}, b, a.M, a.D, !by_episode);
      if (!a.self) refs.read(a.refs, RowLabels{}, b, a.R, a.D, !by_episode);
      T* out = static_cast<T*>(a.distances) + b * a.M * a.R;
      fill_distances(a, rows, a.self ? rows : refs, out, by_episode ? 1 : threads_for(work));
    }
  });
}

// Whether a kept row of episode b is not finite, which shows on the matrix's diagonal.
template <class T>
bool has_nan_row(const DistanceArgs& a, int64_t b) {
  const T* distances = static_cast<const T*>(a.distances) + b * a.M * a.M;
  for (int64_t m = 0; m < a.M; ++m) {
    if (std::isnan(distances[m * (a.M + 1)])) return true;
  }
  return false;
}

}  // namespace
}  // namespace leadnet::cpu
