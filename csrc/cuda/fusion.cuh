// What both directions of the fusion share. A block takes a few whole queries of one episode.
//
// These kernels are compiled without fused multiply-adds. They compute a score more than once and
// subtract one result from the other, so all must round alike.
#pragma once

#include "cuda/attribute.cuh"

namespace leadnet::cuda {

constexpr int kFusionThreads = 256;

struct FusionPlan {
  int queries, tiles, threads;  // queries per block; blocks per episode

  FusionPlan(const Device& device, const AttributeArgs& a, int64_t most_queries) {
    const int64_t to_fill_chip = ceil_div(a.B * a.Q, 2 * device.multiprocessors());
    queries = balanced(a.Q, std::min<int64_t>({most_queries, to_fill_chip, 64}));
    tiles = int(ceil_div(a.Q, queries));
    for (threads = kWarp; threads < kFusionThreads && threads < queries * a.N * a.C;) threads *= 2;
  }
};

template <class F>
void with_fusion(Fusion fusion, F f) {
  if (fusion == Fusion::per_attribute) f(std::integral_constant<Fusion, Fusion::per_attribute>{});
  if (fusion == Fusion::paper) f(std::integral_constant<Fusion, Fusion::paper>{});
  if (fusion == Fusion::sum) f(std::integral_constant<Fusion, Fusion::sum>{});
}

// A block's queries, which it numbers r = 0, 1, ...
template <Fusion F, class T>
struct Queries {
  const AttributeArgs& a;
  int b, tile, first, count, N, C;
  T inverse_temperature;

  LEADNET_DEVICE Queries(const AttributeArgs& a, const FusionPlan& plan, unsigned item) : a(a) {
    Coordinates place{item};
    tile = place.next(plan.tiles);
    b = int(place.rest);
    first = tile * plan.queries;
    count = least(plan.queries, int(a.Q) - first);
    N = int(a.N);
    C = int(a.C);
    inverse_temperature = leadnet::inverse_temperature<T>(a.in.temperature, a.fixed_temperature);
  }

  LEADNET_DEVICE Saved<T> saved() const { return {a, b}; }

  LEADNET_DEVICE T operand(const View& view, int r, int n, int c, T absent) const {
    return view ? view.load<T>(view.offset(b, first + r, n, c)) : absent;
  }

  LEADNET_DEVICE Entry<F, T> entry(int r, int n, int c) const {
    const AttributeTensors& in = a.in;
    const T open = F == Fusion::per_attribute ? 0 : 1;
    return {saved().similarities(first + r, 0)[n * C + c],
            operand(in.kappa_query, r, 0, c, 1),
            operand(in.kappa_key, -first, n, c, 1),
            inverse_temperature,
            operand(in.bias, r, n, c, 0),
            in.tau ? gate_of<F>(operand(in.tau, r, n, 0, 1)) : open,
            operand(in.log_context, r, n, c, 0)};
  }

  LEADNET_DEVICE Normaliser<T> normaliser(int r, int c) const {
    if (F == Fusion::sum || C == 0) return {};
    return {saved().tops(first + r)[c], saved().log_sums(first + r)[c]};
  }

  // The entries that share a normaliser: those of one attribute, or under `paper` of all.
  LEADNET_DEVICE int normalisers_per_query() const { return F == Fusion::paper ? 1 : C; }

  // Merges add(state, r, n, c) over each normaliser's entries, for finish(r, c, state). Under
  // `paper` c is 0.
  template <class State, class Add, class Finish>
  LEADNET_DEVICE void fold_normalisers(Add add, Finish finish) const {
    const int per_query = normalisers_per_query(), length = F == Fusion::paper ? N * C : N;
    fold(
        count * per_query, length, shared_memory<char>(),
        [&](int i, Share share) {
          State state{};
#pragma unroll 1
          for (int k = share.first; k < length; k += share.step) {
            F == Fusion::paper ? add(state, i, k / C, k % C) : add(state, i / C, k, i % C);
          }
          return state;
        },
        [&](int i, const State& state) { finish(i / per_query, i % per_query, state); });
  }

  // Calls finish(r, n, logit) for each query and key.
  template <class Finish>
  LEADNET_DEVICE void fold_logits(Finish finish) const {
    fold(
        count * N, C, shared_memory<char>(),
        [&](int i, Share share) {
          const int r = i / N, n = i % N;
          Logit<F, T> logit;
#pragma unroll 1
          for (int c = share.first; c < C; c += share.step) {
            logit.add(entry(r, n, c), normaliser(r, c));
          }
          return logit;
        },
        [&](int i, const Logit<F, T>& logit) { finish(i / N, i % N, logit); });
  }
};

}  // namespace leadnet::cuda
