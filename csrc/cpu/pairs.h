// Register tiles that compare rows, and pull them by their gradients. Lanes run along the width.
#pragma once

#include "cpu/rows.h"
#include "math/similarity.h"

namespace leadnet::cpu {
namespace {

constexpr int kTileKeys = 5;

// What pair_tile does with its rows as it reads them.
enum class Reading {
  ready,  // nothing: they are whole vectors
  plain,  // sums their squares, and may copy them
  mapped  // the same, after a diagonal map
};

template <class T>
struct TileMap {
  const T *scale, *shift;
  T* squares;  // receives each row's sum of squares, unless Difference
  T* copy;     // if not null, receives the rows as whole vectors
};

// sums[j * stride + i] = Σ_d accumulate_pair(rows[i][d], keys[j][d]), in one order for every pair.
// The keys are whole vectors.
template <bool Difference, Reading How, int R, int K, class T>
LEADNET_HD void pair_tile(Rows<T> rows, Rows<T> keys, int64_t width, T* sums, int64_t stride,
                          const TileMap<T>& map) {
  constexpr bool kReady = How == Reading::ready, kNorms = !kReady && !Difference;
  Vec<T> sum[R * (K + kNorms)] = {};
  T* const copy = K == kTileKeys && !kReady ? map.copy : nullptr;
  const int64_t pitch = padded<T>(width);
  const auto step = [&](int64_t d, int lanes) LEADNET_INLINE {
    Vec<T> u[R];
    LEADNET_UNROLL for (int i = 0; i < R; ++i) {
      u[i] = load(rows[i] + d, lanes);
      if constexpr (How == Reading::mapped) u[i] = u[i] * load(map.scale + d) + load(map.shift + d);
      u[i] = in_register(u[i]);
      if constexpr (kNorms) sum[K * R + i] += u[i] * u[i];
    }
    if (copy) {
      LEADNET_UNROLL for (int i = 0; i < R; ++i) store(copy + i * pitch + d, u[i]);
    }
    LEADNET_UNROLL for (int j = 0; j < K; ++j) {
      const Vec<T> k = in_register(load(keys[j] + d));
      LEADNET_UNROLL for (int i = 0; i < R; ++i) {
        sum[j * R + i] = accumulate_pair<Difference>(sum[j * R + i], u[i], k);
      }
    }
  };
  int64_t d = 0;
  for (; d + kLanes<T> <= width; d += kLanes<T>) step(d, kLanes<T>);
  if (!kReady && d < width) step(d, int(width - d) % kLanes<T>);
  T total[R * (K + kNorms)];
  sum_each<R*(K + kNorms)>(sum, total);
  LEADNET_UNROLL for (int j = 0; j < K; ++j)
      memcpy(sums + j * stride, total + j * R, R * sizeof(T));
  if constexpr (kNorms) memcpy(map.squares, total + K * R, R * sizeof(T));
}

// pair_tile over `count` rows and up to kTileKeys keys.
template <bool Difference, Reading How, class T>
__attribute__((noinline)) void pair_strip(Rows<T> rows, int64_t count, Rows<T> keys, int64_t n_keys,
                                          int64_t width, T* sums, int64_t stride,
                                          TileMap<T> map = {}) {
  with_constant<1, kTileKeys>(n_keys, [&](auto k) LEADNET_INLINE {
    constexpr int K = k, R = K == 1 ? 4 : kRegisters / 8;
    const auto tile = [&](auto r, int64_t i) LEADNET_INLINE {
      TileMap<T> at = map;
      if (at.squares) at.squares += i;
      if (at.copy) at.copy += i * padded<T>(width);
      pair_tile<Difference, How, r, K>(Rows<T>{rows[i], rows.stride}, keys, width, sums + i, stride,
                                       at);
    };
    int64_t i = 0;
    for (; i + R <= count; i += R) tile(std::integral_constant<int, R>{}, i);
    for (; i < count; ++i) tile(std::integral_constant<int, 1>{}, i);
  });
}

// sums[j * stride + i] for `count` rows of whole vectors and the keys from `first_key` on.
template <bool Difference, class T>
void pair_sums(Rows<T> rows, int64_t count, Rows<T> keys, int64_t first_key, int64_t n_keys,
               int64_t width, T* sums, int64_t stride) {
  for (int64_t j = first_key; j < n_keys; j += kTileKeys) {
    pair_strip<Difference, Reading::ready>(rows, count, Rows<T>{keys[j], keys.stride},
                                           std::min<int64_t>(kTileKeys, n_keys - j), width,
                                           sums + j * stride, stride);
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
      key_pull = Difference ? accumulate_pull<true>(key_pull, -w, u[i], k)  // the same difference
                            : accumulate_pull<false>(key_pull, w, k, u[i]);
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
