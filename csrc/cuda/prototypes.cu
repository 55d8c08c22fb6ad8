// Class means and their gradient.
#include "cuda/kernels.h"
#include "cuda/rows.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kThreads = 256;
constexpr int kRowsInFlight = 4;

struct Members {
  int count = 0, bad_labels = 0;

  LEADNET_DEVICE void merge(const Members& other) {
    count += other.count;
    bad_labels |= other.bad_labels;
  }
};

// A block takes a slab of columns of one class. Its warps share out the rows, 32 labels at a time.
template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 1)
    class_means(const __grid_constant__ PrototypeArgs a) {
  const int D = int(a.D);
  Coordinates place{blockIdx.x};
  const int slab = place.next(D > 0 ? parts_of(D, kSlab<T>) : 1), n = place.next(int(a.N));
  const int b = int(place.rest), column = slab * kSlab<T> + lane_index() * kPack<T>;

  Pack<T> sum{};
  Members members;
  for (int first = warp_index() * kWarp; first < a.M; first += thread_count()) {
    const int m = first + lane_index();
    const bool kept = m < a.M && a.rows.kept(b, m);
    const int64_t label = kept ? a.rows(b, m) : 0;
    members.merge({kept && label == n, label < 0 || label >= a.N});
    for (unsigned rows = __ballot_sync(kAllLanes, kept && label == n); rows;) {
      Pack<T> loaded[kRowsInFlight] = {};
#pragma unroll
      for (Pack<T>& pack : loaded) {
        if (!rows) continue;
        const int64_t offset = a.support.offset(b, first + pop_lowest(rows));
        pack = Row::of(a.support, offset, 2).load<T>(column, D);
      }
#pragma unroll
      for (const Pack<T>& pack : loaded) sum.merge(pack);
    }
  }
  members = merge_block(members, shared_memory<char>());
  sum = merge_warps(sum, warp_count(), shared_memory<Pack<T>>());
  if (warp_index() != 0) return;
#pragma unroll
  for (T& x : sum.at) {
    x = members.bad_labels ? not_a_number<T>() : members.count && !a.totals ? x / members.count : x;
  }
  Row::of(a.mean, a.mean.offset(b, n), 2).store(column, D, sum);
  if (slab == 0 && lane_index() == 0) a.count[b * a.N + n] = members.count;
}

// A warp takes a slab of columns of one row.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    spread_class_gradients(const __grid_constant__ PrototypeArgs a) {
  const int D = int(a.D);
  Coordinates place{blockIdx.x * warp_count() + warp_index()};
  const int column = place.next(parts_of(D, kSlab<T>)) * kSlab<T> + lane_index() * kPack<T>;
  const int m = place.next(int(a.M)), b = int(place.rest);
  if (b >= a.B) return;
  Pack<T> grad{};
  if (a.rows.kept(b, m)) {
    const int64_t label = a.rows(b, m);
    const bool known = label >= 0 && label < a.N;
    if (known) grad = Row::of(a.mean, a.mean.offset(b, label), 2).load<T>(column, D);
    const T count = known ? T(a.count[b * a.N + label]) : not_a_number<T>();
#pragma unroll
    for (T& x : grad.at) x /= count;
  }
  Row::of(a.grad_support, a.grad_support.offset(b, m), 2).store(column, D, grad);
}

}  // namespace

void prototypes_forward(Device& device, const PrototypeArgs& a) {
  const int rows = narrow("the number of rows", a.M), D = narrow("the width of a row", a.D);
  const int threads = std::clamp(parts_of(rows, kWarp), 1, kMaxWarps) * kWarp;
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    const int64_t slabs = std::max(parts_of(D, kSlab<T>), 1);
    device.launch(class_means<T>, a.B * a.N * slabs, threads, threads * sizeof(Pack<T>), a);
  });
}

void prototypes_backward(Device& device, const PrototypeArgs& a) {
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    const int slabs = parts_of(narrow("the width of a row", a.D), kSlab<T>);
    const int warps = narrow("the number of rows in a batch", a.B * a.M * slabs);
    device.launch(spread_class_gradients<T>, parts_of(warps, kThreads / kWarp), kThreads, 0, a);
  });
}

}  // namespace leadnet::cuda
