// From the pull weights to the gradients of queries, keys, scale and shift, in one pass.
//
// Lanes own columns, so nothing is summed across lanes. A warp keeps 16 queries and their gradients
// in registers, and steps through the attributes and the tiles of keys, mapping both sides afresh.
// What sums over the queries is added across the warps in shared memory. When there are few
// episodes, the steps are cut among blocks as well.
#include "cuda/attribute.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kMaxWarps = 6;  // two such blocks fit a multiprocessor's registers

template <class T>
struct Layout {
  static constexpr int kPerLane = 8 / sizeof(T), kColumns = kWarp * kPerLane;
  static constexpr int kSteps = 16 / sizeof(T);  // attributes per chunk
  static constexpr int kWarpRecords = kWarpQueries * kRecord;
  // A chunk stages the keys, then scale and shift for each step, then each warp's records.
  // Each warp has as many rows for their gradients, in which the warps exchange their sums.
  static constexpr int kRows = kTileKeys + 2 * kSteps;
  // The keys' radial multiples come first, and are made for many chunks at a time.
  static constexpr int kRadialChunks = 32, kChunkRadials = kSteps * kTileKeys;

  int warps;

  LEADNET_HD int radials(int chunk) const { return chunk % kRadialChunks * kChunkRadials; }
  LEADNET_HD int buffer(int index) const {
    const int size = kRows * kColumns + warps * kSteps * kWarpRecords;
    return kRadialChunks * kChunkRadials + index * size;
  }
  LEADNET_HD int rows(int chunk) const { return buffer(chunk & 1); }
  LEADNET_HD int records(int chunk, int warp) const {
    return rows(chunk) + kRows * kColumns + warp * kSteps * kWarpRecords;
  }
  LEADNET_HD int exchange(int warp) const { return buffer(2) + warp * kRows * kColumns; }
  // Before and after the steps, the same memory holds the block's queries.
  size_t bytes() const {
    return std::max(exchange(warps), warps * kWarpQueries * kColumns) * sizeof(T);
  }
};

struct Parameters {
  AttributeArgs a;
  Pulls pulls;
  int attributes, key_tiles;  // per block
  int column_slabs, attribute_splits, key_splits, query_slabs;
  View query_parts, key_parts, scale_parts, shift_parts;
};

template <class T, bool Drops>
class Block {
  using L = Layout<T>;
  using Lane = Pack<T, L::kPerLane>;

 public:
  LEADNET_DEVICE explicit Block(const Parameters& p) : p(p), a(p.a), layout{warp_count()} {
    Coordinates place{blockIdx.x};
    column = place.next(p.column_slabs) * L::kColumns;
    attribute_split = place.next(p.attribute_splits);
    key_split = place.next(p.key_splits);
    query_slab = place.next(p.query_slabs);
    b = int(place.rest);
  }

  LEADNET_DEVICE void run() {
    load_queries();
    pipeline(
        chunks(), [&](Stager& stager, int chunk) { load(stager, chunk); },
        [&](int chunk) { use(chunk); });
    store_queries();
  }

 private:
  struct Chunk {
    int key_tile, c, steps;
  };

  LEADNET_DEVICE int first_attribute() const { return attribute_split * p.attributes; }
  LEADNET_DEVICE int end_attribute() const {
    return least(first_attribute() + p.attributes, int(a.C));
  }
  LEADNET_DEVICE int chunks_per_tile() const {
    return parts_of(end_attribute() - first_attribute(), L::kSteps);
  }
  LEADNET_DEVICE int chunks() const {
    const int tiles_left = parts_of(int(a.N), kTileKeys) - key_split * p.key_tiles;
    return least(p.key_tiles, tiles_left) * chunks_per_tile();
  }
  LEADNET_DEVICE int first_query() const { return query_slab * layout.warps * kWarpQueries; }
  LEADNET_DEVICE int warp_query() const { return first_query() + warp_index() * kWarpQueries; }
  LEADNET_DEVICE T* lane_slot(int offset) const {
    return shared_memory<T>() + offset + lane_index() * L::kPerLane;
  }

  LEADNET_DEVICE Chunk chunk_at(int chunk) const {
    Coordinates place{unsigned(chunk)};
    const int c = first_attribute() + place.next(chunks_per_tile()) * L::kSteps;
    return {key_split * p.key_tiles + int(place.rest), c, least(L::kSteps, end_attribute() - c)};
  }

  // A query or a key; zeros past the last.
  LEADNET_DEVICE Row input_row(const View& view, int row) const {
    if (row >= view.size[1]) return Row::constant();
    return Row::of(view, view.offset(b, row, first_attribute()), 3);
  }

