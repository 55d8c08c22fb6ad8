// Moves rows of any dtype and stride between global memory, shared memory and registers.
//
// This is the only place where the kernels see an operand's dtype, so each is compiled once per
// accumulator type. Aligned rows move 16 bytes at a time; others, an element at a time.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/block.cuh"

namespace leadnet::cuda {

// Elements in 16 bytes.
template <class T>
constexpr int kPack = 16 / sizeof(T);

// Columns that a warp covers with one pack per lane.
template <class T>
constexpr int kSlab = kWarp * kPack<T>;

template <class T>
constexpr DType kDType = sizeof(T) == 8 ? DType::f64 : DType::f32;

// Elements that move in one instruction, or in several of 16 bytes.
template <class T, int kCount = kPack<T>>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Pack {
  T at[kCount];

  LEADNET_DEVICE T& operator[](int i) { return at[i]; }
  LEADNET_DEVICE const T& operator[](int i) const { return at[i]; }
  LEADNET_DEVICE void merge(const Pack& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] += other[i];
  }
  static LEADNET_DEVICE Pack filled(T value) {
    Pack pack;
#pragma unroll
    for (T& element : pack.at) element = value;
    return pack;
  }
  static LEADNET_DEVICE Pack read(const void* from) { return *static_cast<const Pack*>(from); }
  LEADNET_DEVICE void write(void* to) const { *static_cast<Pack*>(to) = *this; }
};

LEADNET_HD int bytes_of(DType dtype) {
  return dtype == DType::f32 ? 4 : dtype == DType::f16 || dtype == DType::bf16 ? 2 : 8;
}

// One row of a tensor, small enough to keep in a table. Without data, all its elements are 0 or 1.
struct alignas(16) Row {
  static constexpr unsigned kType = 7, kAligned = 8, kOne = 16, kStrideShift = 8;

  char* data;
  uint64_t facts;  // the DType, the two flags and the stride

  static LEADNET_DEVICE Row constant(bool one = false) { return {nullptr, one ? kOne : 0}; }
  static LEADNET_DEVICE Row at(const void* base, DType dtype, int64_t offset, int64_t stride = 1) {
    char* data = static_cast<char*>(const_cast<void*>(base)) + offset * bytes_of(dtype);
    const bool aligned = stride == 1 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
    return {data, uint64_t(stride) << kStrideShift | (aligned ? kAligned : 0) | unsigned(dtype)};
  }
  // The row of `view` that starts at `offset` and runs along `axis`.
  static LEADNET_DEVICE Row of(const View& view, int64_t offset, int axis) {
    return view ? at(view.data, view.dtype, offset, view.stride[axis]) : constant();
  }

  LEADNET_DEVICE DType dtype() const { return DType(unsigned(facts) & kType); }
  LEADNET_DEVICE View view() const { return {data, dtype()}; }
  LEADNET_DEVICE int64_t offset(int column) const {
    return column * int64_t(facts >> kStrideShift);
  }
  // Whether the row is contiguous, starts on 16 bytes and has this type.
  LEADNET_DEVICE bool packs(DType dtype) const {
    return (unsigned(facts) & (kType | kAligned)) == (unsigned(dtype) | kAligned);
  }
  LEADNET_DEVICE bool packs_halves() const { return packs(DType::f16) || packs(DType::bf16); }

  // Columns from `column`, a multiple of the pack's size; zeros from `end` on.
  template <class T>
  LEADNET_DEVICE Pack<T> load(int column, int end) const {
    Pack<T> pack{};
    const bool whole = column + kPack<T> <= end;
    if (whole && packs(kDType<T>)) return Pack<T>::read(data + column * sizeof(T));
    if (whole && packs_halves())
      return widen<T>(Pack<uint16_t, kPack<T>>::read(data + column * size_t{2}));
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      if (column + i < end) pack[i] = view().template load<T>(offset(column + i));
    }
    return pack;
  }

  template <class T>
  LEADNET_DEVICE void store(int column, int end, const Pack<T>& pack) const {
    const bool whole = column + kPack<T> <= end;
    if (whole && packs(kDType<T>)) return pack.write(data + column * sizeof(T));
    if (whole && packs_halves()) {
      Pack<uint16_t, kPack<T>> bits;
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) {
        bits[i] = dtype() == DType::f16 ? Half(float(pack[i])).bits : BFloat16(float(pack[i])).bits;
      }
      return bits.write(data + column * size_t{2});
    }
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      if (column + i < end) view().store(offset(column + i), pack[i]);
    }
  }

  template <class T, int kCount>
  LEADNET_DEVICE Pack<T, kCount> widen(const Pack<uint16_t, kCount>& bits) const {
    Pack<T, kCount> pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pack[i] = dtype() == DType::f16 ? float(bit_cast<Half>(bits[i]))
                                      : float(bit_cast<BFloat16>(bits[i]));
    }
    return pack;
  }
};

