// The triplet loss. A hinge is margin + d(a, p) - d(a, n), so both the sum and its gradient follow
// from how often each pair takes part, and no triplet is listed.
#pragma once

#include <numeric>

#include "cpu/distances.h"
#include "cpu/mining.h"

namespace leadnet::cpu {
namespace {

// For one anchor, the number of hinges that each row is the positive of, or minus the number that
// it is the negative of.
template <class T>
class PairUses {
  using I = IntOf<T>;
  static constexpr int64_t kSortAbove = 24 * kLanes<T>;  // positives; below it a scan is faster

 public:
  explicit PairUses(const LossArgs& a)
      : a_(a.pairs),
        window_(Window<T>::of_hinges(a.kind, T(a.margin))),
        split_(a_.labels, a_.M),
        width_(padded<T>(a_.M)),
        negatives_(width_) {}

  const T* distances(int64_t m) const { return static_cast<const T*>(a_.distances) + m * a_.M; }

  // Valid, in whole vectors, until the next call.
  const I* of(int64_t m) {
    split_.select(a_.labels(0, m), m);
    uses_.filled(width_);
    split_.n_positives > kSortAbove ? search(distances(m)) : scan(distances(m));
    return uses_.data();
  }

 private:
  void scan(const T* row) {
    T* const negatives = negatives_.data();
    I* const uses = uses_.data();
    const Window<T> window = window_;
    const int64_t width = width_;
    for (int64_t r = 0; r < width; r += kLanes<T>) {
      const Vec<T> d = load(row + r, lanes_left<T>(r, a_.M));
      store(negatives + r, load(split_.negative() + r) ? d : not_a_number<Vec<T>>());
    }
    for (int64_t i = 0; i < split_.n_positives; ++i) {
      const int64_t p = split_.positive(i);
      const T near = row[p];
      Mask<T> hits{};
      for (int64_t r = 0; r < width; r += kLanes<T>) {
        const Mask<T> hit = window.holds(load(negatives + r) - near);
        store(uses + r, load(uses + r) + hit);
        hits -= hit;
      }
      uses[p] = sum_lanes(hits);
    }
  }

  // The gap falls as d(a, p) rises, so a negative's positives are a run of the sorted ones.
  void search(const T* row) {
    const int64_t count = split_.n_positives;
    Positive* order = order_.reserve(count);
    for (int64_t i = 0; i < count; ++i) order[i] = {row[split_.positive(i)], split_.positive(i)};
    std::sort(order, order + count,
              [](const Positive& x, const Positive& y) { return x.near < y.near; });
    T* near = negatives_.data();
    for (int64_t i = 0; i < count; ++i) near[i] = order[i].near;
    I* steps = steps_.filled(count + 1);
    const auto first_within = [&](T far, T bound) {
      int64_t at = 0;
      for (int64_t left = count; left > 1; left -= left / 2) {
        at += -int64_t(!(far - near[at + left / 2 - 1] <= bound)) & (left / 2);
      }
      return at + !(far - near[at] <= bound);
    };
    for (int64_t r = 0; r < a_.M; ++r) {
      if (!split_.negative()[r]) continue;
      const int64_t begin = first_within(row[r], window_.up_to);
      const int64_t end = std::max(begin, first_within(row[r], window_.above));
      uses_[r] = I(begin - end), ++steps[begin], --steps[end];
    }
    I running = 0;
    for (int64_t i = 0; i < count; ++i) uses_[order[i].row] = running += steps[i];
  }

  struct Positive {
    T near;
    int64_t row;
  };

