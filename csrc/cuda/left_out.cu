// Each support row's log-probability of its own class. A warp takes one row in one attribute space.
#include "cuda/block.cuh"
#include "cuda/kernels.h"
#include "cuda/reductions.h"

namespace leadnet::cuda {
namespace {

constexpr int kThreads = 128;

struct LeftOutRows {
  LeftOutArgs a;
  bool backward;
  View temperature_parts;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    leave_rows_out(const __grid_constant__ LeftOutRows p) {
  const LeftOutArgs& a = p.a;
  const unsigned index = blockIdx.x * warp_count() + warp_index();
  Coordinates place{index};
  const int c = place.next(int(a.C)), m = place.next(int(a.M)), b = int(place.rest);
  if (b >= a.B) return;
  const int N = int(a.N), E = int(a.E), lane = lane_index();
  const bool kept = a.rows.kept(b, m);
  const int64_t label = kept ? a.rows(b, m) : 0;
  const bool stray = kept && (label < 0 || label >= N);
  const int64_t others = kept && !stray ? a.count(b, label) - 1 : 0;
  const bool counted = others > 0;
  const T share = counted ? T(1) / T(others) : 0, idle = stray ? not_a_number<T>() : 0;
  const T cooled = inverse_temperature<T>(a.temperature, a.fixed_temperature);

  const auto row = [&](int d) { return a.support.load<T>(a.support.offset(b, m, c, d)); };
  const auto mean = [&](int d, T u) {
    return mean_without(a.prototypes.load<T>(a.prototypes.offset(b, label, c, d)), u, share);
  };
  LeftOutSums<T> sums;
  for (int d = lane; counted && d < E; d += kWarp) {
    const T u = row(d);
    sums.add(a.metric, u, mean(d, u));
  }
  const LeftOut<T> own(a.metric, merge_lanes(sums));

  // Terms are relative to the row's own, which is then exactly 0.
  const auto rival = [&](int n) { return counted && n != label && a.count(b, n) > 0; };
  const auto gap = [&](int n) {
    return a.similarity.load<T>(a.similarity.offset(b, m, n, c)) - own.sim;
  };
  LogSumExp<T> total;
  if (lane == 0) total.add(own.sim - own.sim);
  for (int n = lane; n < N; n += kWarp) {
    if (rival(n)) total.add(gap(n) * cooled);
  }
  const Normaliser<T> normaliser = Normaliser<T>::of(merge_lanes(total));
  if (!p.backward) {
    if (lane == 0) a.out.as<T>()[index] = counted ? normaliser.divide(0 * cooled) : idle;
    return;
  }

  const T per_share = -a.out.load<T>(a.out.offset(b, m, c)) * cooled;
  T grad_own = 0, along = 0;
  for (int n = lane; n < N; n += kWarp) {
    T g = idle;
    if (rival(n)) {
      g = per_share * Number<T>::exp(normaliser.divide(gap(n) * cooled));
      grad_own -= g, along += g * gap(n);
    }
    if (a.grad_similarity) a.grad_similarity.store(a.grad_similarity.offset(b, m, n, c), g);
  }
  along = merge_lanes(along);
  if (lane == 0 && p.temperature_parts) p.temperature_parts.store(index, idle - along * cooled);
  const auto pull = LeftOutPull<T>::of(a.metric, own, merge_lanes(grad_own));
  for (int d = lane; d < E; d += kWarp) {
    T grad_row = idle, grad_mean = idle;
    if (counted) {
      const T u = row(d);
      pull.apply(a.metric, u, mean(d, u), share, grad_row, grad_mean);
    }
    const int64_t at = int64_t(index) * E + d;
    if (a.grad_support) a.grad_support.store(at, grad_row);
    if (a.shares) static_cast<T*>(a.shares)[at] = grad_mean;
  }
}

void launch(Device& device, const LeftOutRows& p) {
  const LeftOutArgs& a = p.a;
  const int warps = narrow("the number of rows times attributes", a.B * a.M * a.C);
  narrow("the number of classes", a.N), narrow("the width of a row", a.E);
  with_accumulator(a.accumulator, [&](auto zero) {
    device.launch(leave_rows_out<decltype(zero)>, parts_of(warps, kThreads / kWarp), kThreads, 0,
                  p);
  });
}

}  // namespace

void left_out_forward(Device& device, const LeftOutArgs& a) { launch(device, {a, false, {}}); }

void left_out_backward(Device& device, const LeftOutArgs& a) {
  Reductions reductions(device);
  launch(device, {a, true, reductions.parts(a.grad_temperature, a.accumulator, a.B * a.M * a.C)});
  reductions.run();
}

}  // namespace leadnet::cuda
