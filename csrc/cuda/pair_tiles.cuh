// All pairs of two sets of rows, summed over the columns: the skeleton of similarities and
// distances.
//
// A team of 8, 16 or 32 lanes keeps a tile of 8 queries by 5 keys of one attribute in registers,
// and its lanes share out the columns. Eight lanes read 128 adjacent bytes of a staged row, so
// there are no bank conflicts. Wide teams spread one episode over the chip; narrow ones leave room
// for 24 tiles in a block, which then share their rows.
#pragma once

#include "cuda/device.h"
#include "cuda/rows.cuh"
#include "math/similarity.h"

namespace leadnet::cuda {

constexpr int kTileQueries = 8, kTileKeys = 5, kTileRows = kTileQueries + kTileKeys;
constexpr int kPairThreads = 192;  // two such blocks fit a multiprocessor's registers
constexpr int kPieceLanes = 8, kPieceBytes = 16 * kPieceLanes;

// The episode and the first attribute, query and key of a block or of a tile.
struct alignas(16) Corner {
  int b, c, q, n;
};
constexpr int kCornerBytes = kPairThreads / kPieceLanes * sizeof(Corner);

struct PairShape {
  int Q, N, C, D;
  bool rows_per_attribute;  // else all attributes read the same rows
  int map_rows;             // further rows that each attribute needs
};

// A block stages its queries, then its keys, then its map rows.
struct PairPlan : PairShape {
  int lanes, pieces;                       // per team; per chunk of columns
  int attributes, query_tiles, key_tiles;  // per block

  LEADNET_HD int copies() const { return rows_per_attribute ? attributes : 1; }
  LEADNET_HD int queries() const { return query_tiles * kTileQueries; }
  LEADNET_HD int keys() const { return key_tiles * kTileKeys; }
  LEADNET_HD int first_key_row() const { return copies() * queries(); }
  LEADNET_HD int first_map_row() const { return copies() * (queries() + keys()); }
  LEADNET_HD int rows() const { return first_map_row() + attributes * map_rows; }
  int threads() const { return int(round_up(attributes * query_tiles * key_tiles * lanes, kWarp)); }
  int shared_bytes() const {
    return kCornerBytes + rows() * (int(sizeof(Row)) + 2 * pieces * kPieceBytes);
  }
  int64_t blocks_per_episode() const {
    return ceil_div(C, attributes) * ceil_div(Q, queries()) * ceil_div(N, keys());
  }
};

// Q, N and C must not be 0.
inline PairPlan plan_pairs(const Device& device, int64_t B, PairShape shape, int element_bytes) {
  const int64_t query_tiles = ceil_div(shape.Q, kTileQueries);
  const int64_t key_tiles = ceil_div(shape.N, kTileKeys);
  const int64_t tiles = ceil_div(B * shape.C * query_tiles * key_tiles, device.multiprocessors());
  const int64_t all_pieces = ceil_div(int64_t{shape.D} * element_bytes, kPieceBytes);

  PairPlan best{shape, kPieceLanes, 1, 1, 1, 1};
  while (best.lanes < kWarp && tiles * best.lanes < kPairThreads && best.pieces < all_pieces) {
    best.lanes *= 2;
    best.pieces *= 2;
  }
  // Staging a row costs about a quarter of what a team's arithmetic does.
  const auto cost = [](const PairPlan& plan) {
    return plan.blocks_per_episode() * (plan.rows() + 4 * plan.threads() / plan.lanes);
  };
  const int teams = int(std::min<int64_t>(tiles, kPairThreads / best.lanes));
  int64_t best_cost = cost(best);
  PairPlan plan = best;
  for (int queries = 1; queries < 2 * std::min<int64_t>(teams, query_tiles); queries *= 2) {
    plan.query_tiles = balanced(query_tiles, std::min(queries, teams));
    const int room = teams / plan.query_tiles;
    for (int keys = 1; keys < 2 * std::min<int64_t>(room, key_tiles); keys *= 2) {
      plan.key_tiles = balanced(key_tiles, std::min(keys, room));
      plan.attributes = balanced(shape.C, teams / (plan.key_tiles * plan.query_tiles));
      while (plan.attributes > 1 && plan.shared_bytes() > kSharedBytes) plan.attributes /= 2;
      if (plan.shared_bytes() <= kSharedBytes && cost(plan) < best_cost) {
        best = plan;
        best_cost = cost(plan);
      }
    }
  }
  const int step = best.pieces;
  while (best.pieces < std::min<int64_t>(all_pieces, 8) &&
         best.shared_bytes() + best.rows() * 2 * step * kPieceBytes <= kSharedBytes) {
    best.pieces += step;
  }
  return best;
}

// Adds one pack of columns to a tile's sums. row(i) makes that pack of query i or of key i - 8.
template <bool Difference, class T, class MakeRow>
LEADNET_DEVICE void add_pairs(T (*sums)[kTileQueries], MakeRow row) {
  Pack<T> keys[kTileKeys];
#pragma unroll
  for (int n = 0; n < kTileKeys; ++n) keys[n] = row(kTileQueries + n);
#pragma unroll
  for (int q = 0; q < kTileQueries; ++q) {
    const Pack<T> query = row(q);
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
#pragma unroll
      for (int n = 0; n < kTileKeys; ++n) {
        sums[n][q] = accumulate_pair<Difference>(sums[n][q], query[i], keys[n][i]);
      }
    }
  }
}

// One thread's place in a PairPlan.
template <class T>
struct PairTile {
  static constexpr int kWidth = kPieceBytes / sizeof(T);

  const PairPlan& plan;
  Corner block;
  int lane, query_row, key_row, map_row;
  bool inside;

