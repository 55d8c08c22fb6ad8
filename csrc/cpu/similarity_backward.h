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
    bool first;  // they are set, not added to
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
    slots_.reserve(held * maps.width / L);
    weights_.reserve(rows * held);
    line_.reserve(padded<T>(rows + kPullRows));
    streamed_radial_.reserve(padded<T>(rows));
    held_radial_.reserve(held);
    row_keys_.reserve(rows);
    streamed_sums_.reserve(rows * pitch_);
    held_sums_.reserve(held * pitch_);
    map_sums_.reserve(2 * pitch_);
    tails_.reserve(2 * rows * L);
  }

  void run(const Tile& tile, const Sheet<T>& saved, const Sheet<T>& grad) {
    const Side held = other(side_);
    const bool shared = streamed_.shared, in_place = !shared && grad_streamed_;
    const auto starts = [&](Side side) { return tile[side].begin == start_[side].begin; };
    const int kind = maps_.identity ? kIdentity : a_.dropout.seed ? kDropping : kAffine;
    for (int64_t c = spaces_.begin; c < spaces_.end; ++c) {
      const bool first_space = !shared || c == spaces_.begin;
      Target target{streamed_sums_.data(), pitch_, first_space};
      if (in_place) {
        const View& view = grads_[side_].view;
        target = {grad_streamed_ + view.offset(tile.b, tile[side_].begin, c), view.stride[1],
                  starts(held)};
      }
      if (kind != kIdentity) map_sums_.filled(2 * pitch_);
      weigh(tile, c, saved, grad);
      with_constant<0, 1>(a_.metric == Metric::sqeuclidean, [&](auto difference) {
        with_constant<kIdentity, kDropping>(kind, [&](auto map) {
          this->template pull<bool(decltype(difference)::value), decltype(map)::value>(
              tile, c, target, in_place, first_space);
        });
      });
      const bool first = tile.b == start_.b && starts(side_) && starts(held);
      if (grad_scale_) deposit(grad_scale_ + c * a_.D, &map_sums_[0], a_.D, first);
      if (grad_shift_) deposit(grad_shift_ + c * a_.D, &map_sums_[pitch_], a_.D, first);
      if (shared && c + 1 < spaces_.end) continue;
      if (!in_place) {
        grads_[side_].put(grad_streamed_, tile.b, tile[side_], c, {streamed_sums_.data(), pitch_},
                          starts(held));
      }
      grads_[held].put(grad_held_, tile.b, tile[held], c, {held_sums_.data(), pitch_},
                       starts(side_));
    }
  }

 private:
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

  // Pulls the whole vectors of `columns`, where `x` and `target` start.
  template <bool Difference, int Kind>
  __attribute__((noinline)) void pull_columns(Rows<T> x, int64_t count, int64_t held, int64_t c,
                                              Range columns, Target target) {
    const T *const scale = maps_.scale[c], *const shift = maps_.shift[c];
    T *const scale_sums = map_sums_.data(), *const shift_sums = scale_sums + pitch_;
    const Dropout dropout = a_.dropout;
    // A span of the width whose held rows stay in the first-level cache while the others pass.
    const int64_t span = std::max<int64_t>(4, (12 << 10) / ((held + 2) * sizeof(KeySlot<T>))) * L;
    for (int64_t begin = columns.begin; begin < columns.end; begin += span) {
      const int64_t end = std::min(columns.end, begin + span), skipped = begin - columns.begin;
      for (int64_t tile = 0; tile < count; tile += kPullRows) {
        const auto some_rows = [&](auto size, int first) LEADNET_INLINE {
          constexpr int R = size;
          const int64_t row = tile + first;
          const T* const weights = &weights_[tile * held + first];
          const T* const outward = &streamed_radial_[row];
          const uint32_t* const row_keys = &row_keys_[row];
          Rows<T> rows{x[row] + skipped, x.stride};
          Target to{target.data + row * target.stride + skipped, target.stride, target.first};
          KeySlot<T>* slot = &slots_[begin / L * held];
          for (int64_t d = begin; d < end; d += L, slot += held, rows.data += L, to.data += L) {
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
  }

  // With `ragged`, the target's rows end at their width.
  template <bool Difference, int Kind>
  void pull(const Tile& tile, int64_t c, Target target, bool ragged, bool first_space) {
    const Side side = other(side_);
    const int64_t b = tile.b, held = tile[side].size(), count = tile[side_].size(), D = a_.D;
    const Rows<T> x = streamed_.rows(b, tile[side_], c), others = held_.rows(b, tile[side], c);
    KeySlot<T>* const slots = slots_.data();
    for (int64_t j = 0; j < held; ++j) {
      const T outward = held_radial_[j];
      maps_.map_row(others[j], side, b, tile[side].begin + j, c,
                    [&](int64_t d, V k) { slots[size_t(d) / L * held + j] = {k, k * outward}; });
    }
    for (int64_t i = 0; Kind == kDropping && i < count; ++i) {
      row_keys_[i] = maps_.dropout_key(side_, b, tile[side_].begin + i, c);
    }

    const int64_t whole = ragged || streamed_.ragged ? D - D % L : maps_.width;
    pull_columns<Difference, Kind>(x, count, held, c, {0, whole}, target);
    if (whole < D) {  // the rows' last elements, by way of scratch
      T *const tails = tails_.data(), *const sums = tails + count * L;
      for (int64_t i = 0; i < count; ++i) store(tails + i * L, load(x[i] + whole, int(D - whole)));
      pull_columns<Difference, Kind>({tails, L}, count, held, c, {whole, D}, {sums, L, true});
      for (int64_t i = 0; i < count; ++i) {
        deposit(target.data + i * target.stride + whole, sums + i * L, D - whole, target.first);
      }
    }

    const Dropout dropout = a_.dropout;
    const T* const scale = maps_.scale[c];
    T *const scale_sums = map_sums_.data(), *const shift_sums = scale_sums + pitch_;
    for (int64_t j = 0; j < held; ++j) {
      const uint32_t row_key = maps_.dropout_key(side, b, tile[side].begin + j, c);
      const T* const row = others[j];
      T* const sums = &held_sums_[j * pitch_];
      const KeySlot<T>* slot = slots + j;
      for (int64_t d = 0; d < D; d += L, slot += held) {
        V g[1] = {slot->pull};
        if constexpr (Kind == kDropping) g[0] *= dropout_factors<T>(dropout, row_key, d);
        const auto input = [&](int) LEADNET_INLINE { return load(row + d, lanes_left<T>(d, D)); };
        unmap<Kind>(g, input, scale + d, scale_sums + d, shift_sums + d,
                    {sums + d, 0, first_space});
      }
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
  Buffer<KeySlot<T>> slots_;
  Buffer<uint32_t> row_keys_;
  Buffer<T> line_, weights_, streamed_radial_, held_radial_, tails_;
  Buffer<T> streamed_sums_, held_sums_, map_sums_;
};

}  // namespace
}  // namespace leadnet::cpu
