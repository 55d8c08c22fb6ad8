// Each support row's log-probability of its own class, with a row in each lane.
#pragma once

#include "cpu/operands.h"
#include "cpu/prototypes.h"

namespace leadnet::cpu {
namespace {

template <class T>
class LeaveOneOut {
  using V = Vec<T>;
  using W = Walk<T, false>;
  static constexpr int L = kLanes<T>;

  // What the rows of a walk share over all attributes.
  struct Members {
    Mask<T> column;  // -1 for a row that does not count
    V share;
  };
  struct Scratch {
    Buffer<V> terms;
    Buffer<T> row, mean, grad_row, grad_mean;
  };

 public:
  explicit LeaveOneOut(const LeftOutArgs& a)
      : a_(a),
        similarity_(a.similarity, 0),
        cooled_(inverse_temperature<T>(a.temperature, a.fixed_temperature)),
        grid_(split_rows(a.B, ceil_div(a.M, L), 0,
                         threads_for(a.B * a.M * a.C * (50.0 * a.N + 12 * a.E)))) {
    check_labels(a.rows, a.B, a.M, a.N, "n_way");
  }

  void forward() const {
    each_softmax([&](int64_t, W walk, int64_t c, const Members& members, const LeftOut<V>&,
                     const LogSumExp<V>& total, Scratch&) {
      const V log_p = Normaliser<V>::of(total).divide(V{});
      store_strided(a_.out.as<T>() + a_.out.offset(walk.b, walk.q, c), a_.out.stride[1],
                    members.column >= 0 ? log_p : V{}, walk.count);
    });
  }

  void backward() const {
    const Operand<T> grad_out(a_.out, 0);  // its axes [B, M, C] stand in for [B, Q, N]
    const PartialSums<T> grad_similarity(a_.grad_similarity, grid_, 0, false);
    const OperandGradient grad_temperature(a_.grad_temperature, grid_);
    each_softmax([&](int64_t part, W walk, int64_t c, const Members& members, const LeftOut<V>& own,
                     const LogSumExp<V>& total, Scratch& scratch) {
      const Mask<T> counted = members.column >= 0;
      const V per_term = -grad_out.line(walk, 0)[c] * cooled_ * total.inverse_sum();
      const auto sims = similarity_.line(walk, c);
      const View& out = a_.grad_similarity;
      T* const to = grad_similarity.of(part);
      V grad_own{}, along{};
      for (int64_t n = 0; n < a_.N; ++n) {
        const bool empty = a_.count(walk.b, n) <= 0;
        const Mask<T> rival = empty ? Mask<T>{} : counted & (members.column != IntOf<T>(n));
        const V g = rival ? per_term * scratch.terms[n] : V{};
        grad_own -= g;
        if (a_.grad_temperature) along += rival ? g * (sims[n] - own.sim) : V{};
        if (to) store_strided(to + out.offset(walk.b, walk.q, n, c), out.stride[1], g, walk.count);
      }
      if (a_.grad_temperature) grad_temperature.of(part).add(walk, 0, 0, -along * cooled_);
      if (a_.grad_support || a_.shares) {
        pull(walk, c, members, LeftOutPull<V>::of(a_.metric, own, grad_own), scratch);
      }
    });
    grad_similarity.finish(), grad_temperature.finish();
  }

 private:
  Members members_of(W walk) const {
    Members members{Mask<T>{} - 1, V{}};
    for (int i = 0; i < walk.count; ++i) {
      if (!a_.rows.kept(walk.b, walk.q + i)) continue;
      const int64_t label = a_.rows(walk.b, walk.q + i), others = a_.count(walk.b, label) - 1;
      if (others > 0) members.column[i] = label, members.share[i] = T(1) / others;
    }
    return members;
  }

  // Calls f(d, u, k) along the row in lane i and its prototype without it.
  template <class F>
  LEADNET_HD void along_row(W walk, int i, int64_t c, const Members& members, Scratch& scratch,
                            F f) const {
    const int64_t E = a_.E;
    const auto read = [&](const View& view, int64_t row, Buffer<T>& copy) -> const T* {
      const int64_t at = view.offset(walk.b, row, c);
      if (view.dtype == kDType<T> && view.stride[3] == 1) return view.as<T>() + at;
      read_row(view, at, view.stride[3], E, copy.reserve(E));
      return copy.data();
    };
    const T* const row = read(a_.support, walk.q + i, scratch.row);
    const T* const mean = read(a_.prototypes, members.column[i], scratch.mean);
    const V share = splat<V>(members.share[i]);
    const auto step = [&](int64_t d, int lanes) LEADNET_INLINE {
      const V u = load(row + d, lanes);
      f(d, u, mean_without(load(mean + d, lanes), u, share));
    };
    int64_t d = 0;
    for (; d + L <= E; d += L) step(d, L);
    if (d < E) step(d, int(E - d));
  }

