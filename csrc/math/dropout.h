// Counter-based dropout: the mask is a function of seed and position, and is never stored.
// leadnet_ext/reference/dropout.py gives the same bits.
#pragma once

#include "math/number.h"

namespace leadnet {

enum class Side : int { query, key };

// U is uint32_t or a vector of them. Only the high bits of the result are well mixed.
template <class U>
LEADNET_HD U mix_bits(U x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  return (x ^ (x >> 15)) * 0x735a2d97u;
}

// `row` numbers the mapped vectors of one side: (episode * rows + row) * C + attribute.
LEADNET_HD uint32_t dropout_row_key(int64_t seed, Side side, int64_t row) {
  const uint64_t counter = 2 * uint64_t(row) + uint64_t(side), key = uint64_t(seed);
  return mix_bits(mix_bits(uint32_t(counter ^ key)) + uint32_t(counter >> 32) +
                  uint32_t(key >> 32));
}

struct Dropout {
  const int64_t* seed = nullptr;  // on the device; null without dropout
  uint32_t threshold = 0;         // p * 2^32
  double gain = 1;                // 1 / (1 - p)

  // What to multiply element `column` of a mapped vector by: 0 or the gain.
  template <class V, class U>
  LEADNET_HD V factor(uint32_t row_key, U column, V kept) const {
    return mix_bits<U>(row_key + column * 0x9e3779b9u) >= threshold ? kept : V{};
  }
};

}  // namespace leadnet
