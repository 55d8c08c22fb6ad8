// The kernels of one instruction set.
#pragma once

#include "math/arguments.h"

namespace leadnet::cpu {

struct Kernels {
  void (*attribute_forward)(const AttributeArgs&);
  void (*attribute_backward)(const AttributeArgs&);
  void (*prototypes_forward)(const PrototypeArgs&);
  void (*prototypes_backward)(const PrototypeArgs&);
  void (*left_out_forward)(const LeftOutArgs&);
  void (*left_out_backward)(const LeftOutArgs&);
  void (*unit_distances)(const DistanceArgs&);
  int64_t (*count_triplets)(const MineArgs&);
  void (*list_triplets)(const MineArgs&);
  void (*loss_forward)(const LossArgs&);
  void (*loss_backward)(const LossArgs&);
  void (*pool_forward)(const PoolArgs&);
  void (*pool_backward)(const PoolArgs&);
  void (*pairs_forward)(const PairArgs&);
  void (*pairs_backward)(const PairArgs&);
  void (*average_forward)(const AverageArgs&);
  void (*average_backward)(const AverageArgs&);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace leadnet::cpu
