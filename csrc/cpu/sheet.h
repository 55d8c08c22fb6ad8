// The similarities of one episode, as the stages of the attribute op hand them to each other.
//
// The rows of one side are *streamed*: they lie along a sheet's lines, one to a lane, and are
// mapped as they are read. A few rows of the other side are *held* in scratch meanwhile, and have a
// line each. Queries are streamed, unless the keys fill the lanes better or are too many.
#pragma once

#include "cpu/parallel.h"
#include "math/arguments.h"

namespace leadnet::cpu {
namespace {

enum Axis : int { kEpisodes, kQueries, kKeys, kAttributes };

inline Side other(Side side) { return side == Side::query ? Side::key : Side::query; }

inline bool normalises(Metric metric, Side side) {
  return side == Side::query ? normalises_query(metric) : normalises_key(metric);
}

// Whether walks with a key in each lane take fewer steps than those with a query in each.
inline bool keys_fill_lanes(int64_t Q, int64_t N) {
  return Q * (ceil_div(N, 8) + 2) < ceil_div(Q, 8) * (N + 1);
}

// From the sizes alone, since it decides the layout that the forward saves for the backward.
inline Side streamed_side(int64_t Q, int64_t N) {
  const bool too_many_to_hold = N >= std::clamp<int64_t>(Q, 64, 208);
  return too_many_to_hold || keys_fill_lanes(Q, N) ? Side::key : Side::query;
}

// The queries and keys that are compared at one time.
struct Tile {
  int64_t b;
  Range queries, keys;

  Range operator[](Side side) const { return side == Side::query ? queries : keys; }
};

// The most streamed queries in a sheet. Its lines then lie an odd number of cache lines apart.
constexpr int64_t kSheetQueries = 112;

// For each attribute and query, an entry for each key and three more. The saved buffer holds, for
// each episode, the keys' inverse norms in the room of one query, and then its sheets.
template <class T>
struct Sheet {
  T *data, *key_norms;
  int64_t N, first_query, per_space, per_key, per_query;

  static int64_t per_column(const AttributeArgs& a) { return a.C * (a.N + 3); }
  // A sheet from query `first` on. Streamed queries need to know how many `columns` it has.
  static Sheet laid_out(const AttributeArgs& a, T* data, int64_t first, int64_t columns) {
    if (streamed_side(a.Q, a.N) == Side::key) {
      return {data, nullptr, a.N, first, a.N + 3, 1, per_column(a)};
    }
    return {data, nullptr, a.N, first, (a.N + 3) * columns, columns, 1};
  }
  // The sheet with query q of episode b, in a buffer laid out as the saved one.
  static Sheet of(const AttributeArgs& a, void* buffer, int64_t b, int64_t q) {
    T* episode = static_cast<T*>(buffer) + b * per_column(a) * (a.Q + 1);
    const int64_t first = q - q % kSheetQueries;
    Sheet sheet = laid_out(a, episode + per_column(a) * (first + 1), first,
                           std::min(kSheetQueries, a.Q - first));
    sheet.key_norms = episode;
    return sheet;
  }

  T* at(int64_t c, int64_t n, int64_t q) const {
    return data + c * per_space + n * per_key + (q - first_query) * per_query;
  }
  int64_t per_row(Side side) const { return side == Side::query ? per_query : per_key; }
  T* inverse_norm(Side side, int64_t c, int64_t row) const {
    return side == Side::query ? at(c, N, row) : key_norms + c * (N + 3) + row;
  }
  T* normaliser_top(int64_t c, int64_t q) const { return at(c, N + 1, q); }
  T* normaliser_log_sum(int64_t c, int64_t q) const { return at(c, N + 2, q); }
};

// How the op is spread over threads. Usually a part takes a chunk of queries through both stages
// while it is in cache. A few queries are split by attribute or by key instead, and the stages then
// run one after the other.
template <class T>
struct AttributePlan {
  Side streamed;
  Grid grid;
  int64_t query_chunk, key_chunk;  // the most rows in a tile

