// Mining fused with pooling. Lanes own hidden units, so nothing is summed across lanes.
//
// Every sum belongs to an "own" row, which plays one role. It meets a "middle" row from the other
// side of the labelling; the lanes test 32 "inner" rows against the pair at once, and the warp adds
// up those that a ballot accepts.
//
//   own        middle     inner
//   anchor     negative   positive    the forward, and the anchors' gradient
//   positive   negative   anchor
//   negative   anchor     positive
//
// The three gradients take a sweep each, so that every sum has a single writer.
#include "cuda/kernels.h"
#include "cuda/reductions.h"
#include "cuda/rows.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

enum Role { kAnchor, kPositive, kNegative };

struct Parameters {
  PoolArgs a;
  int slabs, row_tiles;  // of hidden units; of own rows
  int own_rows, team;    // per block; warps per own row
  View pooled_parts, count_parts;
  Role roles[3];
  int role_count;

  LEADNET_HD int tile_rows() const { return least(int(a.pairs.M), kWarp); }
  size_t shared_bytes() const {
    return std::max(own_rows + 2 * tile_rows(), kWarps) * kWarp * size_t{16};
  }
};

// The label of one row for each lane.
struct LaneRows {
  int first;
  int64_t label;
  bool kept;
};

template <class T>
class Sweep {
 public:
  LEADNET_DEVICE Sweep(const Parameters& p, Role role, int b, int slab, int row_tile)
      : p(p),
        a(p.a),
        role(role),
        b(b),
        M(int(a.pairs.M)),
        first_column(slab * kSlab<T>),
        first_own(row_tile * p.own_rows) {}

  LEADNET_DEVICE int column() const { return first_column + lane_index() * kPack<T>; }
  LEADNET_DEVICE int own_count() const { return least(p.own_rows, M - first_own); }

  // Whether the episode's results are NaN: a row is not finite, or a label is in no group.
  LEADNET_DEVICE bool spoiled() const {
    bool bad = false;
    for (int m = lane_index(); m < M; m += kWarp) {
      bad |= with_distances([&](const auto* d) { return d[at(m, m)] != d[at(m, m)]; });
      if (a.one_vs_rest && a.pairs.labels.kept(b, m)) {
        bad |= uint64_t(a.pairs.labels(b, m)) >= uint64_t(a.G);
      }
    }
    return __ballot_sync(kAllLanes, bad);
  }

  // Stages each tile of middle rows with each tile of inner rows, and calls use(middle, inner).
  template <class Use>
  LEADNET_DEVICE void each_tile_pair(Use use) const {
    const int tiles = parts_of(M, kWarp), rows = p.tile_rows();
#pragma unroll 1
    for (int middle = 0; middle < tiles; ++middle) {
      const LaneRows middles = lane_rows(middle * kWarp);
#pragma unroll 1
      for (int inner = 0; inner < tiles; ++inner) {
        const LaneRows inners = lane_rows(inner * kWarp);
        // Shared memory holds the inner, middle and own rows, in the order of how often they
        // change.
        const int changed = inner > 0 ? rows : middle > 0 ? 2 * rows : 2 * rows + p.own_rows;
        const auto row_of = [&](int r) {
          const bool is_inner = r < rows, is_own = r >= 2 * rows;
          const Role of = is_own     ? role
                          : is_inner ? (role == kPositive ? kAnchor : kPositive)
                                     : (role == kNegative ? kAnchor : kNegative);
          const int m = r + (is_own     ? first_own - 2 * rows
                             : is_inner ? inners.first
                                        : middles.first - rows);
          return m < M ? Row::of(a.tables[of], a.tables[of].offset(b, m), 2) : Row::constant();
        };
        stage([&](Stager& stager) {
          stager.fill<kSlab<T>>(shared_memory<T>(), changed, row_of, first_column, int(a.H));
        });
        use(middles, inners);
        __syncthreads();
      }
    }
  }

