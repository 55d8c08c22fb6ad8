// Maps, dropout, norms and similarities in one pass over the rows. Mapped rows exist only in
// registers.
#include "cuda/attribute.cuh"

namespace leadnet::cuda {
namespace {

struct Parameters {
  AttributeArgs a;
  PairPlan plan;
};

template <class T>
struct Sums {
  T by_query[kTileKeys + 1][kTileQueries] = {};  // with each key, then its own square
  T key_squares[kTileKeys] = {};
};

// Adds one pack of columns. drop(row, i) is the factor of element i of a row; queries come first.
template <bool Difference, class T, class Read, class Drop>
LEADNET_DEVICE void accumulate(Sums<T>& sums, const PairTile<T>& tile, Read read, Drop drop) {
  const Pack<T> scale = read(tile.map_row), shift = read(tile.map_row + 1);
  add_pairs<Difference>(sums.by_query, [&](int row) {
    Pack<T> x = read(tile.staged(row));
    T& square =
        row < kTileQueries ? sums.by_query[kTileKeys][row] : sums.key_squares[row - kTileQueries];
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      x[i] = (x[i] * scale[i] + shift[i]) * drop(row, i);
      if constexpr (!Difference) square = accumulate_pair<false>(square, x[i], x[i]);
    }
    return x;
  });
}

// A similarity whose u·k overflowed, again from global memory, normalising before the product.
template <class T>
LEADNET_DEVICE T similarity_of_huge_rows(const AttributeArgs& a, int b, int q, int n, int c,
                                         T query_inverse) {
  const auto mapped = [&](bool of_query, int d) {
    const View &rows = of_query ? a.in.query : a.in.key, &scale = a.in.scale, &shift = a.in.shift;
    const int row = of_query ? q : n;
    T x = rows.load<T>(rows.offset(b, row, c, d));
    if (scale) x *= scale.load<T>(scale.offset(0, 0, c, d));
    if (shift) x += shift.load<T>(shift.offset(0, 0, c, d));
    if (!a.dropout.seed) return x;
    const uint32_t key = dropout_key(a, *a.dropout.seed, b, c, of_query, row);
    return x * a.dropout.factor(key, uint32_t(d), T(a.dropout.gain));
  };
  T square = 0, sum = 0;
#pragma unroll 1
  for (int d = 0; d < a.D; ++d) {
    const T k = mapped(false, d);
    square = accumulate_pair<false>(square, k, k);
  }
  const T key_inverse = inverse_norm(square);
#pragma unroll 1
  for (int d = 0; d < a.D; ++d) {
    sum = accumulate_pair<false>(sum, mapped(true, d) * query_inverse,
                                 mapped(false, d) * key_inverse);
  }
  return sum;
}

template <class T>
LEADNET_DEVICE void write_results(const AttributeArgs& a, const PairTile<T>& tile, Sums<T>& sums) {
  T totals[kTileKeys + 1];
  tile.total_by_query(sums.by_query, totals);
  tile.total(sums.key_squares);
  if (!tile.writes()) return;

  const Corner corner = tile.corner();
  const Saved<T> saved{a, corner.b};
  const int q = corner.q + tile.lane, c = corner.c;
  const T query_inverse = normalises_query(a.metric) ? inverse_norm(totals[kTileKeys]) : T(1);
  const auto write = [&](int n, T value) {
    if (a.fusion == Fusion::none) a.out.as<T>()[a.out.offset(corner.b, q, n, c)] = value;
    if (a.saved) saved.similarities(q, n)[c] = value;
  };
  unsigned overflowed = 0;
#pragma unroll
  for (int j = 0; j < kTileKeys; ++j) {
    const int n = corner.n + j;
    if (n >= a.N) continue;
    const T key_inverse = normalises_key(a.metric) ? inverse_norm(sums.key_squares[j]) : T(1);
    write(n, similarity(a.metric, totals[j], query_inverse, key_inverse));
    if (a.saved && q == 0) saved.key_inverse_norms(n)[c] = key_inverse;
    // u·k can overflow only if a square does. Under sqeuclidean the squares stay 0.
    if (totals[kTileKeys] + sums.key_squares[j] == T(INFINITY)) overflowed |= 1u << j;
  }
  while (overflowed) {
    const int n = corner.n + pop_lowest(overflowed);
    write(n, similarity_of_huge_rows(a, corner.b, q, n, c, query_inverse));
  }
  if (!a.saved || corner.n != 0) return;
  saved.query_inverse_norms(q)[c] = query_inverse;
  if (a.fusion == Fusion::sum || a.fusion == Fusion::none) {
    saved.tops(q)[c] = saved.log_sums(q)[c] = 0;
  }
  for (int spare = 0; q == 0 && spare < 3; ++spare) {
    saved.key_inverse_norms(int(a.N) + spare)[c] = 0;
  }
}

template <class T, bool Drops>
__global__ void __launch_bounds__(kPairThreads, sizeof(T) == 4 ? 2 : 1)
    similarities(const __grid_constant__ Parameters p) {
  const AttributeArgs& a = p.a;
  const PairTile<T> tile(p.plan);
  tile.list_rows(
      [&](int q, int c) { return Row::of(a.in.query, a.in.query.offset(tile.block.b, q, c), 3); },
      [&](int n, int c) { return Row::of(a.in.key, a.in.key.offset(tile.block.b, n, c), 3); },
      [&](int c, int which) { return map_row(a, c, which == 0); });

  uint32_t row_keys[kTileRows] = {};
  if constexpr (Drops) {
    const int64_t seed = *a.dropout.seed;
    const Corner corner = tile.corner();
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      row_keys[i] = dropout_key(a, seed, corner.b, corner.c, i < kTileQueries,
                                i < kTileQueries ? corner.q + i : corner.n + i - kTileQueries);
    }
  }
  const T gain = T(a.dropout.gain);
  Sums<T> sums;
  tile.sweep([&](auto pieces) {
    const auto run = [&](auto difference) {
      pieces([&](auto read, int column) {
        accumulate<decltype(difference)::value>(sums, tile, read, [&](int row, int i) {
          return Drops ? a.dropout.factor(row_keys[row], uint32_t(column + i), gain) : T(1);
        });
      });
    };
    a.metric == Metric::sqeuclidean ? run(std::true_type{}) : run(std::false_type{});
  });
  write_results(a, tile, sums);
}

}  // namespace

void similarity_forward(Device& device, const AttributeArgs& a) {
  const PairShape shape{int(a.Q), int(a.N), int(a.C), int(a.D), rows_are_mapped(a), 2};
  const PairPlan plan = plan_pairs(device, a.B, shape, bytes_of(a.accumulator));
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    device.launch(a.dropout.seed ? similarities<T, true> : similarities<T, false>,
                  a.B * plan.blocks_per_episode(), plan.threads(), plan.shared_bytes(),
                  Parameters{a, plan});
  });
}

}  // namespace leadnet::cuda
