// The τ gate's sigmoid.
#pragma once

#include "math/number.h"

namespace leadnet {

template <class V>
struct Sigmoid {
  V value, slope;

  static LEADNET_HD Sigmoid of(V x) {
    const V small = Number<V>::exp(x > V{} ? -x : x), large = 1 / (1 + small);
    return {x > V{} ? large : small * large, small * large * large};
  }
};

}  // namespace leadnet
