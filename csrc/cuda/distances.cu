// Distances between unit rows: one pass for the norms, one for the squared differences.
//
// Every pair is summed in the same order and (u - v)² is symmetric, so identical rows get identical
// distances, and the matrix of a set against itself is exactly symmetric.
#include "cuda/kernels.h"
#include "cuda/pair_tiles.cuh"

namespace leadnet::cuda {
namespace {

struct Parameters {
  DistanceArgs a;
  PairPlan plan;
};

// Fused into the subtraction that follows, one of two equal products would go unrounded.
LEADNET_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
LEADNET_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// The tile's queries are the references, so that adjacent lanes write adjacent distances.
template <class T>
__global__ void __launch_bounds__(kPairThreads, sizeof(T) == 4 ? 2 : 1)
    pair_distances(const __grid_constant__ Parameters p) {
  const DistanceArgs& a = p.a;
  const PairTile<T> tile(p.plan);
  const auto source = [&](const View& view, int row) {
    const bool left_out = a.self && !a.labels.kept(tile.block.b, row);
    return left_out ? Row::constant() : Row::of(view, view.offset(tile.block.b, row), 2);
  };
  tile.list_rows([&](int r, int) { return source(a.refs, r); },
                 [&](int m, int) { return source(a.rows, m); },
                 [](int, int) { return Row::constant(); });

  T norms[kTileRows] = {};  // sums of squares, then inverse norms
  tile.sweep([&](auto pieces) {
    pieces([&](auto read, int) {
#pragma unroll
      for (int row = 0; row < kTileRows; ++row) {
        const Pack<T> x = read(tile.staged(row));
#pragma unroll
        for (int i = 0; i < kPack<T>; ++i)
          norms[row] = accumulate_pair<false>(norms[row], x[i], x[i]);
      }
    });
  });
  tile.total(norms);
  T ref_shortfall = 0, shortfalls[kTileKeys];
#pragma unroll
  for (int row = 0; row < kTileRows; ++row) {
    const T square = norms[row];
    norms[row] = inverse_norm(square);
    const T shortfall = unit_shortfall(square, norms[row]);
    if (row >= kTileQueries) {
      shortfalls[row - kTileQueries] = shortfall;
    } else if (row == tile.lane) {
      ref_shortfall = shortfall;
    }
  }

  T squares[kTileKeys][kTileQueries] = {};
  tile.sweep([&](auto pieces) {
    pieces([&](auto read, int) {
      const auto unit = [&](int row) {
        Pack<T> x = read(tile.staged(row));
#pragma unroll
        for (T& element : x.at) element = rounded_product(element, norms[row]);
        return x;
      };
      add_pairs<true>(squares, unit);
    });
  });
  T totals[kTileKeys];
  tile.total_by_query(squares, totals);
  if (!tile.writes()) return;
  const Corner corner = tile.corner();
  T* out = static_cast<T*>(a.distances) + (corner.b * a.M + corner.n) * a.R + corner.q + tile.lane;
#pragma unroll
  for (int j = 0; j < kTileKeys; ++j) {
    if (corner.n + j >= a.M) continue;
    out[j * a.R] = unit_distance(a.distance, totals[j], ref_shortfall + shortfalls[j]);
  }
}

}  // namespace

void unit_distances(Device& device, const DistanceArgs& a) {
  if (a.B * a.M * a.R == 0) return;
  const PairShape shape{narrow("the number of rows", a.R),
                        narrow("the number of rows", a.M),
                        1,
                        narrow("the width of a row", a.D),
                        false,
                        0};
  const PairPlan plan = plan_pairs(device, a.B, shape, bytes_of(a.accumulator));
  with_accumulator(a.accumulator, [&](auto zero) {
    device.launch(pair_distances<decltype(zero)>, a.B * plan.blocks_per_episode(), plan.threads(),
                  plan.shared_bytes(), Parameters{a, plan});
  });
}

}  // namespace leadnet::cuda