  LEADNET_DEVICE explicit PairTile(const PairPlan& plan) : plan(plan) {
    Coordinates in_grid{blockIdx.x}, in_block{threadIdx.x};
    block.c = in_grid.next(parts_of(plan.C, plan.attributes)) * plan.attributes;
    block.q = in_grid.next(parts_of(plan.Q, plan.queries())) * plan.queries();
    block.n = in_grid.next(parts_of(plan.N, plan.keys())) * plan.keys();
    block.b = int(in_grid.rest);
    lane = in_block.next(plan.lanes);
    const int attribute = in_block.next(plan.attributes);
    const int query = in_block.next(plan.query_tiles) * kTileQueries;
    const int key = int(in_block.rest) * kTileKeys, copy = plan.rows_per_attribute ? attribute : 0;
    query_row = copy * plan.queries() + query;
    key_row = plan.first_key_row() + copy * plan.keys() + key;
    map_row = plan.first_map_row() + attribute * plan.map_rows;
    const Corner team{block.b, block.c + attribute, block.q + query, block.n + key};
    inside = key < plan.keys() && team.c < plan.C && team.q < plan.Q && team.n < plan.N;
    if (lane % kPieceLanes == 0) corner() = team;
  }

  // This team's tile, readable after list_rows. It waits in shared memory to spare registers.
  LEADNET_DEVICE Corner& corner() const {
    return shared_memory<Corner>()[threadIdx.x / kPieceLanes];
  }
  LEADNET_DEVICE Row* table() const { return shared_memory<Row>() + kCornerBytes / sizeof(Row); }

  // Where the tile's query i or key i - 8 is staged.
  LEADNET_DEVICE int staged(int i) const {
    return i < kTileQueries ? query_row + i : key_row + i - kTileQueries;
  }

  // Tells the block its rows: query(q, c), key(n, c) and map(c, which) return a Row.
  template <class Query, class Key, class Map>
  LEADNET_DEVICE void list_rows(Query query, Key key, Map map) const {
    for (int r = thread_index(); r < plan.rows(); r += thread_count()) {
      const bool is_query = r < plan.first_key_row(), is_map = r >= plan.first_map_row();
      Coordinates place{unsigned(r - (is_query ? 0
                                      : is_map ? plan.first_map_row()
                                               : plan.first_key_row()))};
      const int i = place.next(is_query ? plan.queries() : is_map ? plan.map_rows : plan.keys());
      const int attribute = block.c + int(place.rest);
      Row row = Row::constant();
      if (attribute < plan.C) {
        if (is_map) {
          row = map(attribute, i);
        } else if (is_query ? block.q + i < plan.Q : block.n + i < plan.N) {
          row = is_query ? query(block.q + i, attribute) : key(block.n + i, attribute);
        }
      }
      table()[r] = row;
    }
    __syncthreads();
  }

  // Walks the columns. use(pieces) is called once per chunk, and pieces(f) calls f(row, column) for
  // each of this lane's packs, where row(r) reads staged row r.
  template <class Use>
  LEADNET_DEVICE void sweep(Use use) const {
    T* buffers = reinterpret_cast<T*>(table() + plan.rows());
    const int rows = plan.rows(), all_pieces = parts_of(plan.D, kWidth);
    const auto buffer = [&](int chunk) {
      return buffers + (chunk & 1) * plan.pieces * rows * kWidth;
    };
    const auto pieces = [&](int chunk) {
      return least(plan.pieces, all_pieces - chunk * plan.pieces);
    };
    pipeline(
        parts_of(all_pieces, plan.pieces),
        [&](Stager& stager, int chunk) {
          stager.fill<kWidth>(
              buffer(chunk), rows, [&](int r) { return table()[r]; }, chunk * plan.pieces * kWidth,
              plan.D, pieces(chunk));
        },
        [&](int chunk) {
          if (!inside) return;
          use([&](auto f) {
            const int slot = lane % kPieceLanes * kPack<T>;
#pragma unroll 1
            for (int p = lane / kPieceLanes; p < pieces(chunk); p += plan.lanes / kPieceLanes) {
              const T* piece = buffer(chunk) + p * rows * kWidth + slot;
              f([&](int r) { return Pack<T>::read(piece + r * kWidth); },
                (chunk * plan.pieces + p) * kWidth + slot);
            }
          });
        });
  }

  // Replaces each value by its total over the lanes of the team that differ from bit `first` on.
  template <int kCount>
  LEADNET_DEVICE void total(T (&values)[kCount], int first = 1) const {
#pragma unroll 1
    for (int bit = first; bit < plan.lanes; bit *= 2) {
#pragma unroll
      for (T& value : values) value += shuffle_xor(value, bit);
    }
  }

  // totals[i] = the team's total of values[i][lane % 8], added in one order for all eight queries.
  template <int kCount>
  LEADNET_DEVICE void total_by_query(T (&values)[kCount][kTileQueries], T (&totals)[kCount]) const {
    static_assert(kTileQueries == kPieceLanes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int half = kTileQueries / 2; half > 0; half /= 2) {
        const bool upper = lane & half;
#pragma unroll
        for (int q = 0; q < half; ++q) {
          const T low = values[i][q], high = values[i][q + half];
          values[i][q] = (upper ? high : low) + shuffle_xor(upper ? low : high, half);
        }
      }
      totals[i] = values[i][0];
    }
    total(totals, kPieceLanes);
  }

  // Whether this lane writes the results of query corner().q + lane.
  LEADNET_DEVICE bool writes() const {
    return inside && lane < kTileQueries && corner().q + lane < plan.Q;
  }
};

}  // namespace leadnet::cuda
