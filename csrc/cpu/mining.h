// Counts and lists triplets, an anchor at a time, with a negative in each lane.
#pragma once

#include <atomic>

#include "cpu/parallel.h"
#include "math/arguments.h"

namespace leadnet::cpu {
namespace {

// Splits the references into an anchor's positives and negatives.
template <class T>
class AnchorSplit {
 public:
  AnchorSplit(const RowLabels& refs, int64_t count)
      : count_(count), labels_(count), positives_(count + 1) {
    for (int64_t r = 0; r < count; ++r) labels_[r] = refs(0, r);
    negative_.filled(padded<T>(count));
  }

  // `itself` is the reference that is the anchor, or -1.
  void select(int64_t label, int64_t itself) {
    const int64_t count = count_, *const labels = labels_.data();
    IntOf<T>* __restrict negative = negative_.data();
    for (int64_t r = 0; r < count; ++r) negative[r] = labels[r] != label ? -1 : 0;
    n_positives = 0;
    for (int64_t r = 0; r < count; r += kLanes<T>) {
      const Mask<T> same = ~load(negative + r) & first_lanes<T>(lanes_left<T>(r, count));
      for (unsigned bits = lane_bits<T>(same); bits; bits &= bits - 1) {
        const int64_t p = r + __builtin_ctz(bits);
        positives_[n_positives] = p;
        n_positives += p != itself;
      }
    }
  }

  int64_t positive(int64_t i) const { return positives_[i]; }
  const IntOf<T>* negative() const { return negative_.data(); }  // a mask, in whole vectors

  int64_t n_positives = 0;

 private:
  int64_t count_;
  Buffer<int64_t> labels_, positives_;
  Buffer<IntOf<T>> negative_;
};

template <class T>
class Miner {
 public:
  explicit Miner(const MineArgs& a)
      : a_(a), window_(Window<T>::of(a.kind, T(a.margin))), split_(a.refs, a.R) {}

  // Calls f(p, scan) for each positive of anchor m; scan(g) calls g(r, mask) along the negatives.
  template <class F>
  LEADNET_HD void each_positive(int64_t m, F f) {
    split_.select(a_.anchors(0, m), a_.self ? m : -1);
    if (split_.n_positives == 0) return;
    const View& d = a_.distances;
    const T* row = vector_rows(d, d.offset(m), 1, 0, a_.R, d.stride[1], scratch_)[0];
    const IntOf<T>* negative = split_.negative();
    const Window<T> window = window_;
    const int64_t end = a_.R;
    for (int64_t i = 0; i < split_.n_positives; ++i) {
      const int64_t p = split_.positive(i);
      const Vec<T> near = splat<Vec<T>>(row[p]);
      f(p, [&](auto g) LEADNET_INLINE {
        for (int64_t r = 0; r < end; r += kLanes<T>) {
          g(r, window.lists(near, load(row + r)) & load(negative + r));
        }
      });
    }
  }

 private:
  const MineArgs& a_;
  Window<T> window_;
  AnchorSplit<T> split_;
  Buffer<T> scratch_;
};

template <class T>
int64_t count_triplets(const MineArgs& a) {
  std::atomic<int64_t> total = 0;
  const int64_t parts = threads_for(32.0 * a.M * a.R), kTurn = 8;
  parallel(parts, [&](int64_t part) {
    Miner<T> miner(a);
    for (int64_t begin = part * kTurn; begin < a.M && total <= a.limit; begin += parts * kTurn) {
      int64_t found = 0;
      for (int64_t m = begin; m < std::min(a.M, begin + kTurn); ++m) {
        int64_t count = 0;
        miner.each_positive(m, [&](int64_t, auto scan) {
          Mask<T> hits{};
          scan([&](int64_t, Mask<T> hit) { hits -= hit; });
          count += sum_lanes(hits);
        });
        found += a.ends[m] = count;
      }
      total += found;
    }
  });
  if (total > a.limit) return total;
  for (int64_t m = 1; m < a.M; ++m) a.ends[m] += a.ends[m - 1];
  return total;
}

// For each four bits, the positions of those that are set.
struct BitPositions {
  int64_t of[16][4] = {};
  int count[16] = {};

  constexpr BitPositions() {
    for (int bits = 0; bits < 16; ++bits) {
      for (int i = 0; i < 4; ++i) {
        if (bits >> i & 1) of[bits][count[bits]++] = i;
      }
    }
  }
};
constexpr BitPositions kBitPositions;

// Appends first + i for each set bit i, without a branch. Writes up to 4 elements past the end.
template <int Bits>
LEADNET_HD int64_t* append_bits(int64_t* to, int64_t first, unsigned bits) {
  LEADNET_UNROLL for (int i = 0; i < Bits; i += 4) {
    const unsigned four = bits >> i & 15;
    Vec<int64_t, 4> positions;
    memcpy(&positions, kBitPositions.of[four], sizeof(positions));
    positions += first + i;
    memcpy(to, &positions, sizeof(positions));
    to += kBitPositions.count[four];
  }
  return to;
}

template <class T>
void list_triplets(const MineArgs& a) {
  const int64_t total = a.ends[a.M - 1], parts = threads_for(32.0 * a.M * a.R + 32.0 * total);
  const auto boundary = [&](int64_t part) {
    return part == 0 ? 0 : std::upper_bound(a.ends, a.ends + a.M, total * part / parts) - a.ends;
  };
  parallel(parts, [&](int64_t part) {
    Miner<T> miner(a);
    Buffer<int64_t> found(padded<T>(a.R) + 4);
    for (int64_t m = boundary(part), last = boundary(part + 1); m < last; ++m) {
      int64_t at = m > 0 ? a.ends[m - 1] : 0;
      if (at == a.ends[m]) continue;
      std::fill(a.anchor + at, a.anchor + a.ends[m], m);
      miner.each_positive(m, [&](int64_t p, auto scan) {
        int64_t* end = found.data();
        scan([&](int64_t r, Mask<T> hit) {
          end = append_bits<kLanes<T>>(end, r, lane_bits<T>(hit));
        });
        const int64_t count = std::min<int64_t>(end - found.data(), a.ends[m] - at);
        std::fill_n(a.positive + at, count, p);
        std::copy_n(found.data(), count, a.negative + at);
        at += count;
      });
    }
  });
}

}  // namespace
}  // namespace leadnet::cpu
