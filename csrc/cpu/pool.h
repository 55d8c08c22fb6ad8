// Triplet pooling. One anchor's triplets are mined into runs, which are then walked once for each
// strip of hidden units, with the strip's sums in registers.
#pragma once

#include "cpu/distances.h"
#include "cpu/prototypes.h"

namespace leadnet::cpu {
namespace {

// An anchor's triplets. Rows 0..M-1 stand for positives and M..2M-1 for negatives.
class AnchorRuns {
 public:
  // Triplets of one group that share the anchor and the row `fixed`.
  struct Run {
    int64_t group, fixed, end;
  };

  explicit AnchorRuns(const PoolArgs& a)
      : a_(a), M_(a.pairs.M), runs_(2 * M_), others_(M_ * M_ + 1), kept_(M_), labels_(M_) {}

  void start(int64_t b) {
    b_ = b, n_kept_ = 0;
    for (int64_t m = 0; m < M_; ++m) {
      labels_[m] = a_.pairs.labels(b, m);
      if (a_.pairs.labels.kept(b, m)) kept_[n_kept_++] = m;
    }
  }

  bool spoilt() const {
    return a_.pairs.accumulator == DType::f64 ? has_nan_row<double>(a_.pairs, b_)
                                              : has_nan_row<float>(a_.pairs, b_);
  }

  void mine(int64_t anchor) {
    n_runs_ = 0;
    if (!a_.pairs.labels.kept(b_, anchor)) return;
    a_.pairs.accumulator == DType::f64 ? mine_in<double>(anchor) : mine_in<float>(anchor);
  }

  // Calls f(group, fixed row, first other row, end of the other rows).
  template <class F>
  LEADNET_HD void each(F f) const {
    const int32_t* begin = others_.data();
    for (const Run *run = runs_.data(), *last = run + n_runs_; run < last; ++run) {
      const int32_t* end = others_.data() + run->end;
      f(run->group, run->fixed, begin, end);
      begin = end;
    }
  }

 private:
  template <class S>
  void mine_in(int64_t anchor) {
    const S* d = static_cast<const S*>(a_.pairs.distances) + (b_ * M_ + anchor) * M_;
    const Window<S> window = Window<S>::of(Kind::semihard, S(a_.margin));
    const int64_t M = M_, n_kept = n_kept_, *const y = labels_.data(), *const kept = kept_.data();
    const int64_t own = y[anchor];
    int32_t* const others = others_.data();
    int64_t size = 0;
    const auto run = [&](int64_t group, int64_t fixed, int64_t offset, auto qualifies) {
      const int64_t begin = size;
      for (int64_t j = 0; j < n_kept; ++j) {
        others[size] = int32_t(kept[j] + offset);
        size += qualifies(kept[j]);
      }
      if (size > begin) runs_[n_runs_++] = {group, fixed, size};
    };
    for (int64_t i = 0; i < n_kept; ++i) {
      const int64_t row = kept[i];
      if (y[row] == own && row != anchor) {
        run(a_.one_vs_rest ? own : 0, row, M, [&](int64_t n) {
          return in_anchors_group(own, own, y[n]) & window.holds(d[n] - d[row]);
        });
      } else if (y[row] != own && a_.one_vs_rest) {
        run(y[row], M + row, 0, [&](int64_t p) {
          return in_negatives_group(own, y[p], y[row]) & (p != anchor) &
                 window.holds(d[row] - d[p]);
        });
      }
    }
  }

  const PoolArgs& a_;
  int64_t M_, b_ = 0, n_kept_ = 0, n_runs_ = 0;
  Buffer<Run> runs_;
  Buffer<int32_t> others_;
  Buffer<int64_t> kept_, labels_;
};

// Rows cut into strips, stored [strips][rows], so that one strip of all rows is contiguous.
template <class T>
class Strips {
 public:
  static constexpr int kVectors = kRegisters / 4;
  static constexpr int64_t kWidth = kVectors * kLanes<T>;
  struct Strip {
    Vec<T> v[kVectors];
  };

