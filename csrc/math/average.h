// The softmax of Eq. 5, and its derivative.
#pragma once

#include "math/number.h"

namespace leadnet {

// One (query, key, attribute) of a weighted average.
template <class V>
struct AverageEntry {
  V sim, inverse_temperature, bias;

  LEADNET_HD V term() const {
    return bias == minus_infinity<V>() ? bias : sim * inverse_temperature + bias;
  }
  // `along` is the output's gradient dotted with this key's values; `mean` is its weighted mean.
  static LEADNET_HD V term_gradient(V weight, V along, V mean) { return weight * (along - mean); }
  LEADNET_HD V temperature_gradient(V term_gradient) const {
    const V g = -term_gradient * sim * inverse_temperature * inverse_temperature;
    return bias == minus_infinity<V>() ? V{} : g;
  }
};

}  // namespace leadnet
