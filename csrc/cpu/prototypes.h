// Class means. Rows are summed in groups, and then the groups, so that a large class loses little.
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
  for (int64_t b = 0; b < B && (b == 0 || !rows.same_in_every_episode()); ++b) {
    for (int64_t m = 0; m < M; ++m) {
      if (!rows.kept(b, m) || (rows(b, m) >= 0 && rows(b, m) < classes)) continue;
      throw std::invalid_argument("labels must be in 0.." + std::to_string(classes - 1) + " when " +
                                  name + "=" + std::to_string(classes) + ", got " +
                                  std::to_string(rows(b, m)));
    }
  }
}

// total = (the sum of the rows, plus total unless they are the first) * factor
template <class T>
LEADNET_HD void add_rows(const T* const* rows, int count, int64_t width, bool first, T factor,
                         T* total) {
  const auto add = [&](auto vectors, int64_t d, int lanes) LEADNET_INLINE {
    constexpr int W = vectors, L = kLanes<T>;
    Vec<T> sum[W] = {};
    for (int r = 0; r < count; ++r) {
      LEADNET_UNROLL for (int i = 0; i < W; ++i) sum[i] += load(rows[r] + d + i * L, lanes);
    }
    LEADNET_UNROLL for (int i = 0; i < W; ++i) {
      T* to = total + d + i * L;
      store(to, (first ? sum[i] : sum[i] + load(to, lanes)) * factor, lanes);
    }
  };
  const int tail = int(width % kLanes<T>);
  strips<T>(width - tail,
            [&](auto vectors, int64_t d) LEADNET_INLINE { add(vectors, d, kLanes<T>); });
  if (tail) add(std::integral_constant<int, 1>{}, width - tail, tail);
}

template <class T>
void prototypes_forward(const PrototypeArgs& a) {
  constexpr int kGroup = 16;
  const bool in_place = a.support.dtype == kDType<T> && a.support.stride[2] == 1;
  check_labels(a.rows, a.B, a.M, a.N, "n_way");
  parallel_ranges(a.B * a.N, kCopyCost * a.B * (a.M + a.N) * a.D, [&](Range classes) {
    // Each class's rows form a chain: `first` has its start, and `next` leads from row to row.
    Buffer<int64_t> first, next(a.M);
    Buffer<T> scratch;
    for (int64_t i = classes.begin, b = i / a.N, n = i % a.N; i < classes.end; ++i, ++n) {
      if (n == a.N) n = 0, ++b;
      if (i == classes.begin || (n == 0 && !a.rows.same_in_every_episode())) {
        first.filled(a.N, -1);
        for (int64_t m = a.M - 1; m >= 0; --m) {
          if (a.rows.kept(b, m)) next[m] = std::exchange(first[a.rows(b, m)], m);
        }
      }
      T* const mean = a.mean.as<T>() + i * a.D;
      int64_t count = 0, m = first[n];
      do {
        const T* rows[kGroup];
        int size = 0;
        for (; m >= 0 && size < kGroup; m = next[m], ++size) {
          const int64_t at = a.support.offset(b, m);
          T* copy = in_place ? nullptr : scratch.reserve(kGroup * a.D) + size * a.D;
          if (copy) read_row(a.support, at, a.support.stride[2], a.D, copy);
          rows[size] = copy ? copy : a.support.as<T>() + at;
        }
        const T factor = m < 0 && size > 0 && !a.totals ? T(1) / (count + size) : 1;
        add_rows(rows, size, a.D, count == 0, factor, mean);
        count += size;
      } while (m >= 0);
      a.count[i] = count;
    }
  });
}

template <class T>
void prototypes_backward(const PrototypeArgs& a) {
  check_labels(a.rows, a.B, a.M, a.N, "n_way");
  const Grid grid = split_rows(a.B, a.M, a.N, threads_for(kCopyCost * a.B * a.M * a.D));
  parallel(grid.count(), [&](int64_t part) {
    const Range episodes = grid.range(part, 0), rows = grid.range(part, 1);
    const int64_t D = a.D, width = padded<T>(D);
    Buffer<T> shares;  // of each class's rows, and then zeros for those left out
    shares.reserve((a.N + 1) * width);
    std::fill_n(&shares[a.N * width], width, T(0));
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      for (int64_t n = 0; n < a.N; ++n) {
        T* const share = &shares[n * width];
        const T factor = T(1) / std::max<int64_t>(a.count[b * a.N + n], 1);
        read_padded(a.mean, a.mean.offset(b, n), a.mean.stride[2], D, share);
        for (int64_t d = 0; d < width; d += kLanes<T>) store(share + d, load(share + d) * factor);
      }
      with_storage(a.grad_support, [&](auto* to) {
        for (int64_t m = rows.begin; m < rows.end; ++m) {
          const int64_t n = a.rows.kept(b, m) ? a.rows(b, m) : a.N;
          convert(&shares[n * width], D, to + (b * a.M + m) * D);
        }
      });
    }
  });
}

}  // namespace
}  // namespace leadnet::cpu
