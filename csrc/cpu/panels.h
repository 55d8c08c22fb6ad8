// Comparisons with a row in each lane. They leave no sum across lanes to do and read little memory,
// which pays for turning the rows once there are enough keys.
#pragma once

#include "cpu/rows.h"
#include "math/similarity.h"

namespace leadnet::cpu {
namespace {

template <class T>
constexpr int kPanelRows = 2 * kLanes<T>;

// One element of each of kPanelRows rows. A panel is a Column for each element.
template <class T>
struct Column {
  Vec<T> half[2];
};

// Sums run over this many elements at a time, so that rounding grows slowly with the width.
constexpr int64_t kPanelSpan = 128;

// Turns `count` <= kPanelRows rows into padded(width) columns. Spare lanes repeat the last row.
template <class T>
void pack_panel(Rows<T> rows, int64_t count, int64_t width, Column<T>* panel) {
  constexpr int L = kLanes<T>;
  for (int half = 0; half < 2; ++half) {
    const T* row[L];
    LEADNET_UNROLL for (int i = 0; i < L; ++i) row[i] =
        rows[std::min<int64_t>(half * L + i, count - 1)];
    const auto square = [&](int64_t d, int lanes) LEADNET_INLINE {
      Vec<T> v[L];
      LEADNET_UNROLL for (int i = 0; i < L; ++i) v[i] = load(row[i] + d, lanes);
      transpose<T>(v);
      LEADNET_UNROLL for (int i = 0; i < L; ++i) panel[d + i].half[half] = v[i];
    };
    int64_t d = 0;
    for (; d + L <= width; d += L) square(d, L);
    if (d < width) square(d, int(width - d) % L);
  }
}

// Each row's sum of squares, over whole vectors of columns. If Mapped, that of its diagonal map,
// which goes to `mapped`.
template <bool Mapped, class T>
void measure_panel(const Column<T>* panel, int64_t width, const T* scale, const T* shift,
                   Column<T>* mapped, T* squares) {
  constexpr int kChains = std::min(4, kLanes<T>);
  Vec<T> total[2] = {};
  for (int64_t begin = 0; begin < width; begin += kPanelSpan) {
    Vec<T> sum[2][kChains] = {};
    for (int64_t d = begin, end = std::min(width, begin + kPanelSpan); d < end; d += kChains) {
      LEADNET_UNROLL for (int j = 0; j < kChains; ++j) {
        const T s = Mapped ? scale[d + j] : 1, t = Mapped ? shift[d + j] : 0;
        LEADNET_UNROLL for (int i = 0; i < 2; ++i) {
          Vec<T> u = panel[d + j].half[i];
          if constexpr (Mapped) mapped[d + j].half[i] = u = u * s + t;
          sum[i][j] = u * u + sum[i][j];
        }
      }
    }
    LEADNET_UNROLL for (int j = 0; j < kChains; ++j) total[0] += sum[0][j], total[1] += sum[1][j];
  }
  store(squares, total[0]), store(squares + kLanes<T>, total[1]);
}

// sums[j * stride + i] = Σ_d accumulate_pair(row i of the panel, keys[j]). `width` is above 0.
template <bool Difference, class T>
__attribute__((noinline)) void panel_sums(const Column<T>* panel, Rows<T> keys, int64_t n_keys,
                                          int64_t width, T* sums, int64_t stride) {
  constexpr int kMost = Difference && kRegisters == 16 ? 5 : 6;
  const int64_t tiles = ceil_div(n_keys, kMost), few = n_keys / tiles, larger = n_keys % tiles;
  for (int64_t begin = 0; begin < width; begin += kPanelSpan) {
    const int64_t end = std::min(width, begin + kPanelSpan);
    for (int64_t tile = 0, n = 0; tile < tiles; ++tile) {
      with_constant<1, kMost>(few + (tile < larger), [&](auto size) LEADNET_INLINE {
        constexpr int K = size;
        Vec<T> sum[K][2] = {};
        const Rows<T> own{keys[n], keys.stride};
        for (int64_t d = begin; d < end; ++d) {
          const Vec<T> u[2] = {in_register(panel[d].half[0]), in_register(panel[d].half[1])};
          LEADNET_UNROLL for (int j = 0; j < K; ++j) {
            const Vec<T> k = splat<Vec<T>>(own[j][d]);
            LEADNET_UNROLL for (int i = 0; i < 2; ++i) sum[j][i] =
                accumulate_pair<Difference>(sum[j][i], u[i], k);
          }
        }
        LEADNET_UNROLL for (int j = 0; j < 2 * K; ++j) {
          T* to = sums + (n + j / 2) * stride + j % 2 * kLanes<T>;
          store(to, begin == 0 ? sum[j / 2][j % 2] : sum[j / 2][j % 2] + load(to));
        }
        n += K;
      });
    }
  }
}

}  // namespace
}  // namespace leadnet::cpu