  Strips(int64_t rows, int64_t H)
      : rows_(rows),
        H_(H),
        count(ceil_div(H, kWidth)),
        data_(count * rows),
        line_(count * kWidth) {}

  Strip* operator[](int64_t strip) const { return &data_[strip * rows_]; }
  void clear() { data_.filled(count * rows_); }

  // Rows `range` of episode b of a view become rows first + range.
  void read(const View& view, int64_t b, Range range, int64_t first) {
    std::fill(&line_[H_], &line_[count * kWidth], T(0));
    for (int64_t m = range.begin; m < range.end; ++m) {
      read_row(view, view.offset(b, m), view.stride[2], H_, line_.data());
      for (int64_t s = 0; s < count; ++s)
        memcpy(&(*this)[s][first + m], &line_[s * kWidth], sizeof(Strip));
    }
  }

  // The reverse, to dense rows of width H, unless `to` is null.
  void write(T* to, Range range, int64_t first) const {
    for (int64_t m = range.begin; to && m < range.end; ++m) {
      int64_t s = 0;
      for (; s < H_ / kWidth; ++s)
        memcpy(to + m * H_ + s * kWidth, &(*this)[s][first + m], sizeof(Strip));
      if (s < count)
        memcpy(to + m * H_ + s * kWidth, &(*this)[s][first + m], H_ % kWidth * sizeof(T));
    }
  }

 private:
  int64_t rows_, H_;

 public:
  const int64_t count;

