// Fills a sheet with similarities. Streamed rows are mapped in registers, or in a little scratch.
#pragma once

#include <array>
#include <utility>

#include "cpu/maps.h"
#include "cpu/pairs.h"
#include "cpu/panels.h"
#include "cpu/sheet.h"

namespace leadnet::cpu {
namespace {

template <class T>
class SimilarityForward {
  using V = Vec<T>;
  static constexpr int64_t kBlock = 32;  // streamed rows that stay in cache while held ones pass
  static constexpr int64_t kPanel = kPanelRows<T>;

 public:
  SimilarityForward(const AttributeArgs& a, const Maps<T>& maps, const AttributePlan<T>& plan,
                    int64_t part)
      : a_(a),
        maps_(maps),
        side_(plan.streamed),
        spaces_(plan.grid.range(part, kAttributes)),
        streamed_(a, side_),
        held_(a, other(side_)) {
    const int64_t held = side_ == Side::query ? a.N : std::min(plan.query_chunk, a.Q);
    held_rows_.reserve(held * maps.width);
    held_factors_.reserve(held);
    sums_.filled((held + 1) * kBlock);
    squares_ = &sums_[held * kBlock];
  }

  void run(const Tile& tile, const Sheet<T>& sheet) {
    const Range streamed = tile[side_];
    const int64_t held = tile[other(side_)].size();
    const bool panels = worth_panels(streamed.size(), held);
    for (int64_t c = spaces_.begin; c < spaces_.end; ++c) {
      hold(tile, c, sheet);
      const Rows<T> rows = streamed_.rows(tile.b, streamed, c);
      packed_ = packed_ && panels && streamed_.shared && !streamed_.changed;
      for (int64_t i = 0; i < streamed.size(); i += kBlock) {
        const Range block{streamed.begin + i, std::min(streamed.begin + i + kBlock, streamed.end)};
        const Rows<T> x{rows[i], rows.stride};
        with_constant<0, 1>(a_.metric == Metric::sqeuclidean, [&](auto flag) {
          constexpr bool kDifference = flag;
          panels ? compare_panels<kDifference>(x, i, block.size(), held, c)
                 : compare_rows<kDifference>(x, tile.b, block, held, c);
        });
        finish(tile, block, c, sheet);
      }
      packed_ = panels;
    }
  }

 private:
  // By the cycles that a streamed row costs either way.
  bool worth_panels(int64_t count, int64_t held) const {
    if (a_.dropout.seed || a_.D == 0) return false;
    const double vectors = double(maps_.width) / kLanes<T>;
    const double turning =
        (maps_.identity ? 0.7 : 2) + 4.0 / (streamed_.shared ? spaces_.size() : 1);
    const double in_lanes = held * 0.52 * a_.D / kLanes<T> + turning * vectors;
    return in_lanes * round_up(count, kPanel) < count * (held + 1) * (0.56 * vectors + 2.5);
  }

  // Held rows are scaled to about unit length, so that no product overflows before a norm does.
  void hold(const Tile& tile, int64_t c, const Sheet<T>& sheet) {
    const Side side = other(side_);
    const Range range = tile[side];
    const bool first = tile[side_].begin == 0;
    const std::array<int64_t, 3> wanted{tile.b, range.begin, c};
    if (std::exchange(holding_, wanted) == wanted && !first) return;
    const Rows<T> rows = held_.rows(tile.b, range, c);
    const int64_t width = maps_.width;
    for (int64_t j = 0; j < range.size(); ++j) {
      T* row = &held_rows_[j * width];
      V squares[2] = {};
      maps_.map_row(rows[j], side, tile.b, range.begin + j, c, {0, width}, [&](int64_t d, V k) {
        store(row + d, k);
        const V sum = k * k + squares[0];
        squares[0] = squares[1], squares[1] = sum;
      });
      T inverse = held_factors_[j] = 1;
      if (a_.metric != Metric::sqeuclidean) {
        T by = inverse_norm(sum_lanes(squares[0] + squares[1]));
        if (normalises(a_.metric, side)) {
          inverse = by;
        } else {
          by = std::max(by, T(0x1p-64)), held_factors_[j] = 1 / by;
        }
        for (int64_t d = 0; d < width; d += kLanes<T>) store(row + d, load(row + d) * by);
      }
      if (a_.saved && first) *sheet.inverse_norm(side, c, range.begin + j) = inverse;
    }
    if (a_.saved && first && range.begin == 0) {
      std::fill_n(sheet.inverse_norm(Side::key, c, a_.N), 3, T(0));
    }
  }

