// The gradient of the triplet loss, in three launches:
//   1. W[a, j], the pull weight of each distance, from the number of hinges that it is in;
//   2. pull[i] = Σ_j (W[i, j] + W[j, i]) (unit[j] - unit[i]), tiled like a matrix product;
//   3. back through the normalisation of each row.
#include "cuda/loss.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;  // rows, and columns, of the pulls

template <class T>
struct Tiles {
  static constexpr int kColumns = 16 * kPack<T>, kDepth = 8 * kPack<T>;
  static constexpr int kRows = kColumns;
  static constexpr int kThreads = kRows / kPerThread * (kColumns / kPerThread);

  alignas(16) T outgoing[kRows][kDepth];
  T incoming[kDepth][kRows];
  T others[kDepth][kColumns];
};

template <class T>
struct Parameters : LossParameters<T> {
  T *weights, *units, *inverse_norms, *pulls;  // [M][M], [M][D], [M], [splits][M][D]
  int64_t weight_pitch, unit_pitch;            // rows start on 16 bytes
  int splits, chunks_per_split;

  LEADNET_DEVICE T* weights_of(int m) const { return weights + m * weight_pitch; }
  LEADNET_DEVICE T* unit(int m) const { return units + m * unit_pitch; }
  LEADNET_DEVICE T* pull(int split, int m) const {
    return pulls + (split * this->a.pairs.M + m) * unit_pitch;
  }
};

template <class T>
LEADNET_DEVICE void write_unit_row(const Parameters<T>& p, void* warps) {
  const View& rows = p.a.pairs.rows;
  const auto element = [&](int d) { return rows.load<T>(rows.offset(0, blockIdx.x, d)); };
  T square = 0;
  for (int d = thread_index(); d < p.a.pairs.D; d += thread_count()) {
    const T x = element(d);
    square = accumulate_pair<false>(square, x, x);
  }
  const T inverse = inverse_norm(merge_block(square, warps));
  for (int d = thread_index(); d < p.a.pairs.D; d += thread_count()) {
    p.unit(blockIdx.x)[d] = element(d) * inverse;
  }
  if (thread_index() == 0) p.inverse_norms[blockIdx.x] = inverse;
}

// The anchor's row of W first holds counts: plus for a positive, minus for a negative.
template <class T>
__global__ void __launch_bounds__(kAnchorThreads, 1)
    pull_weights(const __grid_constant__ Parameters<T> p) {
  const Anchor<T> anchor = p.anchor();
  AnchorShared<T>& shared = anchor.shared();
  T* weights = p.weights_of(blockIdx.x);
  for (int j = thread_index(); j < anchor.columns; j += thread_count()) weights[j] = 0;
  write_unit_row(p, shared.warps);

  anchor.each_batch([&](int positives) {
    anchor.each_tile([&](const Negatives<T>& negatives) {
      int counts[kNegativesPerThread] = {};
      anchor.each_pair(positives, [&](int i, T to_positive) {
        counts[i] += p.window.holds(negatives.distance[i] - to_positive);
      });
#pragma unroll
      for (int i = 0; i < kNegativesPerThread; ++i) {
        if (counts[i] > 0) weights[negatives.first + i * thread_count()] -= T(counts[i]);
        shared.per_negative[thread_index() + i * thread_count()] = negatives.distance[i];
      }
      __syncthreads();
      const int packs = kNegativesPerThread * thread_count() / kPack<T>;
      fold(
          positives, packs, shared.warps,
          [&](int slot, Share share) {
            const T to_positive = shared.to_positive[slot];
            int count = 0;
            for (int k = share.first; k < packs; k += share.step) {
              const Pack<T> pack = Pack<T>::read(shared.per_negative + k * kPack<T>);
#pragma unroll
              for (const T to_negative : pack.at)
                count += p.window.holds(to_negative - to_positive);
            }
            return count;
          },
          [&](int slot, int count) { weights[shared.positive[slot]] += T(count); });
      __syncthreads();
    });
  });

  const int64_t hinges = *p.a.count;
  const T per_hinge = hinges > 0 ? p.a.loss.template load<T>(0) / T(hinges) : 0;
  for (int j = thread_index(); j < anchor.columns; j += thread_count()) {
    const T distance = anchor.distance(j);
    weights[j] = distance != distance
                     ? distance
                     : distance_pull_weight(p.a.pairs.distance, weights[j] * per_hinge, distance);
  }
}