// Fills tiles in shared memory with asynchronous copies. Half-precision data lands raw, and the
// thread that asked for it widens it in place on a second visit to the same tiles.
class Stager {
 public:
  // Fills tile[piece][row][kWidth] with the columns from `first` of row_of(row); zeros from `end`.
  template <int kWidth, class T, class RowOf>
  LEADNET_DEVICE void fill(T* tile, int rows, RowOf row_of, int first, int end, int pieces = 1) {
    constexpr int kSlots = kWidth / kPack<T>;
    static_assert(kWarp % kSlots == 0);
    const int slot = thread_index() % kSlots * kPack<T>;
#pragma unroll 1
    for (int r = thread_index() / kSlots; r < rows; r += thread_count() / kSlots) {
      const Row row = row_of(r);
      T* to = tile + r * kWidth + slot;
      int column = first + slot;
      const int last = first + pieces * kWidth;
      if (row.packs(kDType<T>)) {
        const int whole = least(last, end - kPack<T> + 1);
        const T* from = reinterpret_cast<const T*>(row.data) + column;
#pragma unroll 1
        for (; column < whole; column += kWidth, from += kWidth, to += rows * kWidth) {
          if (!widening_) __pipeline_memcpy_async(to, from, 16);
        }
      }
#pragma unroll 1
      for (; column < last; column += kWidth, to += rows * kWidth) fill_pack(to, row, column, end);
    }
  }

  LEADNET_DEVICE bool starting() const { return !widening_; }

  // `load` calls fill on this Stager.
  template <class Load>
  LEADNET_DEVICE void start(Load load) {
    widening_ = raw_ = false;
    load();
    __pipeline_commit();
  }
  // Ends with a barrier, after which all threads may read the tiles.
  template <class Load>
  LEADNET_DEVICE void finish(Load load) {
    __pipeline_wait_prior(0);
    widening_ = true;
    if (raw_) load();
    __syncthreads();
  }

 private:
  // A pack that needs more than a plain copy.
  template <class T>
  LEADNET_DEVICE void fill_pack(T* to, const Row& row, int column, int end) {
    if (sizeof(T) == 4 && row.packs_halves() && column / 8 * 8 + 8 <= end) {
      if (column % 8 != 0) return;  // the neighbour's 16 bytes cover this pack too
      if (widening_) return row.widen<T>(Pack<uint16_t>::read(to)).write(to);
      __pipeline_memcpy_async(to, row.data + column * size_t{2}, 16);
      raw_ = true;
      return;
    }
    if (widening_) return;
    if (!row.data || column >= end) return Pack<T>::filled(row.facts & Row::kOne ? 1 : 0).write(to);
#pragma unroll 1
    for (int i = 0; i < kPack<T>; ++i) {
      const int64_t at = row.offset(column + i);
      if (column + i >= end) {
        to[i] = 0;
      } else if (row.dtype() == kDType<T>) {
        __pipeline_memcpy_async(to + i, row.data + at * sizeof(T), sizeof(T));
      } else {
        to[i] = row.view().template load<T>(at);
      }
    }
  }

  bool widening_ = false, raw_ = false;
};

// Runs load(stager), waits for its copies and ends with a barrier.
template <class Load>
LEADNET_DEVICE void stage(Load load) {
  Stager stager;
  stager.start([&] { load(stager); });
  stager.finish([&] { load(stager); });
}

// Runs use(chunk) while load(stager, chunk + 1) is in flight. Both keep chunk k in buffer k % 2.
// Ends with a barrier.
template <class Load, class Use>
LEADNET_DEVICE void pipeline(int chunks, Load load, Use use) {
  Stager stager;
#pragma unroll 1
  for (int chunk = -1; chunk < chunks; ++chunk) {
    if (chunk >= 0) stager.finish([&] { load(stager, chunk); });
    if (chunk + 1 < chunks) stager.start([&] { load(stager, chunk + 1); });
    if (chunk >= 0) use(chunk);
  }
  __syncthreads();
}

}  // namespace leadnet::cuda
