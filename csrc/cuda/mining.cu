// Counts each anchor's triplets, then lists them in order, with a block per anchor.
#include "cuda/anchors.cuh"
#include "cuda/kernels.h"

namespace leadnet::cuda {
namespace {

template <class T>
struct Miner : Anchor<T> {
  Window<T> window;

  LEADNET_DEVICE explicit Miner(const MineArgs& a)
      : Anchor<T>{Row::of(a.distances, a.distances.offset(blockIdx.x), 1), a.refs, int(a.R),
                  a.anchors(0, blockIdx.x), a.self ? int(blockIdx.x) : -1},
        window(Window<T>::of(a.kind, T(a.margin))) {}

  LEADNET_DEVICE bool lists(int slot, int column) const {
    return this->is_negative(column) &&
           window.lists(this->shared().to_positive[slot], this->distance(column));
  }
};

template <class T>
__global__ void __launch_bounds__(kAnchorThreads, 1)
    count_per_anchor(const __grid_constant__ MineArgs a) {
  const Miner<T> miner(a);
  int64_t total = 0;
  miner.each_batch([&](int positives) {
    miner.each_tile([&](const Negatives<T>& negatives) {
      int count = 0;
      miner.each_pair(positives, [&](int i, T to_positive) {
        count += negatives.present[i] & miner.window.lists(to_positive, negatives.distance[i]);
      });
      total += count;
    });
  });
  total = merge_block(total, miner.shared().warps);
  if (thread_index() == 0) a.ends[blockIdx.x] = total;
}

__global__ void __launch_bounds__(kAnchorThreads, 1)
    accumulate_counts(const __grid_constant__ MineArgs a) {
  int64_t total = 0;
  for (int first = 0; first < a.M; first += thread_count()) {
    const int m = first + thread_index();
    const int64_t count = m < a.M ? a.ends[m] : 0;
    const int64_t before = running_total(count, total, shared_memory<char>());
    if (m < a.M) a.ends[m] = before + count;
  }
}

// Counts each positive's negatives to find where they go, then gives each positive to a warp.
template <class T>
__global__ void __launch_bounds__(kAnchorThreads, 1)
    list_per_anchor(const __grid_constant__ MineArgs a) {
  const Miner<T> miner(a);
  AnchorShared<T>& shared = miner.shared();
  int64_t next = blockIdx.x > 0 ? a.ends[blockIdx.x - 1] : 0;
  const int64_t end = a.ends[blockIdx.x];
  if (next == end) return;
  miner.each_batch([&](int positives) {
    for (int slot = warp_index(); slot < positives; slot += warp_count()) {
      int count = 0;
      for (int n = lane_index(); n < miner.columns; n += kWarp) count += miner.lists(slot, n);
      count = merge_lanes(count);
      if (lane_index() == 0) shared.per_positive[slot] = count;
    }
    __syncthreads();
    for (int first = 0; first < positives; first += thread_count()) {
      const int slot = first + thread_index();
      const int64_t count = slot < positives ? shared.per_positive[slot] : 0;
      const int64_t start = running_total(count, next, shared.warps);
      if (slot < positives) shared.per_positive[slot] = start;
    }
    __syncthreads();
    for (int slot = warp_index(); slot < positives; slot += warp_count()) {
      int64_t start = shared.per_positive[slot];
      for (int first = 0; first < miner.columns; first += kWarp) {
        const bool listed = miner.lists(slot, first + lane_index());
        const unsigned lanes = __ballot_sync(kAllLanes, listed);
        const int64_t at = start + __popc(lanes & ((1u << lane_index()) - 1));
        if (listed && at < end) {  // in bounds even if another stream has changed the distances
          a.anchor[at] = blockIdx.x;
          a.positive[at] = shared.positive[slot];
          a.negative[at] = first + lane_index();
        }
        start += __popc(lanes);
      }
    }
  });
}

}  // namespace

int64_t count_triplets(Device& device, const MineArgs& a) {
  if (a.M == 0 || narrow("the number of rows", a.R) == 0) return 0;
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    device.launch(count_per_anchor<T>, a.M, anchor_threads(a.R), sizeof(AnchorShared<T>), a);
  });
  device.launch(accumulate_counts, 1, kAnchorThreads, kFoldBytes, a);
  return device.read(a.ends + a.M - 1);
}

void list_triplets(Device& device, const MineArgs& a) {
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    device.launch(list_per_anchor<T>, a.M, kAnchorThreads, sizeof(AnchorShared<T>), a);
  });
}

}  // namespace leadnet::cuda