  LeftOut<V> compare(W walk, int64_t c, const Members& members, Scratch& scratch) const {
    const Metric metric = a_.metric;
    V lanes[3][L];
    for (int i = 0; i < L; ++i) {
      LeftOutSums<V> sums;
      if (members.column[i] >= 0) {
        along_row(walk, i, c, members, scratch,
                  [&](int64_t, V u, V k) LEADNET_INLINE { sums.add(metric, u, k); });
      }
      lanes[0][i] = sums.pair, lanes[1][i] = sums.row, lanes[2][i] = sums.mean;
    }
    T totals[3 * L];
    sum_each<3 * L>(&lanes[0][0], totals);
    return {metric, {load(totals), load(totals + L), load(totals + 2 * L)}};
  }

  void pull(W walk, int64_t c, const Members& members, const LeftOutPull<V>& pulls,
            Scratch& scratch) const {
    const Metric metric = a_.metric;
    const int64_t E = a_.E, width = padded<T>(E);
    T *const grad_row = scratch.grad_row.reserve(width), *const grad_mean =
                                                             scratch.grad_mean.reserve(width);
    for (int i = 0; i < walk.count; ++i) {
      if (members.column[i] >= 0) {
        const V share = splat<V>(members.share[i]);
        const LeftOutPull<V> own{splat<V>(pulls.weight[i]), splat<V>(pulls.row_radial[i]),
                                 splat<V>(pulls.mean_radial[i])};
        along_row(walk, i, c, members, scratch, [&](int64_t d, V u, V k) LEADNET_INLINE {
          V of_row, of_mean;
          own.apply(metric, u, k, share, of_row, of_mean);
          store(grad_row + d, of_row), store(grad_mean + d, of_mean);
        });
      } else {
        std::fill_n(grad_row, width, T(0)), std::fill_n(grad_mean, width, T(0));
      }
      const int64_t at = ((walk.b * a_.M + walk.q + i) * a_.C + c) * E;
      if (a_.grad_support) write_row(a_.grad_support, at, E, grad_row);
      if (a_.shares) deposit(static_cast<T*>(a_.shares) + at, grad_mean, E, true);
    }
  }

  // Calls f(part, walk, attribute, members, own, total, scratch), with e^(term - top) in scratch.
  // Terms are relative to a row's own, which is then exactly 0.
  template <class F>
  void each_softmax(F f) const {
    parallel(grid_.count(), [&](int64_t part) {
      const Range episodes = grid_.range(part, kEpisodes), walks = grid_.range(part, kQueries);
      const Range rows{walks.begin * L, std::min(a_.M, walks.end * L)};
      Scratch scratch;
      V* const terms = scratch.terms.reserve(a_.N);
      for (int64_t b = episodes.begin; b < episodes.end; ++b) {
        W::each(b, rows, a_.N, [&](W walk) {
          const Members members = members_of(walk);
          for (int64_t c = 0; c < a_.C; ++c) {
            const LeftOut<V> own = compare(walk, c, members, scratch);
            const auto sims = similarity_.line(walk, c);
            LogSumExp<V> total;
            for (int64_t n = 0; n < walk.steps; ++n) {
              const V term =
                  ((members.column == IntOf<T>(n) ? own.sim : sims[n]) - own.sim) * cooled_;
              total.look_at(terms[n] = a_.count(b, n) > 0 ? term : minus_infinity<V>());
            }
            for (int64_t n = 0; n < walk.steps; ++n) terms[n] = total.add_seen(terms[n]);
            f(part, walk, c, members, own, total, scratch);
          }
        });
      }
    });
  }

  const LeftOutArgs& a_;
  const Operand<T> similarity_;
  const T cooled_;
  const Grid grid_;  // its second axis counts walks
};

template <class T>
void left_out_forward(const LeftOutArgs& a) {
  LeaveOneOut<T>(a).forward();
}

template <class T>
void left_out_backward(const LeftOutArgs& a) {
  LeaveOneOut<T>(a).backward();
}

}  // namespace
}  // namespace leadnet::cpu
