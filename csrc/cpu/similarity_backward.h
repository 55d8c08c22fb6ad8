// From the gradients of similarities to those of queries, keys, scale and shift. Mapped rows are
// computed again, a vector at a time.
#pragma once

#include "cpu/feature_gradients.h"
#include "cpu/maps.h"
#include "cpu/pairs.h"

namespace leadnet::cpu {
namespace {

template <class T>
class SimilarityBackward {
  using V = Vec<T>;
  static constexpr int L = kLanes<T>;
  enum MapKind : int { kIdentity, kAffine, kDropping };

  // Where the gradients of some rows go.
  struct Target {
    T* data;
    int64_t stride;
    bool first;           // they are set, not added to
    bool ragged = false;  // the rows end at their width
  };

 public:
  SimilarityBackward(const AttributeArgs& a, const Maps<T>& maps, const FeatureGradients<T>& sums,
                     const AttributePlan<T>& plan, int64_t part)
      : a_(a),
        maps_(maps),
        side_(plan.streamed),
        streamed_(a, side_),
        held_(a, other(side_)),
        spaces_(plan.grid.range(part, kAttributes)),
        start_{plan.grid.range(part, kEpisodes).begin, plan.grid.range(part, kQueries),
               plan.grid.range(part, kKeys)},
        grads_(sums),
        grad_streamed_(sums[side_].of(part)),
        grad_held_(sums[other(side_)].of(part)),
        grad_scale_(sums.scale.of(part)),
        grad_shift_(sums.shift.of(part)),
        // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
        pitch_((ceil_div(maps.width * sizeof(T), 64) | 1) * 64 / sizeof(T)) {
    const Tile most{0, {0, std::min(plan.query_chunk, a.Q)}, {0, std::min(plan.key_chunk, a.N)}};
    const int64_t rows = round_up(most[side_].size(), kPullRows), held = most[other(side_)].size();
    span_ = std::max<int64_t>(4, (16 << 10) / ((held + 2) * sizeof(KeySlot<T>))) * L;
    slots_.reserve(held * std::min(span_, maps.width) / L);
    weights_.reserve(rows * held);
    line_.reserve(padded<T>(rows + kPullRows));
    streamed_radial_.reserve(padded<T>(rows));
    held_radial_.reserve(held);
    row_keys_.reserve(rows);
    if (!in_place(grad_streamed_)) streamed_sums_.reserve(rows * pitch_);
    if (!in_place(grad_held_)) held_sums_.reserve(held * pitch_);
    map_sums_.reserve(2 * pitch_);
    tails_.reserve(2 * rows * L);
  }

  void run(const Tile& tile, const Sheet<T>& saved, const Sheet<T>& grad) {
    const Side held = other(side_);
    const auto starts = [&](Side side) { return tile[side].begin == start_[side].begin; };
    const int kind = maps_.identity ? kIdentity : a_.dropout.seed ? kDropping : kAffine;
    for (int64_t c = spaces_.begin; c < spaces_.end; ++c) {
      const auto target = [&](Side side, T* sums, const Buffer<T>& scratch) -> Target {
        if (!in_place(sums))
          return {scratch.data(), pitch_, !streamed_.shared || c == spaces_.begin};
        const View& view = grads_[side].view;
        return {sums + view.offset(tile.b, tile[side].begin, c), view.stride[1],
                starts(other(side)), true};
      };
      if (kind != kIdentity) map_sums_.filled(2 * pitch_);
      weigh(tile, c, saved, grad);
      with_constant<0, 1>(a_.metric == Metric::sqeuclidean, [&](auto difference) {
        with_constant<kIdentity, kDropping>(kind, [&](auto map) {
          this->template pull<bool(decltype(difference)::value), decltype(map)::value>(
              tile, c, target(side_, grad_streamed_, streamed_sums_),
              target(held, grad_held_, held_sums_));
        });
      });
      const bool first = tile.b == start_.b && starts(side_) && starts(held);
      if (grad_scale_) deposit(grad_scale_ + c * a_.D, &map_sums_[0], a_.D, first);
      if (grad_shift_) deposit(grad_shift_ + c * a_.D, &map_sums_[pitch_], a_.D, first);
      if (streamed_.shared && c + 1 < spaces_.end) continue;
      const auto put = [&](Side side, T* sums, const Buffer<T>& scratch) {
        if (in_place(sums)) return;
        grads_[side].put(sums, tile.b, tile[side], c, {scratch.data(), pitch_},
                         starts(other(side)));
      };
      put(side_, grad_streamed_, streamed_sums_), put(held, grad_held_, held_sums_);
    }
  }

 private:
  // Rows that attributes share collect their gradients in scratch.
  bool in_place(const T* sums) const { return sums && !streamed_.shared; }