  AttributePlan(const AttributeArgs& a, double passes) : streamed(streamed_side(a.Q, a.N)) {
    constexpr int64_t kKeyWork = 6;  // mapping the keys again costs as much as this many queries
    constexpr int64_t kSheetBytes = 8 << 20, kRowBytes = 256 << 10, kHeld = 96, kStep = 16;
    const auto fitting = [](int64_t bytes, int64_t each, int64_t fewest, int64_t most) {
      return std::clamp<int64_t>(bytes / (sizeof(T) * each) / kStep * kStep, fewest, most);
    };
    const bool by_key = streamed == Side::key;
    const int64_t rows = fitting(kRowBytes, a.D + 1, 48, kSheetQueries);
    key_chunk = by_key ? rows : a.N;
    query_chunk = fitting(kSheetBytes, Sheet<T>::per_column(a), kStep, by_key ? kHeld : rows);

    const int64_t threads =
        threads_for(passes * a.B * (a.Q + kKeyWork) * (a.N + 2) * a.C * (a.D + 40.0));
    const Axis axis = by_key && a.N >= a.C ? kKeys : kAttributes;
    const int64_t length = axis == kKeys ? a.N : a.C;
    const bool small = a.B * a.Q <= threads * query_chunk;
    int64_t least = INT64_MAX;
    for (int64_t shares = 1; shares <= (small ? std::min(threads, length) : 1); ++shares) {
      const Grid split = split_rows(a.B, a.Q, kKeyWork, threads / shares);
      const int64_t cost = ceil_div(a.B, split.parts[kEpisodes]) *
                           (ceil_div(a.Q, split.parts[kQueries]) + kKeyWork) *
                           (ceil_div(length, shares) + (shares > 1));
      if (cost >= least) continue;
      least = cost;
      grid = {{a.B, a.Q, a.N, a.C}, {split.parts[kEpisodes], split.parts[kQueries], 1, 1}};
      grid.parts[axis] = shares;
    }
  }

  bool staged() const { return grid.parts[kKeys] * grid.parts[kAttributes] > 1; }

  // Whether a row of this side meets all rows of the other in one tile.
  bool meets_once(Side side) const {
    const Axis axis = side == Side::query ? kKeys : kQueries;
    return grid.parts[axis] == 1 && grid.size[axis] <= (axis == kKeys ? key_chunk : query_chunk);
  }

  // The grid of the fusion stage, which needs all keys and attributes of a query.
  Grid fusion_grid() const {
    if (!staged()) return grid;
    const int64_t steps = ceil_div(grid.size[kQueries], streamed == Side::key ? 1 : kLanes<T>);
    Grid rows = split_rows(grid.size[kEpisodes], steps, 0, grid.count());
    rows.size[kQueries] = grid.size[kQueries];
    return rows;
  }

  // Calls f(episode, queries) on each chunk of a part of `g`. Streamed ones lie within one sheet.
  template <class F>
  void each_chunk(const Grid& g, int64_t part, F f) const {
    const Range episodes = g.range(part, kEpisodes), queries = g.range(part, kQueries);
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      for (int64_t q = queries.begin, end; q < queries.end; q = end) {
        end = streamed == Side::key ? queries.end
                                    : std::min(queries.end, round_up(q + 1, kSheetQueries));
        end = next(q, end, query_chunk);
        f(b, Range{q, end});
      }
    }
  }

  // Calls f on the tiles of a chunk and of a part's keys.
  template <class F>
  void each_tile(int64_t b, Range queries, Range keys, F f) const {
    for (int64_t n = keys.begin, end; n < keys.end; n = end) {
      end = next(n, keys.end, key_chunk);
      f(Tile{b, queries, {n, end}});
    }
  }

 private:
  // The end of the first of some even chunks.
  static int64_t next(int64_t begin, int64_t end, int64_t chunk) {
    const int64_t left = end - begin;
    if (left <= chunk) return end;
    return begin + round_up(ceil_div(left, ceil_div(left, chunk)), 16);
  }
};

}  // namespace
}  // namespace leadnet::cpu
