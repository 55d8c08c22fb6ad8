// Splits work into parts that depend only on the sizes and the thread count, and sums the parts'
// results in a fixed order, so that the same call gives the same bits.
#pragma once

#include "cpu/rows.h"
#include "cpu/threads.h"

namespace leadnet::cpu {
namespace {

// How many threads are worth waking for about `operations` scalar multiply-adds.
inline int64_t threads_for(double operations) {
  constexpr double kPerThread = 1.5e5;
  if (operations < 2 * kPerThread) return 1;
  return int64_t(std::min(double(thread_count()), operations / kPerThread));
}

// Copying an element costs about as much as this many multiply-adds.
constexpr double kCopyCost = 6;

template <class F>
void parallel(int64_t parts, const F& f) {
  if (parts == 1) return f(0);
  run_parts(parts, [](int64_t part, const void* g) { (*static_cast<const F*>(g))(part); }, &f);
}

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

inline Range split(int64_t size, int64_t parts, int64_t part) {
  return {size * part / parts, size * (part + 1) / parts};
}

// Calls f on ranges that cover 0..size.
template <class F>
void parallel_ranges(int64_t size, double operations, const F& f) {
  const int64_t parts = std::min(size, threads_for(operations));
  if (parts > 0) parallel(parts, [&](int64_t part) { f(split(size, parts, part)); });
}

// A split of four axes, numbered as a View's. No part is empty if no axis is.
struct Grid {
  int64_t size[4], parts[4];

  int64_t count() const { return parts[0] * parts[1] * parts[2] * parts[3]; }
  int64_t coordinate(int64_t part, int axis) const {
    for (int inner = 3; inner > axis; --inner) part /= parts[inner];
    return part % parts[axis];
  }
  Range range(int64_t part, int axis) const {
    return split(size[axis], parts[axis], coordinate(part, axis));
  }
};

// The best split of episodes (axis 0) and rows (axis 1). A part also pays `overhead` rows for each
// episode that it touches.
inline Grid split_rows(int64_t episodes, int64_t rows, int64_t overhead, int64_t threads) {
  Grid best{{episodes, rows, 1, 1}, {1, 1, 1, 1}};
  int64_t least = INT64_MAX;
  for (int64_t across = std::min(threads, episodes); across > 0; --across) {
    const int64_t within = std::max<int64_t>(1, std::min(threads / across, rows));
    const int64_t cost = ceil_div(episodes, across) * (ceil_div(rows, within) + overhead);
    if (cost < least) least = cost, best.parts[0] = across, best.parts[1] = within;
  }
  return best;
}

// A dense result that is a sum over some axes of a Grid. Parts that differ along those axes get
// their own copies, in type T; a lone copy of the right dtype is the result itself.
template <class T>
class PartialSums {
 public:
  // `summed` has a bit for each axis. With `zeroed` false, the parts write every element.
  PartialSums(const View& result, const Grid& grid, unsigned summed, bool zeroed)
      : result_(result), grid_(grid), summed_(summed), numel_(result ? result.numel() : 0) {
    if (!result) return;
    for (int axis = 0; axis < 4; ++axis) copies_ *= summed >> axis & 1 ? grid.parts[axis] : 1;
    in_place_ = result.dtype == kDType<T>;
    T* spare = copies_ > in_place_ ? spare_.reserve((copies_ - in_place_) * numel_) : nullptr;
    if (zeroed && in_place_) std::fill_n(copy(0), numel_, T(0));
    if (zeroed && spare) std::fill_n(spare, (copies_ - in_place_) * numel_, T(0));
  }

  // Null if the result is not wanted.
  T* of(int64_t part) const {
    if (!result_) return nullptr;
    int64_t index = 0;
    for (int axis = 0; axis < 4; ++axis) {
      if (summed_ >> axis & 1) index = index * grid_.parts[axis] + grid_.coordinate(part, axis);
    }
    return copy(index);
  }

  void finish() const {
    if (!result_ || (copies_ == 1 && in_place_)) return;
    parallel_ranges(numel_, kCopyCost * numel_ * copies_, [&](Range r) {
      T* __restrict total = copy(0) + r.begin;
      for (int64_t i = 1; i < copies_; ++i) {
        const T* __restrict other = copy(i) + r.begin;
        for (int64_t j = 0; j < r.size(); ++j) total[j] += other[j];
      }
      if (!in_place_) write_row(result_, r.begin, r.size(), total);
    });
  }

 private:
  T* copy(int64_t i) const {
    return i < in_place_ ? result_.as<T>() : spare_.data() + (i - in_place_) * numel_;
  }

  const View& result_;
  const Grid& grid_;
  unsigned summed_;
  int64_t numel_, copies_ = 1, in_place_ = 0;
  Buffer<T> spare_;
};

// Sets `to`, or adds to it. `from` has whole vectors.
template <class T>
LEADNET_HD void deposit(T* to, const T* from, int64_t width, bool first) {
  for (int64_t d = 0; d < width; d += kLanes<T>) {
    const int count = lanes_left<T>(d, width);
    store(to + d, first ? load(from + d) : load(from + d) + load(to + d, count), count);
  }
}

}  // namespace
}  // namespace leadnet::cpu
