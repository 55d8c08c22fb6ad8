// A support row u against the prototype k of its class without it, and the derivatives.
#pragma once

#include "math/similarity.h"

namespace leadnet {

// `share` is 1 / (the class's other rows).
template <class V>
LEADNET_HD V mean_without(V mean, V u, V share) {
  return (mean - u) * share + mean;
}

template <class V>
struct LeftOutSums {
  V pair{}, row{}, mean{};

  LEADNET_HD void add(Metric metric, V u, V k) {
    pair = metric == Metric::sqeuclidean ? accumulate_pair<true>(pair, u, k)
                                         : accumulate_pair<false>(pair, u, k);
    row = u * u + row, mean = k * k + mean;
  }
  LEADNET_HD void merge(const LeftOutSums& other) {
    pair += other.pair, row += other.row, mean += other.mean;
  }
};

// The finished sums of a row.
template <class V>
struct LeftOut {
  V row_inverse, mean_inverse, sim;

  LEADNET_HD LeftOut(Metric metric, const LeftOutSums<V>& sums)
      : row_inverse(normalises_query(metric) ? inverse_norm(sums.row) : splat<V>(1)),
        mean_inverse(normalises_key(metric) ? inverse_norm(sums.mean) : splat<V>(1)),
        sim(similarity(metric, sums.pair, row_inverse, mean_inverse)) {}
};

// From the gradient g of the similarity to those of the row and of the whole class's prototype.
template <class V>
struct LeftOutPull {
  V weight, row_radial, mean_radial;

  static LEADNET_HD LeftOutPull of(Metric metric, const LeftOut<V>& own, V g) {
    return {pull_weight(metric, g, own.row_inverse, own.mean_inverse),
            normalises_query(metric) ? -radial(g * own.sim, own.row_inverse) : V{},
            normalises_key(metric) ? -radial(g * own.sim, own.mean_inverse) : V{}};
  }
  LEADNET_HD void apply(Metric metric, V u, V k, V share, V& grad_row, V& grad_mean) const {
    const bool difference = metric == Metric::sqeuclidean;
    const V du = difference ? accumulate_pull<true>(V{}, weight, u, k)
                            : accumulate_pull<false>(row_radial * u, weight, u, k);
    const V dk = difference ? -du : accumulate_pull<false>(mean_radial * k, weight, k, u);
    grad_row = du - dk * share, grad_mean = dk * share + dk;
  }
};

}  // namespace leadnet
