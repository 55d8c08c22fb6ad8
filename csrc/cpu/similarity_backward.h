// From the gradients of similarities to those of queries, keys, scale and shift. Mapped rows are
// computed again, a vector at a time.
#pragma once

#include "cpu/maps.h"
#include "cpu/pairs.h"
#include "cpu/sheet.h"

namespace leadnet::cpu {
namespace {

template <class T>
struct FeatureGradients {
  PartialSums<T> query, key, scale, shift;

  FeatureGradients(const AttributeArgs& a, const Grid& grid)
      : query(a.grad.query, grid, shared(a.grad.query), false),
        key(a.grad.key, grid, shared(a.grad.key) | 1 << kQueries, false),
        scale(a.grad.scale, grid, 1 << kEpisodes | 1 << kQueries, false),
        shift(a.grad.shift, grid, 1 << kEpisodes | 1 << kQueries, false) {}

  static unsigned shared(const View& rows) { return rows.size[2] == 1 ? 1 << kAttributes : 0; }

  void finish() const {
    for (const auto* sums : {&query, &key, &scale, &shift}) sums->finish();
  }
};

template <class T>
class SimilarityBackward {
  using V = Vec<T>;

 public:
  SimilarityBackward(const AttributeArgs& a, const Maps<T>& maps, const FeatureGradients<T>& sums,
                     const AttributePlan<T>& plan, int64_t part)
      : a_(a),
        maps_(maps),
        queries_(a.in.query, a.D),
        keys_(a.in.key, a.D),
        spaces_(plan.grid.range(part, kAttributes)),
        first_episode_(plan.grid.range(part, kEpisodes).begin),
        first_query_(plan.grid.range(part, kQueries).begin),
        grad_query_(sums.query.of(part)),
        grad_key_(sums.key.of(part)),
        grad_scale_(sums.scale.of(part)),
        grad_shift_(sums.shift.of(part)),
        // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
        pitch_((ceil_div(maps.width * sizeof(T), 64) | 1) * 64 / sizeof(T)) {
    const int64_t rows = round_up(std::min(plan.chunk, a.Q), kPullRows);
    slots_.reserve(a.N * maps.width / kLanes<T>);
    weights_.reserve(rows * a.N);
    query_radial_.reserve(padded<T>(rows));
    key_radial_.reserve(a.N);
    row_keys_.reserve(rows);
    query_sums_.reserve(rows * pitch_);
    key_sums_.reserve(a.N * pitch_);
    map_sums_.reserve(2 * pitch_);
  }

  void run(int64_t b, Range queries, const Sheet<T>& saved, const Sheet<T>& grad) {
    const bool own_rows = a_.in.query.size[2] > 1, first_chunk = queries.begin == first_query_;
    for (int64_t c = spaces_.begin; c < spaces_.end; ++c) {
      if (own_rows || c == spaces_.begin) {
        query_sums_.filled(queries.size() * pitch_);
        key_sums_.filled(a_.N * pitch_);
      }
      map_sums_.filled(2 * pitch_);
      weigh(queries, c, saved, grad);
      with_constant<0, 1>(a_.metric == Metric::sqeuclidean, [&](auto difference) {
        with_constant<0, 1>(a_.dropout.seed != nullptr, [&](auto dropout) {
          this->template pull<bool(decltype(difference)::value), bool(decltype(dropout)::value)>(
              b, queries, c);
        });
      });
      const bool first = first_chunk && b == first_episode_;
      if (grad_scale_) deposit(grad_scale_ + c * a_.D, &map_sums_[0], a_.D, first);
      if (grad_shift_) deposit(grad_shift_ + c * a_.D, &map_sums_[pitch_], a_.D, first);
      if (!own_rows && c + 1 < spaces_.end) continue;
      for (int64_t i = 0; grad_query_ && i < queries.size(); ++i) {
        T* to = grad_query_ + a_.grad.query.offset(b, queries.begin + i, c);
        deposit(to, &query_sums_[i * pitch_], a_.D, true);
      }
      for (int64_t n = 0; grad_key_ && n < a_.N; ++n) {
        deposit(grad_key_ + a_.grad.key.offset(b, n, c), &key_sums_[n * pitch_], a_.D, first_chunk);
      }
    }
  }

 private:
  // Each pair's pull weight, laid out for pull_tile, and each row's radial term.
  void weigh(Range queries, int64_t c, const Sheet<T>& saved, const Sheet<T>& grad) {
    const int64_t N = a_.N, rows = queries.size();
    query_radial_.filled(padded<T>(rows));
    T* line = line_.reserve(padded<T>(rows + kPullRows));
    for (int64_t n = 0; n < N; ++n) {
      const T key_inverse = *saved.key_inverse_norm(c, n);
      V along{};
      for (int64_t i = 0; i < rows; i += kLanes<T>) {
        const int64_t q = queries.begin + i;
        const int count = lanes_left<T>(i, rows);
        const V g = load(grad.at(c, n, q), count), g_sim = g * load(saved.at(c, n, q), count);
        const V inverse = load(saved.query_inverse_norm(c, q), count);
        store(line + i, pull_weight(a_.metric, g, inverse, splat<V>(key_inverse)));
        store(&query_radial_[i], load(&query_radial_[i]) + g_sim);
        along += g_sim;
      }
      for (int64_t i = 0; i < rows; i += kPullRows) {
        memcpy(&weights_[i * N + n * kPullRows], line + i, kPullRows * sizeof(T));
      }
      key_radial_[n] = normalises_key(a_.metric) ? -radial(sum_lanes(along), key_inverse) : 0;
    }
    for (int64_t i = 0; i < rows; i += kLanes<T>) {
      const V inverse =
          load(saved.query_inverse_norm(c, queries.begin + i), lanes_left<T>(i, rows));
      const V along = load(&query_radial_[i]);
      store(&query_radial_[i], normalises_query(a_.metric) ? -radial(along, inverse) : V{});
    }
  }

