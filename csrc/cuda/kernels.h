// The launches behind each op. math/arguments.h says what they compute.
#pragma once

#include "cuda/device.h"
#include "math/arguments.h"

namespace leadnet::cuda {

void attribute_forward(Device& device, const AttributeArgs& a);
void attribute_backward(Device& device, const AttributeArgs& a);
void prototypes_forward(Device& device, const PrototypeArgs& a);
void prototypes_backward(Device& device, const PrototypeArgs& a);
void left_out_forward(Device& device, const LeftOutArgs& a);
void left_out_backward(Device& device, const LeftOutArgs& a);
void unit_distances(Device& device, const DistanceArgs& a);
int64_t count_triplets(Device& device, const MineArgs& a);
void list_triplets(Device& device, const MineArgs& a);
void loss_forward(Device& device, const LossArgs& a);
void loss_backward(Device& device, const LossArgs& a);
void pool_forward(Device& device, const PoolArgs& a);
void pool_backward(Device& device, const PoolArgs& a);
void pairs_forward(Device& device, const PairArgs& a);
void pairs_backward(Device& device, const PairArgs& a);
void average_forward(Device& device, const AverageArgs& a);
void average_backward(Device& device, const AverageArgs& a);

}  // namespace leadnet::cuda
