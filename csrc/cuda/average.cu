// The weighted average of Eq. 5. A team of lanes takes the softmax of one query and attribute.
#include "cuda/kernels.h"
#include "cuda/reductions.h"
#include "cuda/rows.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 512;  // terms that one team of the summing kernel adds up

struct Softmaxes {
  AverageArgs a;
  bool backward;
  int team;
  void *weights, *term_gradients;  // [B, Q, N, C], for the backward's sums; null if not needed
  View temperature_parts;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) average_rows(const __grid_constant__ Softmaxes p) {
  const AverageArgs& a = p.a;
  const unsigned index = blockIdx.x * (kThreads / p.team) + thread_index() / p.team;
  Coordinates place{index};
  const int c = place.next(int(a.C)), q = place.next(int(a.Q)), b = int(place.rest);
  const int member = thread_index() % p.team, N = b < a.B ? int(a.N) : 0;
  const bool leads = b < a.B && member == 0;
  const T cooled = inverse_temperature<T>(a.in.temperature, a.fixed_temperature);
  const auto at = [](const View& view, int i, int j, int k, int l) {
    return view ? view.load<T>(view.offset(i, j, k, l)) : T(0);
  };
  const auto entry = [&](int n) {
    return AverageEntry<T>{at(a.in.similarity, b, q, n, c), cooled, at(a.in.bias, b, q, n, c)};
  };

  LogSumExp<T> total;
  for (int n = member; n < N; n += p.team) total.add(entry(n).term());
  total = merge_lanes(total, p.team);
  const T inverse = total.inverse_sum();
  const auto weight = [&](int n) { return Number<T>::exp(entry(n).term() - total.top) * inverse; };

  if (!p.backward) {
    for (int first = 0; first < a.V; first += kPack<T>) {
      Pack<T> sum{};
      for (int n = member; n < N; n += p.team) {
        const Pack<T> values =
            Row::of(a.in.values, a.in.values.offset(b, 0, n), 3).load<T>(first, int(a.V));
        const T w = weight(n);
#pragma unroll
        for (int i = 0; i < kPack<T>; ++i) sum[i] += w * values[i];
      }
      sum = merge_lanes(sum, p.team);
      if (leads) Row::of(a.out, a.out.offset(b, q, c), 3).store(first, int(a.V), sum);
    }
    return;
  }

  const auto along = [&](int n) {
    T sum = 0;
    for (int v = 0; v < a.V; ++v) sum += at(a.out, b, q, c, v) * at(a.in.values, b, 0, n, v);
    return sum;
  };
  T mean = 0, temperature = 0;
  for (int n = member; n < N; n += p.team) mean += weight(n) * along(n);
  mean = merge_lanes(mean, p.team);
  for (int n = member; n < N; n += p.team) {
    const T w = weight(n), g = AverageEntry<T>::term_gradient(w, along(n), mean);
    const int64_t dense = ((b * a.Q + q) * a.N + n) * a.C + c;
    if (a.grad.similarity) a.grad.similarity.store(dense, g * cooled);
    if (p.weights) static_cast<T*>(p.weights)[dense] = w;
    if (p.term_gradients) static_cast<T*>(p.term_gradients)[dense] = g;
    temperature += entry(n).temperature_gradient(g);
  }
  temperature = merge_lanes(temperature, p.team);
  if (leads && p.temperature_parts) p.temperature_parts.store(index, temperature);
}

// parts[chunk][output] = a chunk of the output's terms, from a dense [B, Q, N, C].
struct Sum {
  const void* terms;
  View parts;
  int outputs, length, team, blocks;
};

struct Sums {
  AverageArgs a;
  Sum values, bias;
};

