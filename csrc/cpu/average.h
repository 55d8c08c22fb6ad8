// The weighted average of Eq. 5, with a query in each lane.
#pragma once

#include "cpu/operands.h"

namespace leadnet::cpu {
namespace {

template <class T>
class Average {
  using V = Vec<T>;

 public:
  explicit Average(const AverageArgs& a)
      : a_(a),
        similarity_(a.in.similarity, 0),
        values_(a.in.values, 0),
        bias_(a.in.bias, 0),
        cooled_(splat<V>(inverse_temperature<T>(a.in.temperature, a.fixed_temperature))),
        grid_(split_rows(a.B, ceil_div(a.Q, kLanes<T>), 0,
                         threads_for(a.B * a.Q * a.N * a.C * (a.V + 50.0)))) {}

  void forward() const {
    each_softmax(0, [&](int64_t, Lanes at, int64_t c, const V* weights, V*) {
      value_tiles(at, [&](auto size, int64_t first, auto value) LEADNET_INLINE {
        constexpr int W = size;
        V sum[W] = {};
        for (int64_t n = 0, N = a_.N; n < N; ++n) {
          LEADNET_UNROLL for (int v = 0; v < W; ++v) sum[v] = weights[n] * value(n, v) + sum[v];
        }
        T* const to = a_.out.as<T>() + a_.out.offset(at.b, at.q, c, first);
        const int64_t stride = a_.out.stride[kQueries];
        each_lane<T>(at.count, [&](int i) LEADNET_INLINE {
          LEADNET_UNROLL for (int v = 0; v < W; ++v) to[i * stride + v] = sum[v][i];
        });
      });
    });
  }

  void backward() const {
    const Operand<T> grad_out(a_.out, 0);  // its axes [B, Q, C, V] stand in for [B, Q, N, C]
    const PartialSums<T> grad_similarity(a_.grad.similarity, grid_, 0, false);
    const OperandGradient grad_values(a_.grad.values, grid_), grad_bias(a_.grad.bias, grid_),
        grad_temperature(a_.grad.temperature, grid_);
    const int64_t N = a_.N, n_sums = a_.grad.values ? a_.V * N : 0;
    each_softmax(N + n_sums, [&](int64_t part, Lanes at, int64_t c, const V* weights, V* along) {
      // The values' gradient stays in lanes, [V][N], over a part's queries of one episode.
      V* const value_sums = along + N;
      const Range vectors = grid_.range(part, kQueries);
      const bool starts = c == 0 && at.q == vectors.begin * kLanes<T>;
      const bool ends = c + 1 == a_.C && at.q == (vectors.end - 1) * kLanes<T>;
      std::fill_n(along, starts ? N + n_sums : N, V{});
      value_tiles(at, [&](auto size, int64_t first, auto value) LEADNET_INLINE {
        constexpr int W = size;
        V g[W];
        LEADNET_UNROLL for (int v = 0; v < W; ++v) g[v] = grad_out.line(at, first + v)[c];
        const Mask<T> valid = first_lanes<T>(at.count);
        for (int64_t n = 0; n < N; ++n) {
          V sum = along[n];
          LEADNET_UNROLL for (int v = 0; v < W; ++v) sum = g[v] * value(n, v) + sum;
          along[n] = sum;
          if (n_sums == 0) continue;
          const V weight = valid ? weights[n] : V{};
          LEADNET_UNROLL for (int v = 0; v < W; ++v) value_sums[(first + v) * N + n] +=
              g[v] * weight;
        }
      });
      for (int64_t v = 0; ends && n_sums > 0 && v < a_.V; ++v) {
        grad_values.of(part).add_by_key({at.b, 0, kLanes<T>}, v, value_sums + v * N, N);
      }
      const auto bias_sink = grad_bias.of(part);
      V mean{}, temperature{};
      for (int64_t n = 0; n < N; ++n) mean = weights[n] * along[n] + mean;
      const auto sim = similarity_.line(at, c), bias = bias_.line(at, c);
      const View& out = a_.grad.similarity;
      T* const grad_sim = grad_similarity.of(part);
      for (int64_t n = 0; n < N; ++n) {
        const V g = AverageEntry<V>::term_gradient(weights[n], along[n], mean),
                scaled = g * cooled_;
        if (grad_sim) {
          T* to = grad_sim + out.offset(at.b, at.q, n, c);
          const int64_t stride = out.stride[kQueries];
          each_lane<T>(at.count, [&](int i) LEADNET_INLINE { to[i * stride] = scaled[i]; });
        }
        if (bias_sink) bias_sink.add(at, n, c, g);
        if (a_.grad.temperature)
          temperature += AverageEntry<V>{sim[n], cooled_, bias[n]}.temperature_gradient(g);
      }
      if (a_.grad.temperature) grad_temperature.of(part).add(at, 0, 0, temperature);
    });
    grad_similarity.finish(), grad_values.finish(), grad_bias.finish(), grad_temperature.finish();
  }

 private:
  // Calls f(part, queries, attribute, the keys' weights, `spare` vectors of scratch).
  template <class F>
  void each_softmax(int64_t spare, F f) const {
    parallel(grid_.count(), [&](int64_t part) {
      const Range episodes = grid_.range(part, kEpisodes), vectors = grid_.range(part, kQueries);
      Buffer<V> scratch(a_.N + spare);
      for (int64_t b = episodes.begin; b < episodes.end; ++b) {
        for (int64_t q = vectors.begin * kLanes<T>; q < vectors.end * kLanes<T>; q += kLanes<T>) {
          const Lanes at{b, q, lanes_left<T>(q, a_.Q)};
          for (int64_t c = 0; c < a_.C; ++c) {
            softmax(at, c, scratch.data());
            f(part, at, c, scratch.data(), &scratch[a_.N]);
          }
        }
      }
    });
  }

  // Covers the columns of the values with calls of f(size as a constant, first, value(n, column)).
  template <class F>
  LEADNET_HD void value_tiles(Lanes at, F f) const {
    const auto tile = [&](auto size, int64_t first) LEADNET_INLINE {
      constexpr int W = size;
      const T* columns[W];
      for (int v = 0; v < W; ++v) columns[v] = values_.line(at, first + v).data;
      const int64_t stride = values_.line(at, 0).per_key;
      f(size, first, [&](int64_t n, int v) LEADNET_INLINE { return columns[v][n * stride]; });
    };
    int64_t v = 0;
    for (; v + 4 <= a_.V; v += 4) tile(std::integral_constant<int, 4>{}, v);
    for (; v < a_.V; ++v) tile(std::integral_constant<int, 1>{}, v);
  }

  void softmax(Lanes at, int64_t c, V* __restrict weights) const {
    const auto sim = similarity_.line(at, c), bias = bias_.line(at, c);
    const int64_t N = a_.N;
    LogSumExp<V> total;
    for (int64_t n = 0; n < N; ++n)
      total.look_at(weights[n] = AverageEntry<V>{sim[n], cooled_, bias[n]}.term());
    for (int64_t n = 0; n < N; ++n) weights[n] = total.add_seen(weights[n]);
    const V inverse = total.inverse_sum();
    for (int64_t n = 0; n < N; ++n) weights[n] *= inverse;
  }

  const AverageArgs& a_;
  const Operand<T> similarity_, values_, bias_;
  const V cooled_;
  const Grid grid_;  // its second axis counts vectors of queries
};

template <class T>
void average_forward(const AverageArgs& a) {
  Average<T>(a).forward();
}

template <class T>
void average_backward(const AverageArgs& a) {
  Average<T>(a).backward();
}

}  // namespace
}  // namespace leadnet::cpu
