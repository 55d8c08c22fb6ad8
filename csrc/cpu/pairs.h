// The two register tiles that all comparisons of rows go through. Lanes run along the width.
#pragma once

#include "cpu/rows.h"
#include "math/similarity.h"

namespace leadnet::cpu {
namespace {

constexpr int kTileRows = kRegisters / 8;  // by kTileKeys, in pair_tile
constexpr int kTileKeys = 5;

// A diagonal map that pair_tile applies to its rows as it reads them.
template <class T>
struct TileMap {
  const T *scale, *shift;
  T* squares;  // receives each mapped row's sum of squares
  T* mapped;   // receives the mapped rows, if not null
};

// sums[j * stride + i] = Σ_d accumulate_pair(rows[i][d], keys[j][d]), in one order for every pair.
// `width` is whole vectors.
template <bool Difference, bool Mapping, int R, int K, class T>
LEADNET_HD void pair_tile(Rows<T> rows, Rows<T> keys, int64_t width, T* sums, int64_t stride,
                          const TileMap<T>& map) {
  constexpr bool kNorms = Mapping && !Difference;
  Vec<T> sum[R * (K + kNorms)] = {};
  T* const mapped = map.mapped;
  for (int64_t d = 0; d < width; d += kLanes<T>) {
    Vec<T> u[R];
    LEADNET_UNROLL for (int i = 0; i < R; ++i) {
      u[i] = load(rows[i] + d);
      if constexpr (Mapping) u[i] = u[i] * load(map.scale + d) + load(map.shift + d);
      if constexpr (kNorms) sum[K * R + i] += u[i] * u[i];
    }
    if (Mapping && mapped) {
      LEADNET_UNROLL for (int i = 0; i < R; ++i) store(mapped + i * width + d, u[i]);
    }
    LEADNET_UNROLL for (int j = 0; j < K; ++j) {
      const Vec<T> k = in_register(load(keys[j] + d));
      LEADNET_UNROLL for (int i = 0; i < R; ++i) {
        sum[j * R + i] = accumulate_pair<Difference>(sum[j * R + i], u[i], k);
      }
    }
  }
  T total[R * (K + kNorms)];
  sum_each<R*(K + kNorms)>(sum, total);
  LEADNET_UNROLL for (int j = 0; j < K; ++j)
      memcpy(sums + j * stride, total + j * R, R * sizeof(T));
  if constexpr (kNorms) memcpy(map.squares, total + K * R, R * sizeof(T));
}

// pair_tile over `count` rows and up to kTileKeys keys.
template <bool Difference, bool Mapping, class T>
__attribute__((noinline)) void pair_strip(Rows<T> rows, int64_t count, Rows<T> keys, int64_t n_keys,
                                          int64_t width, T* sums, int64_t stride,
                                          TileMap<T> map = {}) {
  with_constant<1, kTileKeys>(n_keys, [&](auto k) LEADNET_INLINE {
    const auto tile = [&](auto r, int64_t i) LEADNET_INLINE {
      TileMap<T> at = map;
      if (Mapping) at.squares += i;
      if (Mapping && at.mapped) at.mapped += i * width;
      pair_tile<Difference, Mapping, r, decltype(k)::value>(Rows<T>{rows[i], rows.stride}, keys,
                                                            width, sums + i, stride, at);
    };
    int64_t i = 0;
    for (; i + kTileRows <= count; i += kTileRows)
      tile(std::integral_constant<int, kTileRows>{}, i);
    for (; i < count; ++i) tile(std::integral_constant<int, 1>{}, i);
  });
}

// sums[j * stride + i] for `count` rows and the keys from `first_key` on.
template <bool Difference, class T>
void pair_sums(Rows<T> rows, int64_t count, Rows<T> keys, int64_t first_key, int64_t n_keys,
               int64_t width, T* sums, int64_t stride) {
  for (int64_t j = first_key; j < n_keys; j += kTileKeys) {
    pair_strip<Difference, false>(rows, count, Rows<T>{keys[j], keys.stride},
                                  std::min<int64_t>(kTileKeys, n_keys - j), width,
                                  sums + j * stride, stride);
  }
}

// pair_sums with a row in each lane, from `columns` [width][Block]. Narrow rows gain from it, as no
// sum across lanes is left to do.
template <bool Difference, int Block, class T>
__attribute__((noinline)) void pair_sums_by_lane(const T* columns, int64_t count, Rows<T> keys,
                                                 int64_t n_keys, int64_t width, T* sums) {
  constexpr int R = 2, L = kLanes<T>;
  static_assert(Block % (R * L) == 0);
  for (int64_t n = 0; n < n_keys; n += kTileKeys) {
    const T* key[kTileKeys];  // past the end, the last key again
    LEADNET_UNROLL for (int j = 0; j < kTileKeys; ++j) key[j] = keys[std::min(n + j, n_keys - 1)];
    for (int64_t row = 0; row < count; row += R * L) {
      Vec<T> sum[kTileKeys][R] = {};
      for (int64_t d = 0; d < width; ++d) {
        LEADNET_UNROLL for (int j = 0; j < kTileKeys; ++j) {
          const Vec<T> k = splat<Vec<T>>(key[j][d]);
          LEADNET_UNROLL for (int i = 0; i < R; ++i) {
            sum[j][i] =
                accumulate_pair<Difference>(sum[j][i], load(columns + d * Block + row + i * L), k);
          }
        }
      }
      LEADNET_UNROLL for (int j = 0; j < kTileKeys; ++j) {
        T* to = sums + std::min(n + j, n_keys - 1) * Block + row;
        LEADNET_UNROLL for (int i = 0; i < R; ++i) store(to + i * L, sum[j][i]);
      }
    }
  }
}

constexpr int kPullRows = kRegisters == 32 ? 8 : 6;

// One vector of a key beside its gradient. Keys are stored [width / lanes][keys].
template <class T>
struct KeySlot {
  Vec<T> value, pull;
};

// Adds every pair's accumulate_pull to both sides, for one vector of R rows and of all the keys.
// `weights` is [keys][kPullRows].
template <bool Difference, int R, class T>
LEADNET_HD void pull_tile(const Vec<T> (&u)[R], Vec<T> (&pull)[R], const T* weights,
                          KeySlot<T>* keys, int64_t n_keys) {
  for (int64_t n = 0; n < n_keys; ++n, weights += kPullRows) {
    const Vec<T> k = keys[n].value;
    Vec<T> key_pull = keys[n].pull;
    LEADNET_UNROLL for (int i = 0; i < R; ++i) {
      const Vec<T> w = splat<Vec<T>>(weights[i]);
      pull[i] = accumulate_pull<Difference>(pull[i], w, u[i], k);
      key_pull = accumulate_pull<Difference>(key_pull, w, k, u[i]);
    }
    keys[n].pull = key_pull;
  }
}

// Covers `count` <= kPullRows rows with calls of f(size as a constant, first row).
template <int R = kPullRows, class F>
LEADNET_HD void pull_tiles(int64_t count, F&& f, int first = 0) {
  for (; first + R <= count; first += R) f(std::integral_constant<int, R>{}, first);
  if constexpr (R > 1) pull_tiles<R / 2>(count, f, first);
}

}  // namespace
}  // namespace leadnet::cpu