  // Calls visit(anchor + positive + negative) for this warp's triplets of own row r in a group and
  // a pair of tiles. Returns their number.
  template <class Visit>
  LEADNET_DEVICE int each_triplet(int r, int group, const LaneRows& middles, const LaneRows& inners,
                                  Visit visit) const {
    const int own = first_own + r, inner = inners.first + lane_index();
    if (!a.pairs.labels.kept(b, own)) return 0;
    const auto side = [&](int64_t label) {
      return a.one_vs_rest ? int64_t{label == group} : label;
    };
    const int64_t own_side = side(a.pairs.labels(b, own));
    const bool mine = (lane_index() & (p.team - 1)) == (warp_index() & (p.team - 1));
    unsigned pending =
        __ballot_sync(kAllLanes, mine && middles.kept && side(middles.label) != own_side);
    // Under one_vs_rest there are only two sides, so a negative's anchors all share one.
    const bool by_pair = role == kNegative && !a.one_vs_rest;
    const bool candidate =
        inners.kept && inner != own && (side(inners.label) == own_side) != (role == kNegative);
    if (!__ballot_sync(kAllLanes, candidate)) return 0;

    int count = 0;
    while (pending) {
      const int slot = pop_lowest(pending), middle = middles.first + slot;
      bool mined = candidate && inner != middle;
      if (by_pair) mined &= __shfl_sync(kAllLanes, middles.label, slot) == inners.label;
      // The matrix is symmetric, which lets adjacent lanes read adjacent distances in every role.
      const int64_t to_positive = at(role == kNegative ? middle : own, inner);
      const int64_t to_negative = at(middle, role == kPositive ? inner : own);
      mined = mined && with_distances([&](const auto* d) {
                using E = std::remove_cvref_t<decltype(*d)>;
                return Window<E>::of(Kind::semihard, E(a.margin))
                    .holds(d[to_negative] - d[to_positive]);
              });
      unsigned accepted = __ballot_sync(kAllLanes, mined);
      if (!accepted) continue;
      count += __popc(accepted);
      const int own_row = 2 * p.tile_rows() + r, middle_row = p.tile_rows() + slot;
      const Pack<T> partner = staged(role == kNegative ? middle_row : own_row);
      const Pack<T> negative = staged(role == kNegative ? own_row : middle_row);
      do {
        const Pack<T> other = staged(pop_lowest(accepted));
#pragma unroll
        for (int i = 0; i < kPack<T>; ++i) visit(i, (partner[i] + other[i]) + negative[i]);
      } while (accepted);
    }
    return count;
  }

 private:
  LEADNET_DEVICE Pack<T> staged(int row) const {
    return shared_memory<Pack<T>>()[row * kWarp + lane_index()];
  }
  LEADNET_DEVICE int64_t at(int row, int column) const { return int64_t{row} * M + column; }

  // The distances keep the embeddings' precision, which may differ from the tables'.
  template <class F>
  LEADNET_DEVICE bool with_distances(F f) const {
    const int64_t episode = b * at(M, 0);
    return a.pairs.accumulator == DType::f64
               ? f(static_cast<const double*>(a.pairs.distances) + episode)
               : f(static_cast<const float*>(a.pairs.distances) + episode);
  }

  LEADNET_DEVICE LaneRows lane_rows(int first) const {
    const int m = first + lane_index();
    return {first, m < M ? a.pairs.labels(b, m) : 0, m < M && a.pairs.labels.kept(b, m)};
  }

  const Parameters& p;
  const PoolArgs& a;
  const Role role;
  const int b, M, first_column, first_own;
};

// A block sums one group's triplets over a tile of anchors.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 2)
    pool(const __grid_constant__ Parameters p) {
  Coordinates place{blockIdx.x};
  const int tile = place.next(p.row_tiles), group = place.next(int(p.a.G));
  const int slab = place.next(p.slabs), b = int(place.rest);
  const Sweep<T> sweep(p, kAnchor, b, slab, tile);
  Pack<T> total{};
  int64_t count = 0;
  if (sweep.spoiled()) {
    total = Pack<T>::filled(not_a_number<T>());
  } else {
    sweep.each_tile_pair([&](const LaneRows& middles, const LaneRows& inners) {
      for (int r = warp_index() / p.team; r < sweep.own_count(); r += kWarps / p.team) {
        Pack<T> sum{};
        count +=
            sweep.each_triplet(r, group, middles, inners, [&](int i, T x) { sum[i] += relu(x); });
        total.merge(sum);
      }
    });
  }
  const int64_t pooled = b * p.a.G + group, part = tile * p.a.pairs.B * p.a.G + pooled;
  if (slab == 0) {
    count = merge_block(lane_index() == 0 ? count : 0, shared_memory<char>());
    if (thread_index() == 0) p.count_parts.as<int64_t>()[part] = count;
  }
  total = merge_warps(total, kWarps, shared_memory<Pack<T>>());
  if (warp_index() != 0) return;
  Row::of(p.pooled_parts, part * p.a.H, 2).store(sweep.column(), int(p.a.H), total);
}