  const DistanceArgs& a_;
  Window<T> window_;
  AnchorSplit<T> split_;
  int64_t width_;
  Buffer<T> negatives_;
  Buffer<I> uses_, steps_;
  Buffer<Positive> order_;
};

template <class T>
void loss_forward(const LossArgs& a) {
  unit_distances<T>(a.pairs);
  const int64_t M = a.pairs.M;
  *a.count = 0;
  if (has_nan_row<T>(a.pairs, 0)) return fill(a.loss, NAN);
  Buffer<double> sums(M);
  Buffer<int64_t> counts(M);
  parallel_ranges(M, 32.0 * M * M, [&](Range anchors) {
    PairUses<T> pairs(a);
    for (int64_t m = anchors.begin; m < anchors.end; ++m) {
      const IntOf<T>* uses = pairs.of(m);
      const T* distances = pairs.distances(m);
      constexpr int kChains = 8;
      double sum[kChains] = {};
      int64_t count = 0, r = 0;
      for (; r + kChains <= M; r += kChains) {
        for (int i = 0; i < kChains; ++i) sum[i] += double(uses[r + i]) * distances[r + i];
      }
      for (; r < M; ++r) sum[0] += double(uses[r]) * distances[r];
      for (r = 0; r < M; ++r) count += std::max<IntOf<T>>(uses[r], 0);
      sums[m] = std::accumulate(sum, sum + kChains, 0.0), counts[m] = count;
    }
  });
  *a.count = std::accumulate(counts.data(), counts.data() + M, int64_t(0));
  const double sum = std::accumulate(sums.data(), sums.data() + M, 0.0);
  a.loss.store(0, *a.count ? sum / *a.count + a.margin : 0.0);
}

// Adds the pulls of some anchors' pairs to `slots`, and each row's pull weights to `weight_sums`.
template <class T>
void pull_anchors(const LossArgs& a, Range anchors, const UnitRows<T>& unit, KeySlot<T>* slots,
                  T* weight_sums) {
  using V = Vec<T>;
  const int64_t M = a.pairs.M;
  const T per_use = T(a.loss.load<double>(0) / std::max<int64_t>(*a.count, 1));
  PairUses<T> pairs(a);
  Buffer<T> weights(padded<T>(M) * kPullRows);
  for (int64_t tile = anchors.begin; tile < anchors.end; tile += kPullRows) {
    const int64_t count = std::min<int64_t>(kPullRows, anchors.end - tile);
    for (int64_t i = 0; i < count; ++i) {
      const IntOf<T>* uses = pairs.of(tile + i);
      V own{};
      for (int64_t r = 0; r < M; r += kLanes<T>) {
        const V g = __builtin_convertvector(load(uses + r), V) * per_use;
        const V d = load(pairs.distances(tile + i) + r, lanes_left<T>(r, M));
        const V w = distance_pull_weight(a.pairs.distance, g, d);
        LEADNET_UNROLL for (int j = 0; j < kLanes<T>; ++j) weights[(r + j) * kPullRows + i] = w[j];
        store(weight_sums + r, load(weight_sums + r) + w);
        own += w;
      }
      weight_sums[tile + i] += sum_lanes(own);
    }
    pull_tiles(count, [&](auto size, int first) LEADNET_INLINE {
      constexpr int R = size;
      for (KeySlot<T>* slot = slots; slot < slots + unit.width / kLanes<T> * M; slot += M) {
        V u[R], pull[R] = {};
        LEADNET_UNROLL for (int i = 0; i < R; ++i) u[i] = slot[tile + first + i].value;
        pull_tile<true>(u, pull, &weights[first], slot, M);
        LEADNET_UNROLL for (int i = 0; i < R; ++i) slot[tile + first + i].pull += pull[i];
      }
    });
  }
}

template <class T>
void loss_backward(const LossArgs& a) {
  const int64_t M = a.pairs.M, D = a.pairs.D;
  if (has_nan_row<T>(a.pairs, 0)) return fill(a.grad_rows, NAN);
  UnitRows<T> unit;
  unit.read(a.pairs.rows, a.pairs.labels, 0, M, D, true);
  const int64_t vectors = unit.width / kLanes<T>, line = padded<T>(M);
  const int64_t parts = std::min(ceil_div(M, 4 * kPullRows), threads_for(2.0 * M * M * (D + 16)));
  Buffer<KeySlot<T>> all_slots(parts * vectors * M);
  Buffer<T> weight_sums;
  weight_sums.filled(parts * line);
  parallel(parts, [&](int64_t part) {
    KeySlot<T>* slots = &all_slots[part * vectors * M];
    for (int64_t m = 0; m < M; ++m) {
      for (int64_t v = 0; v < vectors; ++v)
        slots[v * M + m] = {load(unit.from(m)[0] + v * kLanes<T>), Vec<T>{}};
    }
    pull_anchors(a, split(M, parts, part), unit, slots, &weight_sums[part * line]);
  });
  parallel_ranges(M, kCopyCost * M * D * parts, [&](Range rows) {
    Buffer<T> grad(unit.width);
    for (int64_t m = rows.begin; m < rows.end; ++m) {
      const T* row = unit.from(m)[0];
      T weights = 0;
      Vec<T> along{};
      for (int64_t part = 0; part < parts; ++part) weights += weight_sums[part * line + m];
      for (int64_t v = 0; v < vectors; ++v) {
        Vec<T> pull{};
        for (int64_t part = 0; part < parts; ++part)
          pull += all_slots[(part * vectors + v) * M + m].pull;
        store(&grad[v * kLanes<T>], pull);
        along += pull * load(row + v * kLanes<T>);
      }
      const T inverse = unit.inverse_norms[m];
      const T multiple = unit_row_multiple(a.pairs.distance, inverse, weights, sum_lanes(along));
      for (int64_t d = 0; d < unit.width; d += kLanes<T>) {
        store(&grad[d], (load(row + d) * multiple + load(&grad[d])) * inverse);
      }
      write_row(a.grad_rows, m * D, D, grad.data());
    }
  });
}

}  // namespace
}  // namespace leadnet::cpu
