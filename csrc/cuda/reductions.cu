#include "cuda/reductions.h"
#include "cuda/rows.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 8;

// Adjacent threads take adjacent outputs, and the rest of the block shares out the parts.
template <class T>
LEADNET_DEVICE void reduce(const Reductions::Job& job, int64_t block) {
  const int rows = kThreads / job.columns, row = thread_index() / job.columns;
  const int64_t output = block * job.columns + thread_index() % job.columns;
  const bool inside = output < job.out.numel();
  T sum = 0;
  if (inside && job.length > 0) {
    const T* parts = static_cast<const T*>(job.parts) + output +
                     output / job.inner * (job.length - 1) * job.inner;
    for (int64_t first = row; first < job.length; first += kInFlight * rows) {
      T some = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t part = first + i * rows;
        some += part < job.length ? parts[part * job.inner] : T(0);
      }
      sum += some;
    }
  }
  T* sums = shared_memory<T>() + thread_index();
  for (int half = rows / 2; half > 0; half /= 2) {
    if (row >= half && row < 2 * half) *sums = sum;
    __syncthreads();
    if (row < half) sum += sums[half * job.columns];
  }
  if (row != 0 || !inside) return;
  if constexpr (std::is_integral_v<T>) {
    job.out.as<T>()[output] = sum;
  } else {
    job.out.store(output, sum);
  }
}

__global__ void __launch_bounds__(kThreads)
    reduce_parts(const __grid_constant__ Reductions::Jobs jobs) {
  int index = 0;
  while (blockIdx.x >= jobs.job[index].end_block) ++index;
  const Reductions::Job& job = jobs.job[index];
  const int64_t block = blockIdx.x - (index > 0 ? jobs.job[index - 1].end_block : 0);
  if (job.accumulator == DType::f32) {
    reduce<float>(job, block);
  } else if (job.accumulator == DType::f64) {
    reduce<double>(job, block);
  } else {
    reduce<int64_t>(job, block);
  }
}

}  // namespace

View Reductions::buffered_parts(const View& out, DType accumulator, int64_t length, int64_t outer) {
  if (!out) return out;
  const int64_t outputs = out.numel(), inner = outputs / outer;
  View parts = out;
  parts.dtype = accumulator;
  parts.data = device_.workspace<char>(outputs * length * bytes_of(accumulator));

  // Few outputs with many parts: give up columns for rows, down to one 32-byte sector.
  int columns = kThreads;
  while (columns > 1 && (columns > 8 || columns / 2 >= inner) &&
         length * columns > kInFlight * kThreads &&
         outputs < int64_t{4} * device_.multiprocessors() * columns) {
    columns /= 2;
  }
  blocks_ += ceil_div(outputs, columns);
  jobs_.job[count_++] = {parts.data, accumulator, out, length, inner, columns, blocks_};
  return parts;
}

void Reductions::run() const {
  device_.launch(reduce_parts, blocks_, kThreads, kThreads * sizeof(double), jobs_);
}

}  // namespace leadnet::cuda