  // This block's part of the gradient of a query or a key.
  LEADNET_DEVICE Row part_row(const View& parts, int row, int split) const {
    const int part = rows_are_mapped(a) ? split : split * p.attribute_splits + attribute_split;
    return Row::of(parts, part * parts.numel() + parts.offset(b, row, first_attribute()), 3);
  }

  LEADNET_DEVICE void load_queries() {
    stage([&](Stager& stager) {
      stager.fill<L::kColumns>(
          shared_memory<T>(), layout.warps * kWarpQueries,
          [&](int r) { return input_row(a.in.query, first_query() + r); }, column, int(a.D));
    });
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
      queries[q] = Lane::read(lane_slot((warp_index() * kWarpQueries + q) * L::kColumns));
    }
    __syncthreads();
  }

  LEADNET_DEVICE void store_queries() {
    if (!p.query_parts) return;
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
      query_grads[q].write(lane_slot((warp_index() * kWarpQueries + q) * L::kColumns));
    }
    __syncthreads();
    each_pack(least(layout.warps * kWarpQueries, int(a.Q) - first_query()), [&](int r, int slot) {
      part_row(p.query_parts, first_query() + r, key_split)
          .store(column + slot, int(a.D),
                 Pack<T>::read(shared_memory<T>() + r * L::kColumns + slot));
    });
  }

  template <class F>
  LEADNET_DEVICE void each_pack(int rows, F f) const {
    constexpr int kSlots = L::kColumns / kPack<T>;
#pragma unroll 1
    for (int r = thread_index() / kSlots; r < rows; r += thread_count() / kSlots) {
      f(r, thread_index() % kSlots * kPack<T>);
    }
  }

  LEADNET_DEVICE void load(Stager& stager, int index) const {
    const Chunk chunk = chunk_at(index);
    T* shared = shared_memory<T>();
    stager.fill<L::kColumns>(
        shared + layout.rows(index), kTileKeys + 2 * chunk.steps,
        [&](int r) {
          if (r < kTileKeys) return input_row(a.in.key, chunk.key_tile * kTileKeys + r);
          return map_row(a, chunk.c + (r - kTileKeys) / 2, (r - kTileKeys) % 2 == 0);
        },
        column, int(a.D));
    if (!stager.starting()) return;

    const int64_t per_step = int64_t{p.pulls.padded_queries} * kRecord;
    const int64_t step =
        (int64_t{b} * parts_of(int(a.N), kTileKeys) + chunk.key_tile) * a.C + chunk.c;
    const T* from =
        static_cast<const T*>(p.pulls.records) + step * per_step + int64_t{warp_query()} * kRecord;
    T* to = shared + layout.records(index, warp_index());
#pragma unroll 1
    for (int s = 0; s < chunk.steps; ++s, from += per_step, to += L::kWarpRecords) {
#pragma unroll 1
      for (int i = lane_index() * kPack<T>; i < L::kWarpRecords; i += kWarp * kPack<T>) {
        if (warp_query() < a.Q) {
          __pipeline_memcpy_async(to + i, from + i, 16);
        } else {
          Pack<T>{}.write(to + i);
        }
      }
    }
  }

  // A key's gradient is linear in its radial multiple, so each slab of queries takes some parts.
  LEADNET_DEVICE void make_radials(int first_chunk) const {
    const int parts = p.pulls.key_sums ? parts_of(p.pulls.parts - query_slab, p.query_slabs) : 0;
    const int steps = least(L::kRadialChunks, chunks() - first_chunk) * L::kSteps;
    fold(
        kTileKeys * steps, parts, nullptr,
        [&](int i, Share share) {
          const int step = i % steps, s = step % L::kSteps;
          const Chunk chunk = chunk_at(first_chunk + step / L::kSteps);
          const int n = chunk.key_tile * kTileKeys + i / steps, c = chunk.c + s;
          T sum = 0;
          if (s >= chunk.steps || n >= a.N || parts == 0) return sum;
          const T* sums = static_cast<const T*>(p.pulls.key_sums) +
                          ((int64_t{b} * p.pulls.parts + query_slab) * a.N + n) * a.C + c;
          const T inverse = Saved<T>{a, b}.key_inverse_norms(n)[c];
          const int64_t stride = p.query_slabs * a.N * a.C;
#pragma unroll 4
          for (int k = share.first; k < parts; k += share.step) sum += sums[k * stride];
          return radial(sum, inverse);
        },
        [&](int i, T multiple) {
          shared_memory<T>()[i % steps * kTileKeys + i / steps] = multiple;
        });
    __syncthreads();
  }

  LEADNET_DEVICE void use(int index) {
    if (index % L::kRadialChunks == 0) make_radials(index);
    const Chunk chunk = chunk_at(index);
    if (a.metric == Metric::sqeuclidean) {
#pragma unroll 1
      for (int s = 0; s < chunk.steps; ++s) step<true>(index, chunk, s);
    } else {
#pragma unroll 1
      for (int s = 0; s < chunk.steps; ++s) step<false>(index, chunk, s);
    }
    store_keys_and_maps(chunk);
  }

  // One attribute and one tile of keys.
  template <bool Difference>
  LEADNET_DEVICE void step(int index, const Chunk& chunk, int s) {
    const T* shared = shared_memory<T>();
    const auto staged = [&](int r) {
      return Lane::read(lane_slot(layout.rows(index) + r * L::kColumns));
    };
    const Lane scale = staged(kTileKeys + 2 * s), shift = staged(kTileKeys + 2 * s + 1);
    Lane scale_grad{}, shift_grad{};

    // Lanes 0 to 15 hash the warp's queries, and the next five its keys.
    uint32_t row_key = 0;
    if constexpr (Drops) {
      const int lane = lane_index();
      const int row = lane < kWarpQueries ? warp_query() + lane
                                          : chunk.key_tile * kTileKeys + lane - kWarpQueries;
      row_key = dropout_key(a, *a.dropout.seed, b, chunk.c + s, lane < kWarpQueries, row);
    }
    const auto factors = [&](int row) {
      Lane factor;
      const uint32_t key = Drops ? __shfl_sync(kAllLanes, row_key, row) : 0;
#pragma unroll
      for (int i = 0; i < L::kPerLane; ++i) {
        const uint32_t at = column + lane_index() * L::kPerLane + i;
        factor[i] = Drops ? a.dropout.factor(key, at, T(a.dropout.gain)) : T(1);
      }
      return factor;
    };
    const auto map = [&](const Lane& x, const Lane& factor) {
      Lane mapped;
#pragma unroll
      for (int i = 0; i < L::kPerLane; ++i) mapped[i] = (x[i] * scale[i] + shift[i]) * factor[i];
      return mapped;
    };
    const auto unmap = [&](const Lane& pull, const Lane& x, const Lane& factor, Lane& grad) {
#pragma unroll
      for (int i = 0; i < L::kPerLane; ++i) {
        const T g = pull[i] * factor[i];
        grad[i] += g * scale[i];
        scale_grad[i] += g * x[i];
        shift_grad[i] += g;
      }
    };

    Lane keys[kTileKeys], key_factors[kTileKeys], key_pulls[kTileKeys];
#pragma unroll
    for (int n = 0; n < kTileKeys; ++n) {
      key_factors[n] = factors(kWarpQueries + n);
      keys[n] = map(staged(n), key_factors[n]);
      const T multiple = warp_index() == 0 ? -shared[layout.radials(index) + s * kTileKeys + n] : 0;
#pragma unroll
      for (int i = 0; i < L::kPerLane; ++i)
        key_pulls[n][i] = Difference ? 0 : multiple * keys[n][i];
    }
    const T* records = shared + layout.records(index, warp_index()) + s * L::kWarpRecords;
#pragma unroll
    for (int pair = 0; pair < kWarpQueries; pair += 2) {
      // The branch also keeps the compiler from loading more records ahead than registers can hold.
      if ((Drops || pair % 4 == 0) && warp_query() + pair >= a.Q) break;
      const auto two = Pack<T, 2 * kRecord>::read(records + pair * kRecord);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int q = pair + half, record = half * kRecord;
        const Lane factor = factors(q), query = map(queries[q], factor);
        Lane pull;
#pragma unroll
        for (int i = 0; i < L::kPerLane; ++i) {
          pull[i] = Difference ? 0 : two[record + kTileKeys] * query[i];
#pragma unroll
          for (int n = 0; n < kTileKeys; ++n) {
            const T weight = two[record + n];
            pull[i] = accumulate_pull<Difference>(pull[i], weight, query[i], keys[n][i]);
            key_pulls[n][i] =
                accumulate_pull<Difference>(key_pulls[n][i], weight, keys[n][i], query[i]);
          }
        }
        unmap(pull, queries[q], factor, query_grads[q]);
      }
    }
    const auto exchange = [&](int r) {
      return lane_slot(layout.exchange(warp_index()) + r * L::kColumns);
    };
