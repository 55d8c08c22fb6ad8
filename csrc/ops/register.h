// Binds every op to a back end: a class, constructed from the call's first tensor, whose methods
// take the structs of math/arguments.h.
#pragma once

#include "ops/attribute.h"
#include "ops/average.h"
#include "ops/left_out.h"
#include "ops/pairs.h"
#include "ops/prototypes.h"
#include "ops/triplets.h"

namespace leadnet::ops {

template <class Backend, class Library>
void register_kernels(Library& m) {
  m.impl("attribute", TORCH_BOX(&attribute<Backend>));
  m.impl("attribute_backward", TORCH_BOX(&attribute_backward<Backend>));
  m.impl("prototypes", TORCH_BOX(&prototypes<Backend>));
  m.impl("prototypes_backward", TORCH_BOX(&prototypes_backward<Backend>));
  m.impl("leave_one_out", TORCH_BOX(&leave_one_out<Backend>));
  m.impl("leave_one_out_backward", TORCH_BOX(&leave_one_out_backward<Backend>));
  m.impl("unit_distances", TORCH_BOX(&unit_distances<Backend>));
  m.impl("mine_triplets", TORCH_BOX(&mine_triplets<Backend>));
  m.impl("triplet_loss", TORCH_BOX(&triplet_loss<Backend>));
  m.impl("triplet_loss_backward", TORCH_BOX(&triplet_loss_backward<Backend>));
  m.impl("triplet_pool", TORCH_BOX(&triplet_pool<Backend>));
  m.impl("triplet_pool_backward", TORCH_BOX(&triplet_pool_backward<Backend>));
  m.impl("pair_pool", TORCH_BOX(&pair_pool<Backend>));
  m.impl("pair_pool_backward", TORCH_BOX(&pair_pool_backward<Backend>));
  m.impl("pair_gate", TORCH_BOX(&pair_gate<Backend>));
  m.impl("pair_gate_backward", TORCH_BOX(&pair_gate_backward<Backend>));
  m.impl("weighted_average", TORCH_BOX(&weighted_average<Backend>));
  m.impl("weighted_average_backward", TORCH_BOX(&weighted_average_backward<Backend>));
}

}  // namespace leadnet::ops