  // Takes the gradient of one mapped vector back through the map.
  static LEADNET_HD void unmap(V g, V x, V scale, T* row_sum, V& scale_sum, V& shift_sum) {
    store(row_sum, g * scale + load(row_sum));
    scale_sum = g * x + scale_sum;
    shift_sum += g;
  }

  template <bool Difference, bool Drops>
  __attribute__((noinline)) void pull(int64_t b, Range queries, int64_t c) {
    const int64_t N = a_.N, width = maps_.width, pitch = pitch_;
    const Rows<T> x = queries_.rows(b, queries, c), keys = keys_.rows(b, {0, N}, c);
    const T *const scale = maps_.scale[c], *const shift = maps_.shift[c];
    T* const map_sums = map_sums_.data();
    KeySlot<T>* const slots = slots_.data();
    const Dropout dropout = a_.dropout;

    for (int64_t n = 0; n < N; ++n) {
      const T outward = key_radial_[n];
      maps_.map_row(keys[n], Side::key, b, n, c,
                    [&](int64_t d, V k) { slots[d / kLanes<T> * N + n] = {k, k * outward}; });
    }
    for (int64_t i = 0; Drops && i < queries.size(); ++i) {
      row_keys_[i] = maps_.dropout_key(Side::query, b, queries.begin + i, c);
    }

    // A span of the width whose keys stay in the first-level cache while the queries pass.
    const int64_t span =
        std::max<int64_t>(2, (12 << 10) / ((N + 2) * sizeof(KeySlot<T>))) * kLanes<T>;
    for (int64_t begin = 0; begin < width; begin += span) {
      const int64_t end = std::min(width, begin + span);
      for (int64_t tile = 0; tile < queries.size(); tile += kPullRows) {
        const int64_t count = std::min<int64_t>(kPullRows, queries.size() - tile);
        pull_tiles(count, [&](auto size, int first) LEADNET_INLINE {
          constexpr int R = size;
          const int64_t row = tile + first;
          const Rows<T> rows{x[row], x.stride};
          const T *const weights = &weights_[tile * N + first], *const outward =
                                                                    &query_radial_[row];
          const uint32_t* const row_keys = &row_keys_[row];
          T* const sums = &query_sums_[row * pitch];
          KeySlot<T>* slot = slots + begin / kLanes<T> * N;
          for (int64_t d = begin; d < end; d += kLanes<T>, slot += N) {
            V u[R], g[R], factor[R];
            LEADNET_UNROLL for (int i = 0; i < R; ++i) {
              u[i] = load(rows[i] + d) * load(scale + d) + load(shift + d);
              if constexpr (Drops) u[i] *= factor[i] = dropout_factors<T>(dropout, row_keys[i], d);
              g[i] = Difference ? V{} : u[i] * outward[i];
            }
            pull_tile<Difference>(u, g, weights, slot, N);
            const V s = load(scale + d);
            V scale_sum = load(map_sums + d), shift_sum = load(map_sums + pitch + d);
            LEADNET_UNROLL for (int i = 0; i < R; ++i) {
              if constexpr (Drops) g[i] *= factor[i];
              unmap(g[i], load(rows[i] + d), s, sums + i * pitch + d, scale_sum, shift_sum);
            }
            store(map_sums + d, scale_sum), store(map_sums + pitch + d, shift_sum);
          }
        });
      }
    }

    for (int64_t n = 0; n < N; ++n) {
      const uint32_t row_key = Drops ? maps_.dropout_key(Side::key, b, n, c) : 0;
      const T* const key = keys[n];
      T* const sums = &key_sums_[n * pitch];
      const KeySlot<T>* slot = slots + n;
      for (int64_t d = 0; d < width; d += kLanes<T>, slot += N) {
        V g = slot->pull, scale_sum = load(map_sums + d), shift_sum = load(map_sums + pitch + d);
        if constexpr (Drops) g *= dropout_factors<T>(dropout, row_key, d);
        unmap(g, load(key + d), load(scale + d), sums + d, scale_sum, shift_sum);
        store(map_sums + d, scale_sum), store(map_sums + pitch + d, shift_sum);
      }
    }
  }

  const AttributeArgs& a_;
  const Maps<T>& maps_;
  Source<T> queries_, keys_;
  const Range spaces_;
  const int64_t first_episode_, first_query_;
  T *const grad_query_, *const grad_key_, *const grad_scale_, *const grad_shift_;
  const int64_t pitch_;
  Buffer<KeySlot<T>> slots_;
  Buffer<uint32_t> row_keys_;
  Buffer<T> line_, weights_, query_radial_, key_radial_, query_sums_, key_sums_, map_sums_;
};

}  // namespace
}  // namespace leadnet::cpu