// The values' gradient sums weight * incoming gradient over queries and attributes; the bias's sums
// the terms' gradients over the axes that it broadcasts.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) sum_terms(const __grid_constant__ Sums p) {
  const AverageArgs& a = p.a;
  const bool of_values = int(blockIdx.x) < p.values.blocks;
  const Sum& job = of_values ? p.values : p.bias;
  const unsigned block = blockIdx.x - (of_values ? 0 : p.values.blocks);
  const unsigned index = block * (kThreads / job.team) + thread_index() / job.team;
  const int member = thread_index() % job.team, first = int(index / job.outputs) * kChunk;
  const int64_t full[4] = {a.B, a.Q, a.N, a.C};
  T sum = 0;
  for (int i = first + member; i < least(first + kChunk, job.length); i += job.team) {
    Coordinates output{index % job.outputs}, term{unsigned(i)};
    const int v = of_values ? output.next(int(a.V)) : 0;
    int at[4];
#pragma unroll
    for (int axis = 3; axis >= 0; --axis) {
      const bool summed = of_values ? axis % 2 == 1 : a.grad.bias.size[axis] == 1;
      at[axis] = summed ? term.next(int(full[axis])) : output.next(int(full[axis]));
    }
    const T x =
        static_cast<const T*>(job.terms)[((at[0] * a.Q + at[1]) * a.N + at[2]) * a.C + at[3]];
    sum += of_values ? x * a.out.load<T>(a.out.offset(at[0], at[1], at[3], v)) : x;
  }
  sum = merge_lanes(sum, job.team);
  if (member == 0 && first < job.length) job.parts.store(index, sum);
}

// The lanes for loops of `length`: many for a few loops, and fewer once the chip is full.
int team_for(const Device& device, int64_t loops, int64_t length) {
  int team = 1;
  while (team < kWarp && 2 * team < length &&
         (team < 8 || loops * team < 2048 * int64_t{device.multiprocessors()})) {
    team *= 2;
  }
  return team;
}

template <class T>
void launch_rows(Device& device, Softmaxes p) {
  const int rows = narrow("the number of queries times attributes", p.a.B * p.a.Q * p.a.C);
  narrow("the number of values", p.a.V);
  p.team = team_for(device, rows, narrow("the number of keys", p.a.N));
  device.launch(average_rows<T>, parts_of(rows, kThreads / p.team), kThreads, 0, p);
}

}  // namespace

void average_forward(Device& device, const AverageArgs& a) {
  with_accumulator(a.accumulator, [&](auto zero) {
    launch_rows<decltype(zero)>(device, {a, false, 0, nullptr, nullptr, {}});
  });
}

void average_backward(Device& device, const AverageArgs& a) {
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    Reductions reductions(device);
    const int64_t entries = a.B * a.Q * a.N * a.C;
    const auto terms = [&](const View& grad) {
      return grad ? device.workspace<T>(entries) : nullptr;
    };
    const auto plan = [&](const View& grad, const T* from, int64_t length) {
      if (!grad) return Sum{};
      const int64_t chunks = ceil_div(narrow("the number of terms of a gradient", length), kChunk);
      const int teams = narrow("the size of a gradient", grad.numel() * chunks);
      const int team = team_for(device, teams, length);
      return Sum{from,
                 reductions.parts(grad, a.accumulator, chunks),
                 int(grad.numel()),
                 int(length),
                 team,
                 parts_of(teams, kThreads / team)};
    };
    T *weights = terms(a.grad.values), *term_gradients = terms(a.grad.bias);
    const View temperature_parts =
        reductions.parts(a.grad.temperature, a.accumulator, a.B * a.Q * a.C);
    launch_rows<T>(device, {a, true, 0, weights, term_gradients, temperature_parts});
    const Sums sums{
        a, plan(a.grad.values, weights, a.Q * a.C),
        plan(a.grad.bias, term_gradients, entries / std::max<int64_t>(a.grad.bias.numel(), 1))};
    device.launch(sum_terms<T>, int64_t{sums.values.blocks} + sums.bias.blocks, kThreads, 0, sums);
    reductions.run();
  });
}

}  // namespace leadnet::cuda
