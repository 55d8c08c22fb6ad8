// A hidden layer on pairs of rows: pooled over the keys with a query's label, or weighed into a
// gate.
#include "cuda/kernels.h"
#include "cuda/reductions.h"
#include "cuda/rows.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kMaxWarps = 8;
constexpr int kGateKeys = 4;

struct Sums {
  PairArgs a;
  bool backward;
  int rows;  // the queries, and in the backward the keys after them
  View weight_parts, bias_parts;
};

template <class T>
LEADNET_DEVICE Pack<T> columns(const View& rows, int b, int row, int column, int H) {
  return Row::of(rows, rows.offset(b, row), 2).load<T>(column, H);
}

// A block takes a slab of hidden units of one row, and sums over the row's partners. Its warps
// share those out, 32 at a time.
template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 1) sum_pairs(const __grid_constant__ Sums p) {
  const PairArgs& a = p.a;
  const int H = int(a.H), Q = int(a.Q);
  Coordinates place{blockIdx.x};
  const int slab = place.next(H > 0 ? parts_of(H, kSlab<T>) : 1), index = place.next(p.rows);
  const int b = int(place.rest), column = slab * kSlab<T> + lane_index() * kPack<T>;
  const bool is_key = index >= Q;
  const int row = is_key ? index - Q : index, partners = is_key ? Q : int(a.N);
  const Pack<T> own = columns<T>(is_key ? a.key : a.query, b, row, column, H);
  Pack<T> per_unit{}, sum{}, hidden{};
  if (p.backward && (a.gated || !is_key)) {
    per_unit = columns<T>(a.gated ? a.weight : a.out, b, row, column, H);
  }

  int count = 0;
  T all_scores = 0;
  for (int first = warp_index() * kWarp; first < partners; first += thread_count()) {
    const int other = first + lane_index(), q = is_key ? other : row, n = is_key ? row : other;
    bool paired = other < partners;
    T score = 1;  // the gradient of the pair's score
    if (paired && a.gated) {
      score = a.out.load<T>(a.out.offset(b, q, n)) *
              static_cast<const T*>(a.slope)[(b * a.Q + q) * a.N + n];
      all_scores += score;
    } else if (paired) {
      paired = a.key_labels.kept(b, n) && a.key_labels(b, n) == a.query_labels(b, q);
    }
    count += paired;
    for (unsigned lanes = __ballot_sync(kAllLanes, paired); lanes;) {
      const int lane = pop_lowest(lanes);
      const Pack<T> partner = columns<T>(is_key ? a.query : a.key, b, first + lane, column, H);
      if (is_key && !a.gated) per_unit = columns<T>(a.out, b, first + lane, column, H);
      const T g = shuffle_xor(score, lane ^ lane_index());
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) {
        const T x = own[i] + partner[i];
        sum[i] += p.backward ? relu_gradient(x, per_unit[i] * g) : relu(x);
        hidden[i] += relu(x) * g;
      }
    }
  }

  const int64_t key_part = b * a.N + row;
  if (!p.backward) count = merge_block(count, shared_memory<char>());
  if (is_key && a.gated) {
    all_scores = merge_block(all_scores, shared_memory<char>());
    hidden = merge_warps(hidden, warp_count(), shared_memory<Pack<T>>() + thread_count());
  }
  sum = merge_warps(sum, warp_count(), shared_memory<Pack<T>>());
  if (warp_index() != 0) return;
  const View& out = !p.backward ? a.out : is_key ? a.grad_key : a.grad_query;
  if (out) Row::of(out, out.offset(b, row), 2).store(column, H, sum);
  if (is_key && p.weight_parts) {
    Row::at(p.weight_parts.data, p.weight_parts.dtype, key_part * H).store(column, H, hidden);
  }
  if (slab != 0 || lane_index() != 0) return;
  if (!p.backward) a.count[b * a.Q + row] = count;
  if (is_key && p.bias_parts) p.bias_parts.store(key_part, all_scores);
}

struct Gates {
  PairArgs a;
  int team;  // lanes that share out the hidden units of one query and kGateKeys keys
};

template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 1) gate_pairs(const __grid_constant__ Gates p) {
  const PairArgs& a = p.a;
  const int H = int(a.H), N = int(a.N), member = thread_index() % p.team;
  Coordinates place{blockIdx.x * (thread_count() / p.team) + thread_index() / p.team};
  const int first = place.next(parts_of(N, kGateKeys)) * kGateKeys, q = place.next(int(a.Q));
  const int b = int(place.rest);
  Pack<T, kGateKeys> scores{};
  for (int column = member * kPack<T>; b < a.B && column < H; column += p.team * kPack<T>) {
    const Pack<T> own = columns<T>(a.query, b, q, column, H),
                  w = columns<T>(a.weight, 0, 0, column, H);
#pragma unroll
    for (int k = 0; k < kGateKeys; ++k) {
      const Pack<T> key = columns<T>(a.key, b, least(first + k, N - 1), column, H);
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) scores[k] += relu(own[i] + key[i]) * w[i];
    }
  }
  scores = merge_lanes(scores, p.team);
#pragma unroll
  for (int k = 0; k < kGateKeys; ++k) {
    if (b >= a.B || first + k >= N || member != k % p.team) continue;
    const auto sigmoid = Sigmoid<T>::of(scores[k] + (a.bias ? a.bias.load<T>(0) : T(0)));
    const int64_t at = (b * a.Q + q) * a.N + first + k;
    a.out.as<T>()[at] = sigmoid.value;
    static_cast<T*>(a.slope)[at] = sigmoid.slope;
  }
}

template <class T>
void launch_sums(Device& device, const Sums& p) {
  const PairArgs& a = p.a;
  const int slabs = std::max(parts_of(narrow("the number of hidden units", a.H), kSlab<T>), 1);
  const int partners = narrow("the number of rows", p.backward ? std::max(a.Q, a.N) : a.N);
  const int threads = std::clamp(parts_of(partners, kWarp), 1, kMaxWarps) * kWarp;
  device.launch(sum_pairs<T>, a.B * p.rows * slabs, threads, 2 * threads * sizeof(Pack<T>), p);
}

}  // namespace

void pairs_forward(Device& device, const PairArgs& a) {
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    if (!a.gated)
      return launch_sums<T>(device, {a, false, narrow("the number of rows", a.Q), {}, {}});
    int team = 1;
    while (team < kWarp && team * kPack<T> < narrow("the number of hidden units", a.H)) team *= 2;
    const int teams = narrow("the number of pairs", a.B * a.Q * ceil_div(a.N, kGateKeys));
    constexpr int kThreads = kMaxWarps * kWarp;
    device.launch(gate_pairs<T>, parts_of(teams, kThreads / team), kThreads, 0, Gates{a, team});
  });
}

void pairs_backward(Device& device, const PairArgs& a) {
  Reductions reductions(device);
  const Sums p{a, true, narrow("the number of rows", a.Q + a.N),
               reductions.parts(a.grad_weight, a.accumulator, a.B * a.N),
               reductions.parts(a.grad_bias, a.accumulator, a.B * a.N)};
  with_accumulator(a.accumulator, [&](auto zero) { launch_sums<decltype(zero)>(device, p); });
  reductions.run();
}

}  // namespace leadnet::cuda
