// Where the threads put the gradients of queries, keys, scale and shift.
#pragma once

#include "cpu/sheet.h"

namespace leadnet::cpu {
namespace {

// The gradient of one side's rows. Rows that are final when they come go straight to the result.
template <class T>
class RowGradient {
 public:
  RowGradient(const View& view, const AttributePlan<T>& plan, Side side)
      : view(view),
        direct_(view.dtype != kDType<T> && plan.meets_once(side) &&
                (view.size[2] > 1 || plan.grid.parts[kAttributes] == 1)),
        sums_(direct_ ? absent_ : view, plan.grid,
              (view.size[2] == 1) << kAttributes | 1 << (side == Side::query ? kKeys : kQueries),
              false) {}

  // A part's sums, laid out as the view; null if there are none.
  T* of(int64_t part) const { return sums_.of(part); }

  // Sets the gradient of `range`, or adds to it.
  void put(T* sums, int64_t b, Range range, int64_t c, Rows<T> from, bool first) const {
    for (int64_t i = 0; view && i < range.size(); ++i) {
      const int64_t at = view.offset(b, range.begin + i, c);
      direct_ ? write_row(view, at, view.size[3], from[i])
              : deposit(sums + at, from[i], view.size[3], first);
    }
  }
  void finish() const { sums_.finish(); }

  const View& view;

 private:
  const View absent_;
  const bool direct_;
  PartialSums<T> sums_;
};

template <class T>
struct FeatureGradients {
  static constexpr unsigned kRows = 1 << kEpisodes | 1 << kQueries | 1 << kKeys;
  RowGradient<T> query, key;
  PartialSums<T> scale, shift;

  FeatureGradients(const AttributeArgs& a, const AttributePlan<T>& plan)
      : query(a.grad.query, plan, Side::query),
        key(a.grad.key, plan, Side::key),
        scale(a.grad.scale, plan.grid, kRows, false),
        shift(a.grad.shift, plan.grid, kRows, false) {}

  const RowGradient<T>& operator[](Side side) const { return side == Side::query ? query : key; }
  void finish() const { query.finish(), key.finish(), scale.finish(), shift.finish(); }
};

}  // namespace
}  // namespace leadnet::cpu