template <class T>
__global__ void __launch_bounds__(Tiles<T>::kThreads, 1)
    pull_rows(const __grid_constant__ Parameters<T> p) {
  using Tile = Tiles<T>;
  using Four = Pack<T, kPerThread>;
  const int M = int(p.a.pairs.M), D = int(p.a.pairs.D);
  Coordinates block{blockIdx.x}, thread{threadIdx.x};
  const int first_column = block.next(parts_of(D, Tile::kColumns)) * Tile::kColumns;
  const int first_row = block.next(parts_of(M, Tile::kRows)) * Tile::kRows, split = int(block.rest);
  const int column = thread.next(Tile::kColumns / kPerThread) * kPerThread;
  const int row = int(thread.rest) * kPerThread;
  const int first_chunk = split * p.chunks_per_split;
  const auto inside = [&](int i) { return first_row + row + i < M && first_column + column < D; };

  // Rows of the workspaces are padded to whole Fours, and nothing reads the padding's results.
  Four own[kPerThread] = {}, pulls[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
    for (int d = 0; d < kPerThread; ++d) {
      const int at = first_column + column + d;
      if (inside(i) && at < D) own[i][d] = p.unit(first_row + row + i)[at];
    }
  }
  pipeline(
      least(p.chunks_per_split, parts_of(M, Tile::kDepth) - first_chunk),
      [&](Stager& stager, int chunk) {
        Tile& tile = shared_memory<Tile>()[chunk % 2];
        const int first = (first_chunk + chunk) * Tile::kDepth;
        const auto rows_of = [M](const T* matrix, int64_t pitch, int from) {
          return [=](int r) {
            return from + r < M ? Row::at(matrix, kDType<T>, (from + r) * pitch) : Row::constant();
          };
        };
        stager.fill<Tile::kDepth>(reinterpret_cast<T*>(tile.outgoing), Tile::kRows,
                                  rows_of(p.weights, p.weight_pitch, first_row), first, M);
        stager.fill<Tile::kRows>(reinterpret_cast<T*>(tile.incoming), Tile::kDepth,
                                 rows_of(p.weights, p.weight_pitch, first), first_row, M);
        stager.fill<Tile::kColumns>(reinterpret_cast<T*>(tile.others), Tile::kDepth,
                                    rows_of(p.units, p.unit_pitch, first), first_column, D);
      },
      [&](int chunk) {
        const Tile& tile = shared_memory<Tile>()[chunk % 2];
        Four sums[kPerThread] = {};
#pragma unroll 1
        for (int first = 0; first < Tile::kDepth; first += kPack<T>) {
          Pack<T> outgoing[kPerThread];
#pragma unroll
          for (int i = 0; i < kPerThread; ++i)
            outgoing[i] = Pack<T>::read(&tile.outgoing[row + i][first]);
#pragma unroll
          for (int j = 0; j < kPack<T>; ++j) {
            const Four incoming = Four::read(&tile.incoming[first + j][row]);
            const Four other = Four::read(&tile.others[first + j][column]);
#pragma unroll
            for (int i = 0; i < kPerThread; ++i) {
              const T weight = outgoing[i][j] + incoming[i];
#pragma unroll
              for (int d = 0; d < kPerThread; ++d) {
                sums[i][d] = accumulate_pull<true>(sums[i][d], weight, own[i][d], other[d]);
              }
            }
          }
        }
#pragma unroll
        for (int i = 0; i < kPerThread; ++i) pulls[i].merge(sums[i]);
      });
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (inside(i)) pulls[i].write(p.pull(split, first_row + row + i) + first_column + column);
  }
}

// A warp per row.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    unit_row_gradients(const __grid_constant__ Parameters<T> p) {
  const DistanceArgs& pairs = p.a.pairs;
  const int m = int(blockIdx.x) * warp_count() + warp_index();
  if (m >= pairs.M) return;
  const T inverse = p.inverse_norms[m];
  const T* unit = p.unit(m);
  T* pull = p.pull(0, m);
  T along_unit = 0, weights = 0;
  for (int d = lane_index(); d < pairs.D; d += kWarp) {
    T sum = 0;
    for (int split = 0; split < p.splits; ++split) sum += p.pull(split, m)[d];
    pull[d] = sum;
    along_unit += sum * unit[d];
  }
  if (inverse >= T(kLargestInverseNorm)) {  // only a floored row needs the sum of its weights
    for (int j = lane_index(); j < pairs.M; j += kWarp) {
      weights += p.weights_of(m)[j] + p.weights_of(j)[m];
    }
  }
  const T multiple =
      unit_row_multiple(pairs.distance, inverse, merge_lanes(weights), merge_lanes(along_unit));
  for (int d = lane_index(); d < pairs.D; d += kWarp) {
    p.a.grad_rows.store(m * pairs.D + d, inverse * (pull[d] + multiple * unit[d]));
  }
}

template <class T>
void launch(Device& device, const LossArgs& a) {
  using Tile = Tiles<T>;
  const int64_t M = narrow("the number of rows", a.pairs.M);
  const int64_t D = narrow("the width of a row", a.pairs.D);
  const int64_t tiles = ceil_div(M, Tile::kRows) * ceil_div(D, Tile::kColumns);
  const int64_t chunks = ceil_div(M, Tile::kDepth);
  Parameters<T> p{LossParameters<T>(a)};
  p.chunks_per_split = int(ceil_div(chunks, ceil_div(2 * device.multiprocessors(), tiles)));
  p.splits = int(ceil_div(chunks, p.chunks_per_split));
  p.weight_pitch = round_up(M, kPerThread);
  p.unit_pitch = round_up(D, kPerThread);
  p.weights = device.workspace<T>(M * p.weight_pitch);
  p.units = device.workspace<T>(M * p.unit_pitch);
  p.pulls = device.workspace<T>(p.splits * M * p.unit_pitch);
  p.inverse_norms = device.workspace<T>(M);
  device.launch(pull_weights<T>, M, anchor_threads(M), sizeof(AnchorShared<T>), p);
  device.launch(pull_rows<T>, tiles * p.splits, Tile::kThreads, 2 * sizeof(Tile), p);
  device.launch(unit_row_gradients<T>, ceil_div(M, kThreads / kWarp), kThreads, 0, p);
}

}  // namespace

void loss_backward(Device& device, const LossArgs& a) {
  with_accumulator(a.pairs.accumulator, [&](auto zero) { launch<decltype(zero)>(device, a); });
}

}  // namespace leadnet::cuda
