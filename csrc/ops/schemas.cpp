// The private ops behind leadnet_ext.ops.
//
// A differentiable op lists its differentiable tensors first, and returns its result, in the
// accumulator's dtype, before whatever its backward needs. The backward takes the result's
// gradient, a bit for each input that needs one, those further outputs and the forward's own
// arguments. It returns the needed gradients in order.
#include <torch/csrc/stable/library.h>

#define ATTRIBUTE_ARGUMENTS                                                                  \
  "Tensor query, Tensor key, Tensor? scale, Tensor? shift, Tensor? kappa_query, "            \
  "Tensor? kappa_key, Tensor? bias, Tensor? tau, Tensor? log_context, Tensor? temperature, " \
  "Tensor? seed, bool mapped, int metric, int fusion, float fixed_temperature, "             \
  "float dropout_p, bool save"
#define PROTOTYPE_ARGUMENTS "Tensor support, Tensor labels, Tensor? mask, SymInt n_way"
#define LEFT_OUT_ARGUMENTS                                                                    \
  "Tensor similarity, Tensor support, Tensor prototypes, Tensor? temperature, Tensor count, " \
  "Tensor labels, Tensor? mask, int metric, float fixed_temperature"
#define LOSS_ARGUMENTS "Tensor embeddings, Tensor labels, float margin, int kind, int distance"
#define POOL_ARGUMENTS                                                                  \
  "Tensor anchor, Tensor positive, Tensor negative, Tensor embeddings, Tensor labels, " \
  "Tensor? mask, float margin, SymInt one_vs_rest"
#define PAIR_POOL_ARGUMENTS \
  "Tensor query, Tensor support, Tensor query_labels, Tensor support_labels, Tensor? mask"
#define GATE_ARGUMENTS "Tensor query, Tensor key, Tensor weight, Tensor? bias"
#define AVERAGE_ARGUMENTS \
  "Tensor similarity, Tensor values, Tensor? bias, Tensor? temperature, float fixed_temperature"
#define BACKWARD(name, saved, arguments) \
  name "_backward(Tensor grad, int needs, " saved arguments ") -> Tensor[]"

STABLE_TORCH_LIBRARY(leadnet, m) {
  m.def("attribute(" ATTRIBUTE_ARGUMENTS ") -> (Tensor, Tensor)");
  m.def(BACKWARD("attribute", "Tensor saved, ", ATTRIBUTE_ARGUMENTS));
  m.def("prototypes(" PROTOTYPE_ARGUMENTS ") -> (Tensor, Tensor)");
  m.def(BACKWARD("prototypes", "Tensor count, ", PROTOTYPE_ARGUMENTS));
  m.def("leave_one_out(" LEFT_OUT_ARGUMENTS ") -> Tensor");
  m.def(BACKWARD("leave_one_out", "", LEFT_OUT_ARGUMENTS));
  m.def("unit_distances(Tensor rows, Tensor? refs, int distance) -> Tensor");
  m.def(
      "mine_triplets(Tensor distances, Tensor labels, Tensor? ref_labels, float margin, int kind, "
      "int limit) -> (Tensor, Tensor, Tensor)");
  m.def("triplet_loss(" LOSS_ARGUMENTS ") -> (Tensor, Tensor, Tensor)");
  m.def(BACKWARD("triplet_loss", "Tensor count, Tensor distances, ", LOSS_ARGUMENTS));
  m.def("triplet_pool(" POOL_ARGUMENTS ") -> (Tensor, Tensor, Tensor)");
  m.def(BACKWARD("triplet_pool", "Tensor count, Tensor distances, ", POOL_ARGUMENTS));
  m.def("pair_pool(" PAIR_POOL_ARGUMENTS ") -> (Tensor, Tensor)");
  m.def(BACKWARD("pair_pool", "Tensor count, ", PAIR_POOL_ARGUMENTS));
  m.def("pair_gate(" GATE_ARGUMENTS ") -> (Tensor, Tensor)");
  m.def(BACKWARD("pair_gate", "Tensor slope, ", GATE_ARGUMENTS));
  m.def("weighted_average(" AVERAGE_ARGUMENTS ") -> Tensor");
  m.def(BACKWARD("weighted_average", "", AVERAGE_ARGUMENTS));
}