#pragma unroll
    for (int n = 0; n < kTileKeys; ++n) {
      Lane grad = chunk.c + s == first_attribute() ? Lane{} : Lane::read(exchange(n));
      unmap(key_pulls[n], staged(n), key_factors[n], grad);
      grad.write(exchange(n));
    }
    scale_grad.write(exchange(kTileKeys + 2 * s));
    shift_grad.write(exchange(kTileKeys + 2 * s + 1));
  }

  // Adds up the warps' sums: the keys' after their last attribute, and the chunk's maps'. A block
  // has one part of each map's gradient, to which its later tiles of keys add.
  LEADNET_DEVICE void store_keys_and_maps(const Chunk& chunk) const {
    const int first_row = chunk.c + chunk.steps == end_attribute() ? 0 : kTileKeys;
    const int64_t part = (int64_t{b} * p.query_slabs + query_slab) * p.key_splits + key_split;
    __syncthreads();
    each_pack(kTileKeys + 2 * chunk.steps - first_row, [&](int i, int slot) {
      const int r = first_row + i, map = r - kTileKeys, n = chunk.key_tile * kTileKeys + r;
      const View& parts = map < 0 ? p.key_parts : map % 2 == 0 ? p.scale_parts : p.shift_parts;
      if (!parts || (map < 0 && n >= a.N)) return;
      const Row row =
          map < 0 ? part_row(parts, n, query_slab)
                  : Row::at(parts.data, parts.dtype, (part * a.C + chunk.c + map / 2) * a.D);
      const bool adds = map >= 0 && chunk.key_tile > key_split * p.key_tiles;
      Pack<T> sum = adds ? row.load<T>(column + slot, int(a.D)) : Pack<T>{};
#pragma unroll 1
      for (int w = 0; w < layout.warps; ++w) {
        sum.merge(Pack<T>::read(shared_memory<T>() + layout.exchange(w) + r * L::kColumns + slot));
      }
      row.store(column + slot, int(a.D), sum);
    });
  }

  const Parameters& p;
  const AttributeArgs& a;
  const L layout;
  int column, attribute_split, key_split, query_slab, b;
  Lane queries[kWarpQueries], query_grads[kWarpQueries] = {};
};

