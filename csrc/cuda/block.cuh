// How the threads of a block share work and combine results, always in a fixed order.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "math/view.h"

extern __shared__ __align__(16) unsigned char dynamic_shared[];

#define LEADNET_DEVICE __device__ __forceinline__

namespace leadnet::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

template <class T>
LEADNET_DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(dynamic_shared);
}

LEADNET_DEVICE int thread_index() { return int(threadIdx.x); }
LEADNET_DEVICE int thread_count() { return int(blockDim.x); }
LEADNET_DEVICE int lane_index() { return int(threadIdx.x % kWarp); }
LEADNET_DEVICE int warp_index() { return int(threadIdx.x / kWarp); }
LEADNET_DEVICE int warp_count() { return int(blockDim.x / kWarp); }

LEADNET_HD int least(int a, int b) { return a < b ? a : b; }
LEADNET_HD int parts_of(int total, int size) { return (total + size - 1) / size; }

// Splits a flat index into coordinates, the fastest first.
struct Coordinates {
  unsigned rest;

  LEADNET_DEVICE int next(int extent) {
    const unsigned coordinate = rest % unsigned(extent);
    rest /= unsigned(extent);
    return int(coordinate);
  }
};

// Removes the lowest set bit and returns its position.
LEADNET_DEVICE int pop_lowest(unsigned& bits) {
  const int position = __ffs(int(bits)) - 1;
  bits &= bits - 1;
  return position;
}

// A State is a number, which adds, or a struct with merge().
template <class State>
LEADNET_DEVICE void merge(State& state, const State& other) {
  if constexpr (std::is_arithmetic_v<State>) {
    state += other;
  } else {
    state.merge(other);
  }
}

template <class State>
LEADNET_DEVICE State shuffle_xor(const State& state, int lane_mask) {
  struct Words {
    unsigned word[sizeof(State) / 4];
  } words = bit_cast<Words>(state);
#pragma unroll
  for (unsigned& word : words.word) word = __shfl_xor_sync(kAllLanes, word, lane_mask);
  return bit_cast<State>(words);
}

// Merges the lanes of a warp that differ only in the bits from `first` up to `lanes`.
template <class State>
LEADNET_DEVICE State merge_lanes(State state, int lanes = kWarp, int first = 1) {
  for (int bit = first; bit < lanes; bit *= 2) merge(state, shuffle_xor(state, bit));
  return state;
}

// One thread's part of a loop: for (i = first; i < length; i += step).
struct Share {
  int first, step;
};

// How many adjacent threads, a power of two, take each of `count` loops of `length` items.
LEADNET_DEVICE int team_size(int count, int length, int most) {
  int team = 1;
  while (2 * team <= most && team < length && count <= thread_count() / (2 * team)) team *= 2;
  return team;
}

// Runs `count` loops of `length` items on all threads: part(loop, share).
template <class Part>
LEADNET_DEVICE void spread(int count, int length, Part part) {
  const int team = team_size(count, length, thread_count());
  for (int i = thread_index() / team; i < count; i += thread_count() / team) {
    part(i, Share{thread_index() % team, team});
  }
}

// Shared memory that lets a fold put several warps on one loop.
constexpr int kFoldBytes = 32 * 16;

// Like spread, but merges the States that `part` returns and calls finish(loop, state) once per
// loop. Every thread must call it. `across_warps` is null, or kFoldBytes in a block whose size is a
// power of two.
template <class Part, class Finish>
LEADNET_DEVICE void fold(int count, int length, void* across_warps, Part part, Finish finish) {
  using State = decltype(part(0, Share{}));
  static_assert(sizeof(State) * 32 <= kFoldBytes);
  const int team = team_size(count, length, across_warps ? thread_count() : kWarp);
  const int member = thread_index() % team;
  for (int first = 0; first < count; first += thread_count() / team) {
    const int i = first + thread_index() / team;
    State state =
        merge_lanes(i < count ? part(i, Share{member, team}) : State{}, least(team, kWarp));
    if (team > kWarp) {
      State* warps = static_cast<State*>(across_warps) + warp_index();
      if (lane_index() == 0) *warps = state;
      __syncthreads();
      for (int w = 1; member == 0 && w < team / kWarp; ++w) merge(state, warps[w]);
      __syncthreads();
    }
    if (member == 0 && i < count) finish(i, state);
  }
}

// The merge of every thread's State, for all of them. `warps` is kFoldBytes of shared memory.
template <class State>
LEADNET_DEVICE State merge_block(State state, void* warps) {
  State* totals = static_cast<State*>(warps);
  state = merge_lanes(state);
  if (lane_index() == 0) totals[warp_index()] = state;
  __syncthreads();
  state = totals[0];
  for (int w = 1; w < warp_count(); ++w) merge(state, totals[w]);
  __syncthreads();
  return state;
}

// Merges each lane's State over teams of `team` adjacent warps, for the first warp of each team.
// `states` is shared memory for one State per thread, which nothing else may be reading.
template <class State>
LEADNET_DEVICE State merge_warps(State state, int team, State* states) {
  if (team == 1) return state;
  states += thread_index();
  *states = state;
  __syncthreads();
  for (int w = 1; warp_index() % team == 0 && w < team; ++w) merge(state, states[w * kWarp]);
  return state;
}

// Adds every thread's value to `total`, and returns the total as it stood before this thread's.
template <class Integer>
LEADNET_DEVICE Integer running_total(Integer value, Integer& total, void* warps) {
  Integer* totals = static_cast<Integer*>(warps);
  Integer before = 0, sum = value;
  for (int bit = 1; bit < kWarp; bit *= 2) {
    const Integer other = shuffle_xor(sum, bit);
    if (lane_index() & bit) before += other;
    sum += other;
  }
  if (lane_index() == 0) totals[warp_index()] = sum;
  __syncthreads();
  for (int w = 0; w < warp_count(); ++w) {
    if (w == warp_index()) before += total;
    total += totals[w];
  }
  __syncthreads();
  return before;
}

}  // namespace leadnet::cuda