  template <bool Difference>
  void compare_rows(Rows<T> x, int64_t b, Range block, int64_t held, int64_t c) {
    const int64_t width = maps_.width, count = block.size();
    const bool drops = a_.dropout.seed, copies = held > kTileKeys;
    T* const scratch = drops || copies ? mapped_.reserve(kBlock * width) : nullptr;
    const Rows<T> others{held_rows_.data(), width}, mapped{scratch, width};
    for (int64_t i = 0; drops && i < count; ++i) {
      maps_.map_row(x[i], side_, b, block.begin + i, c, {0, width},
                    [&](int64_t d, V u) { store(scratch + i * width + d, u); });
    }
    const TileMap<T> map{maps_.scale[c], maps_.shift[c], squares_, drops ? nullptr : scratch};
    const auto strip = drops || maps_.identity ? pair_strip<Difference, Reading::plain, T>
                                               : pair_strip<Difference, Reading::mapped, T>;
    strip(drops ? mapped : x, count, others, std::min<int64_t>(held, kTileKeys),
          streamed_.ragged ? a_.D : width, sums_.data(), kBlock, map);
    pair_sums<Difference>(mapped, count, others, kTileKeys, held, width, sums_.data(), kBlock);
  }

  // Rows that attributes share are turned once, and kept in the order of the tile.
  template <bool Difference>
  void compare_panels(Rows<T> x, int64_t first, int64_t count, int64_t held, int64_t c) {
    const int64_t width = maps_.width,
                  kept = streamed_.shared ? ceil_div(kSheetQueries, kPanel) : 0;
    Column<T>* const mapped = panels_.reserve((1 + kept) * width);
    for (int64_t i = 0; i < count; i += kPanel) {
      Column<T>* const panel = kept ? mapped + (1 + (first + i) / kPanel) * width : mapped;
      if (!packed_) pack_panel(Rows<T>{x[i], x.stride}, std::min(kPanel, count - i), a_.D, panel);
      if (!maps_.identity) {
        measure_panel<true>(panel, width, maps_.scale[c], maps_.shift[c], mapped, squares_ + i);
      } else if (normalises(a_.metric, side_)) {
        measure_panel<false, T>(panel, width, nullptr, nullptr, nullptr, squares_ + i);
      }
      panel_sums<Difference>(maps_.identity ? panel : mapped, Rows<T>{held_rows_.data(), width},
                             held, a_.D, &sums_[i], kBlock);
    }
  }

  void finish(const Tile& tile, Range block, int64_t c, const Sheet<T>& sheet) const {
    const Metric metric = a_.metric;
    const Range held = tile[other(side_)];
    const int64_t lines = held.size(), per_line = sheet.per_row(other(side_));
    const T* const factors = held_factors_.data();
    T* const corner = sheet.at(c, tile.keys.begin, tile.queries.begin) - tile[side_].begin;
    for (int64_t row = block.begin; row < block.end; row += kLanes<T>) {
      const int count = lanes_left<T>(row, block.end);
      const T* const sums = &sums_[row - block.begin];
      const V inverse = normalises(metric, side_) ? inverse_norm(load(squares_ + row - block.begin))
                                                  : splat<V>(1);
      if (a_.saved && held.begin == 0) store(sheet.inverse_norm(side_, c, row), inverse, count);
      for (int64_t j = 0; j < lines; ++j) {
        const V sim = similarity(metric, load(sums + j * kBlock), splat<V>(factors[j]), inverse);
        store(corner + j * per_line + row, sim, count);
      }
    }
  }

  const AttributeArgs& a_;
  const Maps<T>& maps_;
  const Side side_;  // the streamed one
  const Range spaces_;
  Source<T> streamed_, held_;
  std::array<int64_t, 3> holding_{-1};  // the episode, first row and attribute of held_rows_
  bool packed_ = false;                 // panels_ has the present tile's rows
  Buffer<T> held_rows_, held_factors_, mapped_;
  Buffer<Column<T>> panels_;
  Buffer<T> sums_;  // [held][kBlock], and then squares_
  T* squares_;
};

}  // namespace
}  // namespace leadnet::cpu