template <class T, bool Drops>
__global__ void __launch_bounds__(kMaxWarps* kWarp, sizeof(T) == 4 ? 2 : 1)
    row_gradients(const __grid_constant__ Parameters p) {
  Block<T, Drops>(p).run();
}

template <class T>
void launch(Device& device, const AttributeArgs& a, const Pulls& pulls, Reductions& reductions) {
  using L = Layout<T>;
  const L layout{balanced(ceil_div(a.Q, kWarpQueries), kMaxWarps)};
  const bool mapped = rows_are_mapped(a);
  const int64_t key_tiles = ceil_div(a.N, kTileKeys);
  Parameters p{a, pulls};
  p.column_slabs = int(ceil_div(a.D, L::kColumns));
  p.query_slabs = int(ceil_div(a.Q, layout.warps * kWarpQueries));
  int64_t blocks = a.B * p.column_slabs * p.query_slabs;
  const auto splits_wanted = [&] { return ceil_div(2 * device.multiprocessors(), blocks); };
  p.attributes = mapped ? 1 : int(round_up(ceil_div(a.C, splits_wanted()), L::kSteps));
  p.attribute_splits = int(ceil_div(a.C, p.attributes));
  blocks *= p.attribute_splits;
  p.key_tiles = int(ceil_div(key_tiles, splits_wanted()));
  p.key_splits = int(ceil_div(key_tiles, p.key_tiles));
  blocks *= p.key_splits;

  const int64_t sharing_a_row = mapped ? 1 : p.attribute_splits;
  p.query_parts = reductions.parts(a.grad.query, a.accumulator, p.key_splits * sharing_a_row);
  p.key_parts = reductions.parts(a.grad.key, a.accumulator, p.query_slabs * sharing_a_row);
  const int64_t map_parts = a.B * p.query_slabs * p.key_splits;
  const auto parts_of_map = [&](const View& grad) {
    return p.key_tiles > 1 ? reductions.buffered_parts(grad, a.accumulator, map_parts)
                           : reductions.parts(grad, a.accumulator, map_parts);
  };
  p.scale_parts = parts_of_map(a.grad.scale);
  p.shift_parts = parts_of_map(a.grad.shift);
  device.launch(a.dropout.seed ? row_gradients<T, true> : row_gradients<T, false>, blocks,
                layout.warps * kWarp, layout.bytes(), p);
}

}  // namespace

void similarity_backward(Device& device, const AttributeArgs& a, const Pulls& pulls,
                         Reductions& reductions) {
  with_accumulator(a.accumulator,
                   [&](auto zero) { launch<decltype(zero)>(device, a, pulls, reductions); });
}

}  // namespace leadnet::cuda
