// The order of the attribute op's launches, and its empty cases.
#include "cuda/attribute.cuh"
#include "cuda/kernels.h"

namespace leadnet::cuda {
namespace {

void check_extents(const AttributeArgs& a) {
  narrow("the number of queries", a.Q);
  narrow("the width of a row", a.D);
  narrow("the number of keys times attributes", (a.N + 3) * std::max<int64_t>(a.C, 1));
}

}  // namespace

void attribute_forward(Device& device, const AttributeArgs& arguments) {
  AttributeArgs a = arguments;
  check_extents(a);
  const int64_t saved_bytes = a.saved_size() * bytes_of(a.accumulator);
  if (!a.out) return device.zero(a.saved, a.saved ? saved_bytes : 0);
  if (!a.saved && a.fusion != Fusion::none) a.saved = device.workspace<char>(saved_bytes);
  if (a.C > 0) similarity_forward(device, a);
  if (a.fusion != Fusion::none) fusion_forward(device, a);
}

void attribute_backward(Device& device, const AttributeArgs& a) {
  check_extents(a);
  Reductions reductions(device);
  if (a.out && a.C > 0) {
    const Pulls pulls = fusion_backward(device, a, reductions);
    if (pulls.records) similarity_backward(device, a, pulls, reductions);
  } else {
    const AttributeTensors& g = a.grad;
    for (const View& grad : {g.query, g.key, g.scale, g.shift, g.kappa_query, g.kappa_key, g.bias,
                             g.tau, g.log_context, g.temperature}) {
      reductions.parts(grad, a.accumulator, 0);
    }
  }
  reductions.run();
}

}  // namespace leadnet::cuda
