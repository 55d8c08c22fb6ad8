// A hidden layer on pairs of rows: pooled over the keys with a query's label, or weighed into a
// gate. Lanes run along the hidden units.
#pragma once

#include <numeric>
#include <span>
#include <utility>

#include "cpu/parallel.h"
#include "cpu/partners.h"

namespace leadnet::cpu {
namespace {

inline Grid pair_grid(const PairArgs& a) {
  const double partners = a.gated ? a.N : a.N / 8.0;
  return split_rows(a.B, a.Q, 1, threads_for(a.B * a.Q * (3 * partners + 12) * (a.H + 16)));
}

template <class T>
void pool_query(const PairArgs& a, const Partners<T>& partners, const T* query, T* out) {
  const Rows<T> keys = partners.keys;
  const int64_t *const found = partners.found(), count = partners.count, H = a.H;
  strips<T>(padded<T>(H), [&](auto vectors, int64_t h) LEADNET_INLINE {
    constexpr int W = vectors, L = kLanes<T>;
    Vec<T> sum[W] = {};
    for (int64_t j = 0; j < count; ++j) {
      const T* key = keys[found[j]] + h;
      LEADNET_UNROLL for (int i = 0; i < W; ++i) sum[i] +=
          relu(load(query + h + i * L) + load(key + i * L));
    }
    LEADNET_UNROLL for (int i = 0; i < W; ++i)
        store(out + h + i * L, sum[i], lanes_left<T>(h + i * L, H));
  });
}

// weight · relu(query + key) for every key.
template <class T>
void gate_scores(Rows<T> keys, int64_t N, const T* query, const T* weight, int64_t width,
                 T* scores) {
  const auto tile = [&](auto size, int64_t first) LEADNET_INLINE {
    constexpr int K = size;
    const Rows<T> own{keys[first], keys.stride};
    Vec<T> sum[K] = {};
    for (int64_t h = 0; h < width; h += kLanes<T>) {
      const Vec<T> q = load(query + h), w = load(weight + h);
      LEADNET_UNROLL for (int i = 0; i < K; ++i) sum[i] = relu(q + load(own[i] + h)) * w + sum[i];
    }
    sum_each<K>(sum, scores + first);
  };
  int64_t n = 0;
  for (; n + 8 <= N; n += 8) tile(std::integral_constant<int, 8>{}, n);
  if (n < N) with_constant<1, 7>(N - n, [&](auto size) LEADNET_INLINE { tile(size, n); });
}

// Turns `entries` of the output from scores into gates.
template <class T>
void open_gates(const PairArgs& a, Range entries) {
  const T bias = a.bias ? a.bias.load<T>(0) : 0;
  T *const gates = a.out.as<T>(), *const slopes = static_cast<T*>(a.slope);
  for (int64_t i = entries.begin; i < entries.end; i += kLanes<T>) {
    const int count = lanes_left<T>(i, entries.end);
    const auto sigmoid = Sigmoid<Vec<T>>::of(load(gates + i, count) + bias);
    store(gates + i, sigmoid.value, count), store(slopes + i, sigmoid.slope, count);
  }
}

template <class T>
const T* gate_weight(const PairArgs& a, Buffer<T>& scratch) {
  return a.gated ? vector_rows(a.weight, 0, 1, 0, a.H, a.weight.stride[2], scratch)[0] : nullptr;
}

template <class T>
void pairs_forward(const PairArgs& a) {
  const Grid grid = pair_grid(a);
  Buffer<T> scratch;
  const T* weight = gate_weight(a, scratch);
  parallel(grid.count(), [&](int64_t part) {
    const Range episodes = grid.range(part, 0), queries = grid.range(part, 1);
    Partners<T> partners(a);
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      partners.start(b);
      for (int64_t q = queries.begin; q < queries.end; ++q) {
        const T* query = partners.select(q);
        const int64_t row = b * a.Q + q;
        if (a.gated) {
          gate_scores(partners.keys, a.N, query, weight, padded<T>(a.H), a.out.as<T>() + row * a.N);
        } else {
          pool_query(a, partners, query, a.out.as<T>() + row * a.H);
          a.count[row] = partners.count;
        }
      }
      if (a.gated)
        open_gates<T>(a, {(b * a.Q + queries.begin) * a.N, (b * a.Q + queries.end) * a.N});
    }
  });
}

// The gradient of a pair's hidden unit h is per_unit[h], times per_key[n] if Gated.
template <bool Gated, class T>
void pull_query(const Partners<T>& partners, const T* query, const T* per_unit, const T* per_key,
                int64_t width, T* query_sum, T* key_sums, T* weight_sum) {
  const Rows<T> keys = partners.keys;
  const int64_t *const found = partners.found(), count = partners.count;
  strips<T>(width, [&](auto vectors, int64_t h) LEADNET_INLINE {
    constexpr int W = vectors, L = kLanes<T>;
    Vec<T> sum[W] = {}, hidden[W] = {};
    for (int64_t j = 0; j < count; ++j) {
      const int64_t n = found[j];
      const T *const key = keys[n] + h, g = Gated ? per_key[n] : 1;
      T* const to = key_sums + n * width + h;
      LEADNET_UNROLL for (int i = 0; i < W; ++i) {
        const Vec<T> x = load(query + h + i * L) + load(key + i * L);
        const Vec<T> passed = relu_gradient(x, load(per_unit + h + i * L) * g);
        sum[i] += passed;
        store(to + i * L, load(to + i * L) + passed);
        if constexpr (Gated) hidden[i] = relu(x) * g + hidden[i];
      }
    }
    LEADNET_UNROLL for (int i = 0; i < W; ++i) {
      store(query_sum + h + i * L, sum[i]);
      if constexpr (Gated) store(weight_sum + h + i * L, load(weight_sum + h + i * L) + hidden[i]);
    }
  });
}

template <class T>
void pairs_backward(const PairArgs& a) {
  const Grid grid = pair_grid(a);
  const int64_t width = padded<T>(a.H);
  const bool direct = grid.parts[1] == 1;  // no other part has a share in a key's gradient
  const View absent;
  const PartialSums<T> grad_key(direct ? absent : a.grad_key, grid, 1 << 1, false);
  const PartialSums<double> grad_weight(a.grad_weight, grid, 3, true),
      grad_bias(a.grad_bias, grid, 3, true);
  Buffer<T> scratch, zeros;
  zeros.filled(width);
  const T* weight = gate_weight(a, scratch);
  parallel(grid.count(), [&](int64_t part) {
    const Range episodes = grid.range(part, 0), queries = grid.range(part, 1);
    double *const weight_total = grad_weight.of(part), *const bias_total = grad_bias.of(part);
    Partners<T> partners(a);
    Buffer<T> incoming(std::max(width, a.N)), query_sum(width), key_sums, weight_sum;
    Buffer<bool> paired;  // whether a key's sums are in use
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      partners.start(b);
      weight_sum.filled(width), paired.filled(a.N, a.gated);
      a.gated ? key_sums.filled(a.N * width) : key_sums.reserve(a.N * width);
      for (int64_t q = queries.begin; q < queries.end; ++q) {
        const T* query = partners.select(q);
        const int64_t row = b * a.Q + q;
        T* g = incoming.data();
        if (a.gated) {
          read_row(a.out, a.out.offset(b, q), a.out.stride[2], a.N, g);
          for (int64_t n = 0; n < a.N; ++n) g[n] *= static_cast<const T*>(a.slope)[row * a.N + n];
          if (bias_total) *bias_total += std::accumulate(g, g + a.N, 0.0);
          pull_query<true>(partners, query, weight, g, width, query_sum.data(), key_sums.data(),
                           weight_sum.data());
        } else {
          for (const int64_t n : std::span(partners.found(), partners.count)) {
            if (!std::exchange(paired[n], true)) std::fill_n(&key_sums[n * width], width, T(0));
          }
          read_padded(a.out, a.out.offset(b, q), a.out.stride[2], a.H, g);
          pull_query<false, T>(partners, query, g, nullptr, width, query_sum.data(),
                               key_sums.data(), nullptr);
        }
        if (a.grad_query) write_row(a.grad_query, row * a.H, a.H, query_sum.data());
      }
      for (int64_t n = 0; a.grad_key && n < a.N; ++n) {
        const int64_t at = (b * a.N + n) * a.H;
        const T* sums = paired[n] ? &key_sums[n * width] : zeros.data();
        direct ? write_row(a.grad_key, at, a.H, sums)
               : deposit(grad_key.of(part) + at, sums, a.H, true);
      }
      for (int64_t h = 0; weight_total && h < a.H; ++h) weight_total[h] += weight_sum[h];
    }
  });
  grad_key.finish(), grad_weight.finish(), grad_bias.finish();
}

}  // namespace
}  // namespace leadnet::cpu
