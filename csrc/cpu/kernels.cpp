// Compiled once for each instruction set. Only the table has external linkage.
#include "cpu/kernels.h"

#include "cpu/attribute.h"
#include "cpu/average.h"
#include "cpu/hidden_pairs.h"
#include "cpu/left_out.h"
#include "cpu/loss.h"
#include "cpu/mining.h"
#include "cpu/pool.h"
#include "cpu/prototypes.h"

#define BY_ACCUMULATOR(kernel, dtype) \
  [](const auto& a) { return a.dtype == DType::f64 ? kernel<double>(a) : kernel<float>(a); }

namespace leadnet::cpu {

constinit const Kernels LEADNET_KERNELS = {
    BY_ACCUMULATOR(attribute_forward, accumulator),
    BY_ACCUMULATOR(attribute_backward, accumulator),
    BY_ACCUMULATOR(prototypes_forward, accumulator),
    BY_ACCUMULATOR(prototypes_backward, accumulator),
    BY_ACCUMULATOR(left_out_forward, accumulator),
    BY_ACCUMULATOR(left_out_backward, accumulator),
    BY_ACCUMULATOR(unit_distances, accumulator),
    BY_ACCUMULATOR(count_triplets, accumulator),
    BY_ACCUMULATOR(list_triplets, accumulator),
    BY_ACCUMULATOR(loss_forward, pairs.accumulator),
    BY_ACCUMULATOR(loss_backward, pairs.accumulator),
    BY_ACCUMULATOR(pool_forward, accumulator),
    BY_ACCUMULATOR(pool_backward, accumulator),
    BY_ACCUMULATOR(pairs_forward, accumulator),
    BY_ACCUMULATOR(pairs_backward, accumulator),
    BY_ACCUMULATOR(average_forward, accumulator),
    BY_ACCUMULATOR(average_backward, accumulator),
};

}  // namespace leadnet::cpu
