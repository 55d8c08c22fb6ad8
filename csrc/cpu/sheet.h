// The similarities of one episode, as the stages of the attribute op hand them to each other.
#pragma once

#include "cpu/parallel.h"
#include "math/arguments.h"

namespace leadnet::cpu {
namespace {

// The most queries in a sheet. Its lines then lie an odd number of cache lines apart.
constexpr int64_t kSheetQueries = 112;

// Per attribute, a line for each key and three more, with a column for each query. The saved buffer
// holds, for each episode, one more such column with the keys' inverse norms, and then its sheets.
template <class T>
struct Sheet {
  T *data, *key_column;
  int64_t N, first_query, columns;

  static int64_t lines(const AttributeArgs& a) { return a.C * (a.N + 3); }
  // The sheet with query q of episode b, in a buffer laid out as the saved one.
  static Sheet of(const AttributeArgs& a, void* buffer, int64_t b, int64_t q) {
    T* episode = static_cast<T*>(buffer) + b * lines(a) * (a.Q + 1);
    const int64_t first = q - q % kSheetQueries;
    return {episode + lines(a) * (first + 1), episode, a.N, first,
            std::min(kSheetQueries, a.Q - first)};
  }

  T* at(int64_t c, int64_t line, int64_t q) const {
    return data + (c * (N + 3) + line) * columns + (q - first_query);
  }
  T* query_inverse_norm(int64_t c, int64_t q) const { return at(c, N, q); }
  T* normaliser_top(int64_t c, int64_t q) const { return at(c, N + 1, q); }
  T* normaliser_log_sum(int64_t c, int64_t q) const { return at(c, N + 2, q); }
  T* key_inverse_norm(int64_t c, int64_t n) const { return key_column + c * (N + 3) + n; }
};

enum Axis : int { kEpisodes, kQueries, kKeys, kAttributes };

// How the op is spread over threads. Usually a part takes a chunk of queries through both stages
// while it is in cache. A few queries with many attributes are split by attribute instead, and the
// stages then run one after the other.
template <class T>
struct AttributePlan {
  Grid grid;
  int64_t chunk;  // the most queries at a time

  AttributePlan(const AttributeArgs& a, double passes) {
    constexpr int64_t kKeyWork = 6;  // mapping the keys again costs as much as this many queries
    constexpr int64_t kSheetBytes = 32 << 20, kRowBytes = 256 << 10;
    const double per_pair = a.D + 40;
    const int64_t threads =
        threads_for(passes * a.B * (a.Q + kKeyWork) * (a.N + 2) * a.C * per_pair);
    chunk = std::min({kSheetQueries, kSheetBytes / int64_t(sizeof(T) * a.C * (a.N + 3)),
                      kRowBytes / int64_t(sizeof(T) * (a.D + 1))});
    chunk = round_up(std::max<int64_t>(chunk, 1), kLanes<T>);
    int64_t least = INT64_MAX;
    const bool small = a.B * a.Q <= threads * chunk;
    for (int64_t spaces = 1; spaces <= (small ? std::min(threads, a.C) : 1); ++spaces) {
      const Grid rows = split_rows(a.B, a.Q, kKeyWork, threads / spaces);
      const int64_t cost = ceil_div(a.B, rows.parts[kEpisodes]) *
                           (ceil_div(a.Q, rows.parts[kQueries]) + kKeyWork) *
                           (ceil_div(a.C, spaces) + (spaces > 1));
      if (cost >= least) continue;
      least = cost;
      grid = {{a.B, a.Q, a.N, a.C}, {rows.parts[kEpisodes], rows.parts[kQueries], 1, spaces}};
    }
  }

  bool staged() const { return grid.parts[kAttributes] > 1; }

  // The grid of the fusion stage, which needs all attributes of a query.
  Grid fusion_grid() const {
    if (!staged()) return grid;
    const int64_t vectors = ceil_div(grid.size[kQueries], kLanes<T>);
    Grid rows = split_rows(grid.size[kEpisodes], vectors, 0, grid.count());
    rows.size[kQueries] = grid.size[kQueries];
    return rows;
  }

  // Calls f(episode, queries) on each chunk of a part of `g`. A chunk lies within one sheet.
  template <class F>
  void each_chunk(const Grid& g, int64_t part, F f) const {
    const Range episodes = g.range(part, kEpisodes), queries = g.range(part, kQueries);
    for (int64_t b = episodes.begin; b < episodes.end; ++b) {
      for (int64_t q = queries.begin, end; q < queries.end; q = end) {
        const int64_t left = std::min(queries.end, round_up(q + 1, kSheetQueries)) - q;
        end = q + std::min(left, padded<T>(ceil_div(left, ceil_div(left, chunk))));
        f(b, Range{q, end});
      }
    }
  }
};

}  // namespace
}  // namespace leadnet::cpu