 private:
  Buffer<Strip> data_;
  Buffer<T> line_;
};

inline Grid pool_grid(const PoolArgs& a) {
  const double M = a.pairs.M, triplets = M * M * M / (a.one_vs_rest ? 3 : 16);
  return split_rows(a.pairs.B, a.pairs.M, 1,
                    threads_for(a.pairs.B * (2 * triplets + 20 * M) * (a.H + 32)));
}

// Positives, negatives, then anchors.
template <class T>
void read_tables(const PoolArgs& a, int64_t b, Range anchors, Strips<T>& tables) {
  const int64_t M = a.pairs.M;
  tables.read(a.tables[1], b, {0, M}, 0);
  tables.read(a.tables[2], b, {0, M}, M);
  tables.read(a.tables[0], b, anchors, 2 * M);
}

template <class T>
void pool_forward(const PoolArgs& a) {
  constexpr int W = Strips<T>::kVectors;
  const int64_t B = a.pairs.B, M = a.pairs.M;
  if (a.one_vs_rest) check_labels(a.pairs.labels, B, M, a.G, "one_vs_rest");
  a.pairs.accumulator == DType::f64 ? unit_distances<double>(a.pairs)
                                    : unit_distances<float>(a.pairs);
  const Grid grid = pool_grid(a);
  const PartialSums<T> pooled(a.pooled, grid, 1 << 1, false);
  Buffer<int64_t> counts;
  counts.filled(grid.parts[1] * B * a.G);

  parallel(grid.count(), [&](int64_t part) {
    const Range episodes = grid.range(part, 0), anchors = grid.range(part, 1);
    Strips<T> tables(3 * M, a.H), sums(a.G, a.H);
    AnchorRuns runs(a);
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      T* out = a.pooled ? pooled.of(part) + b * a.G * a.H : nullptr;
      int64_t* count = &counts[(grid.coordinate(part, 1) * B + b) * a.G];
      runs.start(b);
      if (runs.spoilt()) {
        std::fill_n(out, a.G * a.H, T(NAN));
        continue;
      }
      read_tables(a, b, anchors, tables);
      sums.clear();
      for (int64_t m = anchors.begin; m < anchors.end; ++m) {
        runs.mine(m);
        runs.each(
            [&](int64_t group, int64_t, auto begin, auto end) { count[group] += end - begin; });
        for (int64_t s = 0; s < tables.count; ++s) {
          const auto* rows = tables[s];
          auto* groups = sums[s];
          runs.each([&](int64_t group, int64_t fixed, auto other, auto end) LEADNET_INLINE {
            Vec<T> pair[W], sum[W] = {};
            LEADNET_UNROLL for (int i = 0; i < W; ++i) pair[i] =
                rows[2 * M + m].v[i] + rows[fixed].v[i];
            do {
              LEADNET_UNROLL for (int i = 0; i < W; ++i) sum[i] +=
                  relu(pair[i] + rows[*other].v[i]);
            } while (++other < end);
            LEADNET_UNROLL for (int i = 0; i < W; ++i) groups[group].v[i] += sum[i];
          });
        }
      }
      sums.write(out, {0, a.G}, 0);
    }
  });
  pooled.finish();
  for (int64_t i = 0; i < B * a.G; ++i) {
    a.count[i] = 0;
    for (int64_t part = 0; part < grid.parts[1]; ++part) a.count[i] += counts[part * B * a.G + i];
  }
}

template <class T>
void pool_backward(const PoolArgs& a) {
  constexpr int W = Strips<T>::kVectors;
  const int64_t M = a.pairs.M;
  if (a.one_vs_rest) check_labels(a.pairs.labels, a.pairs.B, M, a.G, "one_vs_rest");
  const Grid grid = pool_grid(a);
  const PartialSums<T> grads[3] = {{a.grad_tables[0], grid, 0, false},
                                   {a.grad_tables[1], grid, 1 << 1, false},
                                   {a.grad_tables[2], grid, 1 << 1, false}};

  parallel(grid.count(), [&](int64_t part) {
    const Range episodes = grid.range(part, 0), anchors = grid.range(part, 1);
    const Range written[3] = {anchors, {0, M}, {0, M}};
    const int64_t first[3] = {2 * M, 0, M};
    Strips<T> tables(3 * M, a.H), sums(3 * M, a.H), incoming(a.G, a.H);
    AnchorRuns runs(a);
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      runs.start(b);
      const bool spoilt = runs.spoilt();
      read_tables(a, b, anchors, tables);
      incoming.read(a.pooled, b, {0, a.G}, 0);
      sums.clear();
      for (int64_t m = anchors.begin; m < anchors.end && !spoilt; ++m) {
        runs.mine(m);
        for (int64_t s = 0; s < tables.count; ++s) {
          const auto *rows = tables[s], *groups = incoming[s];
          auto* to = sums[s];
          runs.each([&](int64_t group, int64_t fixed, auto other, auto end) LEADNET_INLINE {
            Vec<T> pair[W], g[W], sum[W] = {};
            LEADNET_UNROLL for (int i = 0; i < W; ++i) {
              pair[i] = rows[2 * M + m].v[i] + rows[fixed].v[i], g[i] = groups[group].v[i];
            }
            do {
              const int64_t row = *other;
              LEADNET_UNROLL for (int i = 0; i < W; ++i) {
                const Vec<T> passed = relu_gradient(pair[i] + rows[row].v[i], g[i]);
                sum[i] += passed, to[row].v[i] += passed;
              }
            } while (++other < end);
            LEADNET_UNROLL for (int i = 0; i < W; ++i) to[fixed].v[i] += sum[i],
                to[2 * M + m].v[i] += sum[i];
          });
        }
      }
      for (int i = 0; i < 3; ++i) {
        if (!a.grad_tables[i]) continue;
        T* out = grads[i].of(part) + b * M * a.H;
        sums.write(out, written[i], first[i]);
        if (spoilt) std::fill(out + written[i].begin * a.H, out + written[i].end * a.H, T(NAN));
      }
    }
  });
  for (const auto& grad : grads) grad.finish();
}

}  // namespace
}  // namespace leadnet::cpu