// A team of warps counts, per group and hidden unit, the triplets in which one row is active.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 2)
    unpool(const __grid_constant__ Parameters p) {
  const PoolArgs& a = p.a;
  Coordinates place{blockIdx.x};
  const int tile = place.next(p.row_tiles);
  const Role role = p.roles[place.next(p.role_count)];
  const int slab = place.next(p.slabs), b = int(place.rest), r = warp_index() / p.team;
  const Sweep<T> sweep(p, role, b, slab, tile);
  Pack<T> total{};
  if (sweep.spoiled()) {
    total = Pack<T>::filled(not_a_number<T>());
  } else {
    sweep.each_tile_pair([&](const LaneRows& middles, const LaneRows& inners) {
      for (int group = 0; r < sweep.own_count() && group < a.G; ++group) {
        Pack<T> active{};
        const auto visit = [&](int i, T x) { active[i] += relu_gradient(x, T(1)); };
        if (sweep.each_triplet(r, group, middles, inners, visit) == 0) continue;
        const Pack<T> grad =
            Row::of(a.pooled, a.pooled.offset(b, group), 2).load<T>(sweep.column(), int(a.H));
#pragma unroll
        for (int i = 0; i < kPack<T>; ++i) total[i] += active[i] > 0 ? active[i] * grad[i] : 0;
      }
    });
  }
  total = merge_warps(total, p.team, shared_memory<Pack<T>>());
  if (warp_index() % p.team != 0 || r >= sweep.own_count()) return;
  const View& grad = a.grad_tables[role];
  Row::of(grad, grad.offset(b, tile * p.own_rows + r), 2).store(sweep.column(), int(a.H), total);
}

// Takes fewer own rows per block, and more warps per row, until the chip is full.
template <class T>
int64_t plan_blocks(const Device& device, Parameters& p, int64_t sweeps, int most_rows) {
  const int M = narrow("the number of rows", p.a.pairs.M);
  p.slabs = std::max(parts_of(narrow("the width of a row", p.a.H), kSlab<T>), 1);
  const int64_t per_tile = p.a.pairs.B * sweeps * p.slabs;
  int rows = most_rows;
  while (rows > 1 && per_tile * parts_of(M, rows) < 4 * device.multiprocessors()) rows /= 2;
  p.team = std::max(kWarps / rows, 1);
  p.own_rows = std::clamp(M, 1, rows);
  p.row_tiles = parts_of(M, p.own_rows);
  return per_tile * p.row_tiles;
}

}  // namespace

void pool_forward(Device& device, const PoolArgs& a) {
  if (a.pairs.B == 0) return;
  unit_distances(device, a.pairs);
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    Parameters p{a};
    const int64_t blocks = plan_blocks<T>(device, p, a.G, kWarp);
    Reductions reductions(device);
    p.pooled_parts = reductions.parts(a.pooled, a.accumulator, p.row_tiles);
    p.count_parts = reductions.parts(View{a.count, DType::i64, {a.pairs.B, a.G, 1, 1}}, DType::i64,
                                     p.row_tiles);
    device.launch(pool<T>, blocks, kThreads, p.shared_bytes(), p);
    reductions.run();
  });
}

void pool_backward(Device& device, const PoolArgs& a) {
  Parameters p{a};
  for (const Role role : {kAnchor, kPositive, kNegative}) {
    if (a.grad_tables[role]) p.roles[p.role_count++] = role;
  }
  with_accumulator(a.accumulator, [&](auto zero) {
    using T = decltype(zero);
    const int64_t blocks = plan_blocks<T>(device, p, p.role_count, kWarps);
    device.launch(unpool<T>, blocks, kThreads, p.shared_bytes(), p);
  });
}

}  // namespace leadnet::cuda
