// Fills a sheet with similarities. Mapped queries live in registers, or in a few rows of scratch.
#pragma once

#include "cpu/maps.h"
#include "cpu/pairs.h"
#include "cpu/sheet.h"

namespace leadnet::cpu {
namespace {

template <class T>
class SimilarityForward {
  using V = Vec<T>;
  static constexpr int64_t kBlock = 32;  // queries that stay in cache while the keys pass

 public:
  SimilarityForward(const AttributeArgs& a, const Maps<T>& maps)
      : a_(a),
        maps_(maps),
        narrow_(a.D <= 128 && a.N > kTileKeys + a.D / 2),
        queries_(a.in.query, a.D),
        keys_(a.in.key, a.D),
        mapped_keys_(a.N * maps.width),
        mapped_queries_(std::min(kBlock, a.Q) * maps.width) {
    sums_.filled((a.N + 1) * kBlock);
    if (narrow_) columns_.filled(maps.width * kBlock);
  }

  void run(int64_t b, Range queries, Range spaces, const Sheet<T>& sheet) {
    for (int64_t c = spaces.begin; c < spaces.end; ++c) {
      map_keys(b, c, a_.saved && queries.begin == 0 ? &sheet : nullptr);
      const Rows<T> rows = queries_.rows(b, queries, c);
      for (int64_t q = queries.begin; q < queries.end; q += kBlock) {
        const Range block{q, std::min(q + kBlock, queries.end)};
        const Rows<T> x{rows[q - queries.begin], rows.stride};
        a_.metric == Metric::sqeuclidean ? compare<true>(b, block, c, x)
                                         : compare<false>(b, block, c, x);
        finish(block, c, sheet);
      }
    }
  }

 private:
  // Keys are normalised here, so that no product with a query overflows before its norm does.
  void map_keys(int64_t b, int64_t c, const Sheet<T>* sheet) {
    const Rows<T> rows = keys_.rows(b, {0, a_.N}, c);
    const int64_t width = maps_.width;
    for (int64_t n = 0; n < a_.N; ++n) {
      T* key = &mapped_keys_[n * width];
      V squares[2] = {};
      maps_.map_row(rows[n], Side::key, b, n, c, [&](int64_t d, V k) {
        store(key + d, k);
        const V sum = k * k + squares[0];
        squares[0] = squares[1], squares[1] = sum;
      });
      T inverse = 1;
      if (normalises_key(a_.metric)) {
        inverse = inverse_norm(sum_lanes(squares[0] + squares[1]));
        for (int64_t d = 0; d < width; d += kLanes<T>) store(key + d, load(key + d) * inverse);
      }
      if (sheet) *sheet->key_inverse_norm(c, n) = inverse;
    }
    if (sheet) {
      for (int64_t line = a_.N; line < a_.N + 3; ++line) *sheet->key_inverse_norm(c, line) = 0;
    }
  }

  template <bool Difference>
  void compare(int64_t b, Range block, int64_t c, Rows<T> x) {
    const int64_t width = maps_.width, count = block.size();
    const Rows<T> keys{mapped_keys_.data(), width}, mapped{mapped_queries_.data(), width};
    TileMap<T> map{maps_.scale[c], maps_.shift[c], &sums_[a_.N * kBlock],
                   a_.N > kTileKeys ? mapped_queries_.data() : nullptr};
    if (a_.dropout.seed) {
      for (int64_t i = 0; i < count; ++i) {
        T* to = &mapped_queries_[i * width];
        maps_.map_row(x[i], Side::query, b, block.begin + i, c,
                      [&](int64_t d, V u) { store(to + d, u); });
      }
      x = mapped, map = {maps_.ones, maps_.zeros, map.squares, nullptr};
    }
    const bool by_lane = narrow_ && count >= kLanes<T>;
    const int64_t first_keys = by_lane ? 1 : std::min<int64_t>(a_.N, kTileKeys);
    pair_strip<Difference, true>(x, count, keys, first_keys, width, sums_.data(), kBlock, map);
    if (!by_lane) {
      return pair_sums<Difference>(mapped, count, keys, kTileKeys, a_.N, width, sums_.data(),
                                   kBlock);
    }
    T* const columns = columns_.data();
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t d = 0; d < width; d += kLanes<T>) {
        LEADNET_UNROLL for (int j = 0; j < kLanes<T>; ++j) columns[(d + j) * kBlock + i] =
            mapped[i][d + j];
      }
    }
    pair_sums_by_lane<Difference, kBlock>(columns, count, keys, a_.N, a_.D, sums_.data());
  }

  void finish(Range block, int64_t c, const Sheet<T>& sheet) const {
    const V one = splat<V>(1);
    for (int64_t q = block.begin; q < block.end; q += kLanes<T>) {
      const int count = lanes_left<T>(q, block.end);
      const T* sums = &sums_[q - block.begin];
      const V inverse =
          normalises_query(a_.metric) ? inverse_norm(load(sums + a_.N * kBlock)) : one;
      store(sheet.query_inverse_norm(c, q), inverse, count);
      for (int64_t n = 0; n < a_.N; ++n) {
        store(sheet.at(c, n, q), similarity(a_.metric, load(sums + n * kBlock), inverse, one),
              count);
      }
    }
  }

  const AttributeArgs& a_;
  const Maps<T>& maps_;
  const bool narrow_;  // enough keys to pay for turning the mapped queries into columns
  Source<T> queries_, keys_;
  Buffer<T> mapped_keys_, mapped_queries_, columns_;
  Buffer<T> sums_;  // [N + 1][kBlock]; the last line has the queries' sums of squares
};

}  // namespace
}  // namespace leadnet::cpu
