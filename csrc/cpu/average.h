// The weighted average of Eq. 5, with a query or a key in each lane. Queries and attributes play
// the same part in it, so many attributes trade places with the queries and take the lanes.
#pragma once

#include "cpu/operands.h"

namespace leadnet::cpu {
namespace {

template <class T, bool ByKey>
class Average {
  using V = Vec<T>;
  using W = Walk<T, ByKey>;
  static constexpr int64_t kQueriesPerWalk = ByKey ? 1 : kLanes<T>;

 public:
  Average(const AverageArgs& a, bool trades)
      : a_(trades ? traded(a) : a),
        trades_(trades),
        grad_out_(a.out),
        similarity_(a.in.similarity, 0),
        values_(a.in.values, 0, turns_values(a.in.values)),
        bias_(a.in.bias, 0, ByKey && worth_turning(a.in.bias, a.Q)),
        cooled_(splat<V>(inverse_temperature<T>(a.in.temperature, a.fixed_temperature))),
        steps_(ceil_div(a.N, W::kKeysPerStep)),
        grid_(split_rows(a.B, ceil_div(a_.Q, kQueriesPerWalk), 0,
                         threads_for(a.B * a.Q * a.N * a.C * (a.V + 50.0)))) {
    if (trades) similarity_.swap(kQueries, kAttributes), bias_.swap(kQueries, kAttributes);
  }

  void forward() const {
    each_softmax(a_.V, [&](int64_t, W walk, int64_t c, const V* weights, V* __restrict sums) {
      T* const to = a_.out.as<T>() + a_.out.offset(walk.b, walk.q, c);
      value_tiles(walk, [&](auto size, int64_t first, auto value) LEADNET_INLINE {
        constexpr int S = size;
        V sum[S] = {};
        for (int64_t i = 0; i < walk.steps; ++i) {
          LEADNET_UNROLL for (int v = 0; v < S; ++v) sum[v] = weights[i] * value(i, v) + sum[v];
        }
        if constexpr (ByKey) return sum_each<S>(sum, to + first);
        LEADNET_UNROLL for (int v = 0; v < S; ++v) sums[first + v] = sum[v];
      });
      if constexpr (ByKey) return;
      store_transposed(to, a_.out.stride[kQueries], walk.count, a_.V,
                       [&](int64_t v) LEADNET_INLINE { return sums[v]; });
    });
  }

  void backward() const {
    Operand<T> grad_out(grad_out_, 0);  // its axes [B, Q, C, V] stand in for [B, Q, N, C]
    if (trades_) grad_out.swap(1, 2);
    const PartialSums<T> grad_similarity(a_.grad.similarity, grid_, 0, false);
    const OperandGradient grad_values(a_.grad.values, grid_),
        grad_temperature(a_.grad.temperature, grid_),
        grad_bias(a_.grad.bias, grid_, ByKey && worth_turning(a_.grad.bias, a_.Q));
    const int64_t steps = steps_, n_sums = a_.grad.values ? a_.V * steps : 0;
    each_softmax(steps + n_sums, [&](int64_t part, W walk, int64_t c, const V* weights, V* along) {
      // The values' gradient stays in lanes, [V][steps], over a part's queries of one episode.
      V* const value_sums = along + steps;
      const Range walks = grid_.range(part, kQueries);
      const bool starts = c == 0 && walk.q == walks.begin * kQueriesPerWalk;
      const bool ends = c + 1 == a_.C && walk.q == (walks.end - 1) * kQueriesPerWalk;
      std::fill_n(along, starts ? steps + n_sums : steps, V{});
      const Mask<T> valid = first_lanes<T>(ByKey ? kLanes<T> : walk.count);
      value_tiles(walk, [&](auto size, int64_t first, auto value) LEADNET_INLINE {
        constexpr int S = size;
        const Walk<T, false> queries{walk.b, walk.q, 0, walk.queries()};
        V g[S];
        LEADNET_UNROLL for (int v = 0; v < S; ++v) {
          const auto line = grad_out.line(queries, first + v);
          g[v] = ByKey ? line.of_keys(c, 1) : line[c];
        }
        for (int64_t i = 0; i < steps; ++i) {
          V sum = along[i];
          LEADNET_UNROLL for (int v = 0; v < S; ++v) sum = g[v] * value(i, v) + sum;
          along[i] = sum;
          if (n_sums == 0) continue;
          const V weight = valid ? weights[i] : V{};
          LEADNET_UNROLL for (int v = 0; v < S; ++v) value_sums[(first + v) * steps + i] +=
              g[v] * weight;
        }
      });
      for (int64_t v = 0; ends && n_sums > 0 && v < a_.V; ++v) {
        const W all{walk.b, 0, steps, ByKey ? walk.count : kLanes<T>};
        grad_values.of(part).add_steps(all, v, value_sums + v * steps);
      }
      V mean{}, temperature{};
      for (int64_t i = 0; i < steps; ++i) mean = weights[i] * along[i] + mean;
      mean = W::sum_of_keys(mean);
      for (int64_t i = 0; i < steps; ++i) {
        along[i] = AverageEntry<V>::term_gradient(weights[i], along[i], mean);
      }
      if (const auto sink = grad_bias.of(part)) sink.add_steps(walk, c, along);
      if (T* to = grad_similarity.of(part)) {
        const View& out = a_.grad.similarity;
        const int64_t per_lane = out.stride[W::kLaneAxis];
        const int64_t per_step = out.stride[kKeys] * W::kKeysPerStep;
        to += out.offset(walk.b, walk.q, 0, c);
        for (int64_t i = 0; i < steps; ++i, to += per_step) {
          store_strided(to, per_lane, along[i] * cooled_, walk.lanes(i));
        }
      }
      if (!a_.grad.temperature) return;
      each_entry(walk, c, [&](int64_t i, const AverageEntry<V>& entry) LEADNET_INLINE {
        temperature += entry.temperature_gradient(along[i]);
      });
      grad_temperature.of(part).add(walk, 0, 0, temperature);
    });
    grad_similarity.finish(), grad_values.finish(), grad_bias.finish(), grad_temperature.finish();
  }

