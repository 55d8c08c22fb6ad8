// The triplet loss: distances, each anchor's hinges, their mean.
#include "cuda/loss.cuh"

namespace leadnet::cuda {
namespace {

// Few additions are made at this level, so they are made in double precision.
struct Hinges {
  double sum = 0;
  int64_t count = 0;

  LEADNET_DEVICE void merge(const Hinges& other) {
    sum += other.sum;
    count += other.count;
  }
};

template <class T>
struct Parameters : LossParameters<T> {
  Hinges* per_anchor;
};

template <class T>
__global__ void __launch_bounds__(kAnchorThreads, 1)
    anchor_hinges(const __grid_constant__ Parameters<T> p) {
  const Anchor<T> anchor = p.anchor();
  const T margin = T(p.a.margin);
  Hinges hinges;
  // A distance is NaN only if one of its rows is at a NaN distance from itself.
  if (const T own = anchor.distance(anchor.own_column); own != own) hinges.sum = own;
  anchor.each_batch([&](int positives) {
    anchor.each_tile([&](const Negatives<T>& negatives) {
      T sums[kNegativesPerThread] = {};
      int count = 0;
      anchor.each_pair(positives, [&](int i, T to_positive) {
        const T gap = negatives.distance[i] - to_positive;
        if (p.window.holds(gap)) {
          sums[i] += margin - gap;
          ++count;
        }
      });
      T sum = 0;
#pragma unroll
      for (const T part : sums) sum += part;
      hinges.merge({sum, count});
    });
  });
  hinges = merge_block(hinges, anchor.shared().warps);
  if (thread_index() == 0) p.per_anchor[blockIdx.x] = hinges;
}

template <class T>
__global__ void __launch_bounds__(kAnchorThreads, 1)
    mean_hinge(const __grid_constant__ Parameters<T> p) {
  Hinges hinges;
  for (int m = thread_index(); m < p.a.pairs.M; m += thread_count()) hinges.merge(p.per_anchor[m]);
  hinges = merge_block(hinges, shared_memory<char>());
  if (thread_index() != 0) return;
  *p.a.loss.template as<T>() = T(hinges.sum / double(hinges.count > 0 ? hinges.count : 1));
  *p.a.count = hinges.count;
}

}  // namespace

void loss_forward(Device& device, const LossArgs& a) {
  const int64_t M = a.pairs.M;
  unit_distances(device, a.pairs);
  with_accumulator(a.pairs.accumulator, [&](auto zero) {
    using T = decltype(zero);
    const Parameters<T> p{LossParameters<T>(a), device.workspace<Hinges>(M)};
    device.launch(anchor_hinges<T>, M, anchor_threads(M), sizeof(AnchorShared<T>), p);
    device.launch(mean_hinge<T>, 1, kAnchorThreads, kFoldBytes, p);
  });
}

}  // namespace leadnet::cuda