  // Each pair's pull weight, laid out for pull_tile, and each row's radial term.
  void weigh(const Tile& tile, int64_t c, const Sheet<T>& saved, const Sheet<T>& grad) {
    const Metric metric = a_.metric;
    const Side side = other(side_);
    const int64_t held = tile[side].size(), rows = tile[side_].size();
    const T* const inverses = saved.inverse_norm(side_, c, tile[side_].begin);
    const T* sims = saved.at(c, tile.keys.begin, tile.queries.begin);
    const T* grads = grad.at(c, tile.keys.begin, tile.queries.begin);
    T *const line = line_.data(), *const radials = streamed_radial_.filled(padded<T>(rows));
    for (int64_t j = 0; j < held; ++j, sims += saved.per_row(side), grads += grad.per_row(side)) {
      const T own_inverse = *saved.inverse_norm(side, c, tile[side].begin + j);
      V along{};
      for (int64_t i = 0; i < rows; i += L) {
        const int count = lanes_left<T>(i, rows);
        const V g = load(grads + i, count), g_sim = g * load(sims + i, count);
        store(line + i, pull_weight(metric, g, load(inverses + i, count), splat<V>(own_inverse)));
        store(radials + i, load(radials + i) + g_sim);
        along += g_sim;
      }
      T* const weights = &weights_[j * kPullRows];
      for (int64_t i = 0; i < rows; i += kPullRows) {
        memcpy(weights + i * held, line + i, kPullRows * sizeof(T));
      }
      held_radial_[j] = normalises(metric, side) ? -radial(sum_lanes(along), own_inverse) : 0;
    }
    for (int64_t i = 0; i < rows; i += L) {
      const V inverse = load(inverses + i, lanes_left<T>(i, rows));
      store(radials + i, normalises(metric, side_) ? -radial(load(radials + i), inverse) : V{});
    }
  }

  // Takes the gradients g of one vector of R mapped rows back through the map, into `to`.
  template <int Kind, int R, class Row>
  static LEADNET_HD void unmap(V (&g)[R], Row x, const T* scale, T* scale_sums, T* shift_sums,
                               Target to) {
    if constexpr (Kind != kIdentity) {
      const V s = load(scale);
      V scale_sum = load(scale_sums), shift_sum = load(shift_sums);
      LEADNET_UNROLL for (int i = 0; i < R; ++i) {
        scale_sum = g[i] * x(i) + scale_sum, shift_sum += g[i];
        T* const sum = to.data + i * to.stride;
        store(sum, to.first ? g[i] * s : g[i] * s + load(sum));
      }
      store(scale_sums, scale_sum), store(shift_sums, shift_sum);
    } else {
      LEADNET_UNROLL for (int i = 0; i < R; ++i) {
        T* const sum = to.data + i * to.stride;
        store(sum, to.first ? g[i] : g[i] + load(sum));
      }
    }
  }

  // Pulls the whole vectors of `columns`, where `x`, `target` and `slots` start.
  template <bool Difference, int Kind>
  __attribute__((noinline)) void pull_streamed(Rows<T> x, int64_t count, KeySlot<T>* slots,
                                               int64_t held, int64_t c, Range columns,
                                               Target target) {
    const T *const scale = maps_.scale[c], *const shift = maps_.shift[c];
    T *const scale_sums = map_sums_.data(), *const shift_sums = scale_sums + pitch_;
    const Dropout dropout = a_.dropout;
    for (int64_t tile = 0; tile < count; tile += kPullRows) {
      const auto some_rows = [&](auto size, int first) LEADNET_INLINE {
        constexpr int R = size;
        const int64_t row = tile + first;
        const T* const weights = &weights_[tile * held + first];
        const T* const outward = &streamed_radial_[row];
        const uint32_t* const row_keys = &row_keys_[row];
        Rows<T> rows{x[row], x.stride};
        Target to{target.data + row * target.stride, target.stride, target.first};
        KeySlot<T>* slot = slots;
        for (int64_t d = columns.begin; d < columns.end;
             d += L, slot += held, rows.data += L, to.data += L) {
          V u[R], g[R], factor[R];
          LEADNET_UNROLL for (int i = 0; i < R; ++i) {
            u[i] = load(rows[i]);
            if constexpr (Kind != kIdentity) u[i] = u[i] * load(scale + d) + load(shift + d);
            if constexpr (Kind == kDropping) {
              u[i] *= factor[i] = dropout_factors<T>(dropout, row_keys[i], d);
            }
            g[i] = Difference ? V{} : u[i] * outward[i];
          }
          pull_tile<Difference>(u, g, weights, slot, held);
          if constexpr (Kind == kDropping) {
            LEADNET_UNROLL for (int i = 0; i < R; ++i) g[i] *= factor[i];
          }
          const auto input = [&](int i) LEADNET_INLINE { return load(rows[i]); };
          unmap<Kind>(g, input, scale + d, scale_sums + d, shift_sums + d, to);
        }
      };
      pull_tiles(std::min<int64_t>(kPullRows, count - tile), some_rows);
    }
  }