 private:
  // Inputs trade their axes once they are operands, which keeps a converted one in its order.
  static AverageArgs traded(AverageArgs a) {
    std::swap(a.Q, a.C);
    a.out = swapped(a.out, 1, 2);
    a.grad.similarity = swapped(a.grad.similarity, kQueries, kAttributes);
    a.grad.bias = swapped(a.grad.bias, kQueries, kAttributes);
    return a;
  }

  // value_tiles needs the keys side by side.
  static bool turns_values(const View& values) {
    return ByKey && (values.stride[kKeys] > 1 || values.dtype != kDType<T>);
  }

  // Calls f(part, walk, attribute, the keys' weights, `spare` vectors of scratch).
  template <class F>
  void each_softmax(int64_t spare, F f) const {
    parallel(grid_.count(), [&](int64_t part) {
      const Range episodes = grid_.range(part, kEpisodes), walks = grid_.range(part, kQueries);
      const Range queries{walks.begin * kQueriesPerWalk,
                          std::min(a_.Q, walks.end * kQueriesPerWalk)};
      Buffer<V> scratch(steps_ + spare);
      for (int64_t b = episodes.begin; b < episodes.end; ++b) {
        W::each(b, queries, a_.N, [&](W walk) {
          for (int64_t c = 0; c < a_.C; ++c) {
            softmax(walk, c, scratch.data());
            f(part, walk, c, scratch.data(), &scratch[steps_]);
          }
        });
      }
    });
  }

  // Covers the values' columns with calls of f(size as a constant, first, value(step, column)).
  template <class F>
  LEADNET_HD void value_tiles(W walk, F f) const {
    const auto tile = [&](auto size, int64_t first) LEADNET_INLINE {
      const auto line = values_.line(walk, first);
      const int64_t per_column = values_.view().stride[3];
      f(size, first, [&](int64_t i, int v) LEADNET_INLINE {
        const T* from = line.data + v * per_column + i * line.per_step;
        return ByKey && line.per_lane == 1 ? load(from, walk.lanes(i)) : splat<V>(*from);
      });
    };
    int64_t v = 0;
    for (; v + 8 <= a_.V; v += 8) tile(std::integral_constant<int, 8>{}, v);
    for (; v + 3 <= a_.V; v += 3) tile(std::integral_constant<int, 3>{}, v);
    for (; v < a_.V; ++v) tile(std::integral_constant<int, 1>{}, v);
  }

  template <class F>
  LEADNET_HD void each_entry(W walk, int64_t c, F f) const {
    const auto sim = similarity_.line(walk, c), bias = bias_.line(walk, c);
    const V cooled = cooled_;
    for (int64_t i = 0; i < walk.steps; ++i) {
      f(i,
        AverageEntry<V>{sim[i], cooled, W::of_keys(walk.lanes(i), bias[i], minus_infinity<V>())});
    }
  }

  void softmax(W walk, int64_t c, V* __restrict weights) const {
    LogSumExp<V> total;
    each_entry(walk, c, [&](int64_t i, const AverageEntry<V>& entry) LEADNET_INLINE {
      total.look_at(weights[i] = entry.term());
    });
    total.top = W::top_of_keys(total.top);
    for (int64_t i = 0; i < walk.steps; ++i) weights[i] = total.add_seen(weights[i]);
    total.sum = W::sum_of_keys(total.sum);
    const V inverse = total.inverse_sum();
    for (int64_t i = 0; i < walk.steps; ++i) weights[i] *= inverse;
  }

  const AverageArgs a_;
  const bool trades_;
  const View& grad_out_;
  Operand<T> similarity_, values_, bias_;
  const V cooled_;
  const int64_t steps_;
  const Grid grid_;  // its second axis counts walks
};

template <class T, class F>
void with_average(const AverageArgs& a, F f) {
  const bool trades = a.C > kLanes<T> / 2 && a.in.similarity.stride[kAttributes] == 1;
  if (!trades && (a.N >= 64 || keys_fill_lanes(a.Q, a.N))) return f(Average<T, true>(a, false));
  f(Average<T, false>(a, trades));
}

template <class T>
void average_forward(const AverageArgs& a) {
  with_average<T>(a, [](const auto& average) { average.forward(); });
}

template <class T>
void average_backward(const AverageArgs& a) {
  with_average<T>(a, [](const auto& average) { average.backward(); });
}

}  // namespace
}  // namespace leadnet::cpu
