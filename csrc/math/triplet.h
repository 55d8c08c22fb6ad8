// Distances between unit rows, and the rules that choose triplets from them.
#pragma once

#include "math/similarity.h"

namespace leadnet {

enum class Kind : int { semihard, all, hard, easy };
enum class Distance : int { unit_euclidean, cosine };

// (1 - |unit row|²) / 2, which is 0 unless the norm was floored or overflowed.
template <class T>
LEADNET_HD T unit_shortfall(T sum_of_squares, T inverse_norm) {
  if (inverse_norm == 0) return T(0.5);
  const bool floored = inverse_norm >= T(kLargestInverseNorm);
  return floored ? (1 - sum_of_squares * inverse_norm * inverse_norm) / 2 : T(0);
}

// `square` is Σ (u - v)², summed in one order wherever the rows stand, so that identical rows get
// identical distances, and exactly 0 to each other. `shortfalls` is the sum of both rows'.
template <class V>
LEADNET_HD V unit_distance(Distance distance, V square, V shortfalls) {
  return distance == Distance::cosine ? square / 2 + shortfalls : Number<V>::sqrt(square);
}

// The weight of a pair in accumulate_pull<true>, from the gradient g of its distance d.
template <class V>
LEADNET_HD V distance_pull_weight(Distance distance, V g, V d) {
  if (distance == Distance::cosine) return -g;
  return d == V{} ? V{} : -g / d;
}

// A row's gradient is inverse_norm * (pull + multiple * unit row). This is the multiple, from the
// sum of the row's pull weights and from pull · unit row.
template <class T>
LEADNET_HD T unit_row_multiple(Distance distance, T inverse_norm, T weights, T pull_along_unit) {
  if (inverse_norm >= T(kLargestInverseNorm)) return distance == Distance::cosine ? weights : T(0);
  return -pull_along_unit;
}

// A triplet qualifies when above < gap <= up_to, where gap = d(a, n) - d(a, p).
template <class T>
struct Window {
  T above;  // NaN for no lower bound
  T up_to;

  static LEADNET_HD Window of(Kind kind, T margin) {
    if (kind == Kind::semihard) return {T(0), margin};
    if (kind == Kind::all) return {not_a_number<T>(), margin};
    if (kind == Kind::hard) return {not_a_number<T>(), margin < 0 ? margin : T(0)};
    return {margin, T(INFINITY)};
  }
  // The triplets of `kind` whose hinge, margin - gap, is not zero. Call it on the host.
  static inline Window of_hinges(Kind kind, T margin) {
    const Window all = of(kind, margin);
    return {all.above, all.up_to < margin ? all.up_to : std::nextafter(margin, T(-INFINITY))};
  }
  template <class V>
  LEADNET_HD auto holds(V gap) const {
    return (!(gap <= above)) & (gap <= up_to);
  }
  // What a miner lists. A NaN distance qualifies, so that it reaches the caller's loss.
  template <class V>
  LEADNET_HD auto lists(V to_positive, V to_negative) const {
    return holds(to_negative - to_positive) | (to_positive != to_positive) |
           (to_negative != to_negative);
  }
};

// One-vs-rest group g relabels rows as (label == g). So a triplet whose negative's label differs
// from both others is in the negative's group, and also in the anchor's if the positive shares it.
LEADNET_HD bool in_negatives_group(int64_t anchor, int64_t positive, int64_t negative) {
  return negative != anchor && negative != positive;
}

LEADNET_HD bool in_anchors_group(int64_t anchor, int64_t positive, int64_t negative) {
  return positive == anchor && negative != anchor;
}

// ReLU that keeps NaN, and its derivative times g.
template <class V>
LEADNET_HD V relu(V x) {
  return V{} > x ? V{} : x;
}

template <class V>
LEADNET_HD V relu_gradient(V x, V g) {
  return x <= V{} ? V{} : g;
}

}  // namespace leadnet
