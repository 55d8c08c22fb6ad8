// One anchor's triplets, walked by one block without listing them: the skeleton of mining and of
// the loss.
//
// The block gathers the anchor's positives into shared memory, a batch at a time and in order.
// Each thread then holds a few negatives in registers and meets every positive of the batch.
#pragma once

#include "cuda/device.h"
#include "cuda/rows.cuh"

namespace leadnet::cuda {

constexpr int kAnchorThreads = 256;
constexpr int kNegativesPerThread = 4;
constexpr int kMostPositives = 2 * kAnchorThreads;

inline int anchor_threads(int64_t columns) {
  int threads = kWarp;
  while (threads < kAnchorThreads && threads * kNegativesPerThread < columns) threads *= 2;
  return threads;
}

template <class T>
struct AnchorShared {
  alignas(16) char warps[kFoldBytes];
  T to_positive[kMostPositives];
  int positive[kMostPositives];
  int64_t per_positive[kMostPositives];
  T per_negative[kNegativesPerThread * kAnchorThreads];
};

// A thread's negatives: columns first + i * thread_count().
template <class T>
struct Negatives {
  int first;
  bool present[kNegativesPerThread];
  T distance[kNegativesPerThread];  // NaN where not present
};

template <class T>
struct Anchor {
  Row distances;
  const RowLabels& refs;
  int columns;
  int64_t label;
  int own_column;  // -1 if the anchor is not among the references

  static LEADNET_DEVICE AnchorShared<T>& shared() { return *shared_memory<AnchorShared<T>>(); }

  LEADNET_DEVICE T distance(int column) const {
    return distances.view().template load<T>(distances.offset(column));
  }
  LEADNET_DEVICE bool is_negative(int column) const {
    return column < columns && refs(0, column) != label;
  }

  // Calls batch(count) with `count` positives in shared memory.
  template <class Batch>
  LEADNET_DEVICE void each_batch(Batch batch) const {
    int count = 0;
    for (int first = 0; first < columns; first += thread_count()) {
      const int column = first + thread_index();
      const bool positive = column < columns && column != own_column && refs(0, column) == label;
      const T to_positive = positive ? distance(column) : 0;
      const int slot = running_total(int{positive}, count, shared().warps);
      if (positive) {
        shared().positive[slot] = column;
        shared().to_positive[slot] = to_positive;
      }
      const bool last = first + thread_count() >= columns;
      if (count + thread_count() > kMostPositives || (last && count > 0)) {
        __syncthreads();
        batch(count);
        count = 0;
      }
    }
  }

  // Calls tile(negatives) in every thread until all columns have been seen.
  template <class Tile>
  LEADNET_DEVICE void each_tile(Tile tile) const {
    for (int first = 0; first < columns; first += kNegativesPerThread * thread_count()) {
      Negatives<T> negatives{first + thread_index()};
#pragma unroll
      for (int i = 0; i < kNegativesPerThread; ++i) {
        const int column = negatives.first + i * thread_count();
        const T to_column = column < columns ? distance(column) : 0;
        negatives.present[i] = is_negative(column);
        negatives.distance[i] = negatives.present[i] ? to_column : not_a_number<T>();
      }
      tile(negatives);
    }
  }

  // Calls visit(i, to_positive) for each of a thread's negatives and each positive of the batch.
  template <class Visit>
  static LEADNET_DEVICE void each_pair(int positives, Visit visit) {
#pragma unroll 2
    for (int p = 0; p < positives; ++p) {
      const T to_positive = shared().to_positive[p];
#pragma unroll
      for (int i = 0; i < kNegativesPerThread; ++i) visit(i, to_positive);
    }
  }
};

}  // namespace leadnet::cuda
