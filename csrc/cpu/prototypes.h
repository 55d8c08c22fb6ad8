// Class means. They are summed in double, so that a large class loses nothing.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "cpu/parallel.h"
#include "math/arguments.h"

namespace leadnet::cpu {
namespace {

inline void check_labels(const RowLabels& rows, int64_t B, int64_t M, int64_t classes,
                         const char* name) {
  for (int64_t b = 0; b < B; ++b) {
    for (int64_t m = 0; m < M; ++m) {
      if (!rows.kept(b, m) || (rows(b, m) >= 0 && rows(b, m) < classes)) continue;
      throw std::invalid_argument("labels must be in 0.." + std::to_string(classes - 1) + " when " +
                                  name + "=" + std::to_string(classes) + ", got " +
                                  std::to_string(rows(b, m)));
    }
  }
}

template <class T>
void prototypes_forward(const PrototypeArgs& a) {
  check_labels(a.rows, a.B, a.M, a.N, "n_way");
  parallel_ranges(a.B * a.N, kCopyCost * a.B * (a.M + a.N) * a.D, [&](Range classes) {
    // Each class's rows form a chain: `first` has its start, and `next` leads from row to row.
    Buffer<int64_t> first, next(a.M);
    Buffer<double> total;
    Buffer<T> scratch;
    const int64_t width = a.D;
    for (int64_t i = classes.begin; i < classes.end; ++i) {
      const int64_t b = i / a.N, n = i % a.N;
      if (n == 0 || i == classes.begin) {
        first.filled(a.N, -1);
        for (int64_t m = a.M - 1; m >= 0; --m) {
          if (a.rows.kept(b, m)) next[m] = std::exchange(first[a.rows(b, m)], m);
        }
      }
      double* __restrict sum = total.filled(width);
      int64_t count = 0;
      for (int64_t m = first[n]; m >= 0; m = next[m], ++count) {
        const T* row = vector_rows(a.support, a.support.offset(b, m), 1, 0, width,
                                   a.support.stride[2], scratch)[0];
        for (int64_t d = 0; d < width; ++d) sum[d] += row[d];
      }
      a.count[i] = count;
      T* __restrict mean = a.mean.as<T>() + i * width;
      const double share = count ? 1.0 / count : 0.0;
      for (int64_t d = 0; d < width; ++d) mean[d] = T(sum[d] * share);
    }
  });
}

template <class T>
void prototypes_backward(const PrototypeArgs& a) {
  check_labels(a.rows, a.B, a.M, a.N, "n_way");
  parallel_ranges(a.B * a.M, kCopyCost * a.B * a.M * a.D, [&](Range rows) {
    Buffer<T> scratch(a.D);
    T* row = scratch.data();
    const int64_t width = a.D;
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const int64_t b = i / a.M, m = i % a.M;
      if (a.rows.kept(b, m)) {
        const int64_t n = a.rows(b, m);
        const T share = T(1) / a.count[b * a.N + n];
        read_row(a.mean, a.mean.offset(b, n), a.mean.stride[2], width, row);
        for (int64_t d = 0; d < width; ++d) row[d] *= share;
      } else {
        std::fill_n(row, width, T(0));
      }
      write_row(a.grad_support, i * width, width, row);
    }
  });
}

}  // namespace
}  // namespace leadnet::cpu