  // Takes what slots_ has collected for `columns` of the held rows back through the map.
  template <int Kind>
  void release_held(const Tile& tile, Rows<T> rows, int64_t c, Range columns, Target target) {
    const Side side = other(side_);
    const int64_t held = tile[side].size();
    const Dropout dropout = a_.dropout;
    const T* const scale = maps_.scale[c];
    T *const scale_sums = map_sums_.data(), *const shift_sums = scale_sums + pitch_;
    for (int64_t j = 0; j < held; ++j) {
      const uint32_t row_key =
          Kind == kDropping ? maps_.dropout_key(side, tile.b, tile[side].begin + j, c) : 0;
      T* const sums = target.data + j * target.stride;
      const KeySlot<T>* slot = &slots_[j];
      const auto step = [&](int64_t d, int lanes, Target to) LEADNET_INLINE {
        V g[1] = {slot->pull};
        if constexpr (Kind == kDropping) g[0] *= dropout_factors<T>(dropout, row_key, d);
        const auto input = [&](int) LEADNET_INLINE { return load(rows[j] + d, lanes); };
        unmap<Kind>(g, input, scale + d, scale_sums + d, shift_sums + d, to);
      };
      int64_t d = columns.begin;
      for (; d + L <= columns.end; d += L, slot += held) step(d, L, {sums + d, 0, target.first});
      if (d == columns.end) continue;
      T tail[L];
      step(d, int(columns.end - d), {tail, 0, true});
      deposit(sums + d, tail, target.ragged ? columns.end - d : L, target.first);
    }
  }

  template <bool Difference, int Kind>
  __attribute__((noinline)) void pull(const Tile& tile, int64_t c, Target target, Target of_held) {
    const Side side = other(side_);
    const int64_t b = tile.b, held = tile[side].size(), count = tile[side_].size();
    const Rows<T> x = streamed_.rows(b, tile[side_], c), others = held_.rows(b, tile[side], c);
    KeySlot<T>* const slots = slots_.data();
    for (int64_t i = 0; Kind == kDropping && i < count; ++i) {
      row_keys_[i] = maps_.dropout_key(side_, b, tile[side_].begin + i, c);
    }
    for (int64_t begin = 0; begin < a_.D; begin += span_) {
      const int64_t end = std::min(a_.D, begin + span_);
      for (int64_t j = 0; j < held; ++j) {
        const T outward = held_radial_[j];
        KeySlot<T>* slot = slots + j;
        maps_.map_row(others[j], side, b, tile[side].begin + j, c, {begin, end},
                      [&](int64_t, V k) { *slot = {k, k * outward}, slot += held; });
      }
      const int64_t whole = target.ragged || streamed_.ragged ? end - end % L : padded<T>(end);
      pull_streamed<Difference, Kind>({x.data + begin, x.stride}, count, slots, held, c,
                                      {begin, whole},
                                      {target.data + begin, target.stride, target.first});
      if (whole < end) {  // the rows' last elements, by way of scratch
        T *const tails = tails_.data(), *const sums = tails + count * L;
        for (int64_t i = 0; i < count; ++i)
          store(tails + i * L, load(x[i] + whole, int(end - whole)));
        pull_streamed<Difference, Kind>({tails, L}, count, slots + (whole - begin) / L * held, held,
                                        c, {whole, end}, {sums, L, true});
        for (int64_t i = 0; i < count; ++i) {
          deposit(target.data + i * target.stride + whole, sums + i * L, end - whole, target.first);
        }
      }
      release_held<Kind>(tile, others, c, {begin, end}, of_held);
    }
  }

  const AttributeArgs& a_;
  const Maps<T>& maps_;
  const Side side_;  // the streamed one
  Source<T> streamed_, held_;
  const Range spaces_;
  const Tile start_;  // where this part's rows begin
  const FeatureGradients<T>& grads_;
  T *const grad_streamed_, *const grad_held_, *const grad_scale_, *const grad_shift_;
  const int64_t pitch_;
  int64_t
      span_;  // of the width: its slots stay in the first-level cache while the streamed rows pass
  Buffer<KeySlot<T>> slots_;
  Buffer<uint32_t> row_keys_;
  Buffer<T> line_, weights_, streamed_radial_, held_radial_, tails_;
  Buffer<T> streamed_sums_, held_sums_, map_sums_;
};

}  // namespace
}  // namespace leadnet::cpu
