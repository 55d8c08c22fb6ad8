// Runs a CUDA launch on one CPU thread: a fiber per CUDA thread, one block at a time.
//
// Blocks and warps run in a shuffled order, and each warp runs as far as it can before the next,
// which is the schedule least kind to a missing barrier. ThreadSanitizer sees each fiber as a
// thread that is ordered against the others by barriers alone. This file is compiled without
// instrumentation, so that the scheduler's own state stays out of the sanitizers' sight.
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

// The smallest limits among the supported architectures, which are those of sm_75.
constexpr size_t kMaxThreads = 1024;
constexpr size_t kSharedByDefault = 48 * 1024;
constexpr size_t kSharedAfterOptIn = 64 * 1024;
constexpr size_t kSharedGuard = 64 * 1024;

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned char dynamic_shared[kSharedAfterOptIn + kSharedGuard];

namespace simulator {
namespace {

constexpr size_t kStackBytes = 256 * 1024;
constexpr size_t kPageBytes = 64 * 1024;
constexpr int kPoison = 0xff;  // NaN in every float type, -1 in every integer type

struct Copy {
  void* to;
  const void* from;
  size_t bytes, group;
};

struct Fiber {
  void* registers[5];  // for __builtin_setjmp: swapcontext would make a system call per switch
  const void* stack;
  size_t stack_bytes;
  void* tsan;
  Collective kind;
  unsigned mask;
  int source;
  uint64_t value, result;
  std::vector<Copy> copies;
  size_t committed;
  unsigned barriers;
};

struct Warp {
  unsigned runnable, waiting;
};

std::mutex launching;
std::mt19937_64 shuffler;
std::map<const void*, size_t> opted_in;
int multiprocessors = 132;
int64_t launches = 0;
const char* refusal = "";

Fiber host, fibers[kMaxThreads];
Fiber* current = &host;
size_t created = 0;
Warp warps[kMaxThreads / 32];
const std::function<void()>* body;
size_t shared_bytes, at_barrier, exited;

// Addresses that stand for orderings. Barriers alternate between two, or a thread that reached the
// next barrier early would pass its later writes on to those still leaving this one.
char block_start, block_end, barrier_order[2];

#ifdef SIMULATOR_TSAN
void release(void* order) { __tsan_release(order); }
void acquire(void* order) { __tsan_acquire(order); }
#else
void release(void*) {}
void acquire(void*) {}
#endif

[[noreturn]] void fault(const char* what) {
  std::fprintf(stderr, "CUDA simulator: %s (block %u, thread %u)\n", what, blockIdx.x, threadIdx.x);
  std::abort();
}

__attribute__((noinline)) void jump(Fiber& to, ucontext_t* first_entry) {
  if (first_entry) setcontext(first_entry);
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noinline)) void switch_to(Fiber& to, ucontext_t* first_entry = nullptr) {
  Fiber& from = *current;
  if (&from == &to) return;
  current = &to;
  if (&to != &host) threadIdx.x = &to - fibers;
#ifdef SIMULATOR_ASAN
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
#ifdef SIMULATOR_TSAN
  __tsan_switch_to_fiber(to.tsan, __tsan_switch_to_fiber_no_sync);
#endif
  if (!__builtin_setjmp(from.registers)) jump(to, first_entry);
#ifdef SIMULATOR_ASAN
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

// Gives way to the next lane of this warp that can run, or else to the scheduler.
void suspend() {
  const unsigned lane = threadIdx.x % 32;
  Warp& warp = warps[threadIdx.x / 32];
  warp.runnable &= ~(1u << lane);
  switch_to(warp.runnable ? *(current - lane + __builtin_ctz(warp.runnable)) : host);
}

void fiber_main() {
#ifdef SIMULATOR_ASAN
  __sanitizer_finish_switch_fiber(nullptr, &host.stack, &host.stack_bytes);
#endif
  switch_to(host);
  for (;;) {
    acquire(&block_start);
    (*body)();
    if (!current->copies.empty()) fault("a thread ended with a copy in flight");
    release(&block_end);
    ++exited;
    suspend();
  }
}

void create_fiber(Fiber& fiber) {
  auto* memory = static_cast<char*>(mmap(nullptr, kPageBytes + kStackBytes, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (memory == MAP_FAILED) fault("no memory for a stack");
  mprotect(memory, kPageBytes, PROT_NONE);
  fiber.stack = memory + kPageBytes;
  fiber.stack_bytes = kStackBytes;
#ifdef SIMULATOR_TSAN
  fiber.tsan = __tsan_create_fiber(0);
#endif
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {memory + kPageBytes, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  switch_to(fiber, &context);
}

void run_block() {
  const size_t threads = blockDim.x;
  std::vector<size_t> order((threads + 31) / 32);
  std::iota(order.begin(), order.end(), 0);
  std::memset(dynamic_shared, kPoison, shared_bytes);
  for (size_t thread = 0; thread < threads; ++thread) fibers[thread].barriers = 0;
  release(&block_start);
  for (exited = 0; exited < threads;) {
    at_barrier = 0;
    std::shuffle(order.begin(), order.end(), shuffler);
    for (const size_t index : order) {
      const size_t lanes = std::min<size_t>(32, threads - 32 * index);
      warps[index].runnable = ~0u >> (32 - lanes);
      switch_to(fibers[32 * index + shuffler() % lanes]);
      if (warps[index].waiting) fault("a lane named in a warp mask never arrived");
    }
    if (at_barrier && exited) fault("only some threads reached __syncthreads");
  }
  acquire(&block_end);
}

const char* refuse(const cudaLaunchConfig_t& config, const void* kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (block.y != 1 || block.z != 1) return "only one-dimensional blocks are simulated";
  if (block.x < 1 || block.x > kMaxThreads) return "a block must have 1 to 1024 threads";
  if (grid.x < 1 || grid.y < 1 || grid.z < 1) return "the grid is empty";
  if (grid.x > 0x7fffffff || grid.y > 65535 || grid.z > 65535) return "the grid is too large";
  if (config.dynamicSmemBytes > (opted_in.count(kernel) ? opted_in[kernel] : kSharedByDefault)) {
    return "too much shared memory";
  }
  return config.stream == current_stream() ? nullptr : "not launched on the current stream";
}

}  // namespace

cudaStream_t current_stream() { return reinterpret_cast<cudaStream_t>(&launching); }

cudaError_t opt_in(const void* kernel, int bytes) {
  const std::lock_guard lock(launching);
  if (static_cast<size_t>(bytes) > kSharedAfterOptIn) {
    refusal = "too much shared memory, even with the opt-in";
    return cudaErrorInvalidValue;
  }
  opted_in[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread) {
  const std::lock_guard lock(launching);
  if (const char* reason = refuse(config, kernel)) {
    refusal = reason;
    return cudaErrorInvalidConfiguration;
  }
  ++launches;
  body = &thread;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  threadIdx = {0, 0, 0};
  shared_bytes = config.dynamicSmemBytes;
#ifdef SIMULATOR_TSAN
  host.tsan = __tsan_get_current_fiber();
#endif
#ifdef SIMULATOR_ASAN
  // A new fiber reports the stack of whichever thread is launching; it may differ from the last.
  thread_local Fiber probe;
  if (!probe.stack) {
    create_fiber(probe);
    probe = host;
  }
  host.stack = probe.stack;
  host.stack_bytes = probe.stack_bytes;
#endif
  while (created < blockDim.x) create_fiber(fibers[created++]);

  unsigned char* guard = dynamic_shared + shared_bytes;
  std::memset(guard, kPoison, kSharedGuard);
#ifdef SIMULATOR_ASAN
  __asan_poison_memory_region(guard, kSharedGuard);
#endif
  std::vector<uint64_t> order(uint64_t{gridDim.x} * gridDim.y * gridDim.z);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  for (const uint64_t block : order) {
    blockIdx =
        dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
    run_block();
  }
#ifdef SIMULATOR_ASAN
  __asan_unpoison_memory_region(guard, kSharedGuard);
#endif
  if (guard[0] != kPoison || std::memcmp(guard, guard + 1, kSharedGuard - 1)) {
    fault("a write past the end of shared memory");
  }
  return cudaSuccess;
}

uint64_t collective(Collective kind, unsigned mask, uint64_t value, int source) {
  const unsigned lane = threadIdx.x % 32;
  Warp& warp = warps[threadIdx.x / 32];
  Fiber &self = *current, *lanes = current - lane;
  if (!(mask >> lane & 1)) fault("a lane is missing from its own warp mask");
  if (kind == Collective::kShuffle && !(mask >> source & 1)) {
    fault("a shuffle reads a lane outside its warp mask");
  }
  self.kind = kind;
  self.mask = mask;
  self.value = value;
  self.source = source;
  if (kind == Collective::kSyncWarp) release(&self.mask);
  warp.waiting |= 1u << lane;
  if ((warp.waiting & mask) != mask) {
    suspend();
  } else {
    unsigned votes = 0;
    for (int other = 0; other < 32; ++other) {
      if (!(mask >> other & 1)) continue;
      if (lanes[other].kind != kind || lanes[other].mask != mask) {
        fault("lanes disagree on a warp mask or operation");
      }
      votes |= unsigned(lanes[other].value & 1) << other;
      if (kind == Collective::kSyncWarp) acquire(&lanes[other].mask);
    }
    for (int other = 0; other < 32; ++other) {
      if (!(mask >> other & 1)) continue;
      lanes[other].result = kind == Collective::kShuffle ? lanes[lanes[other].source].value : votes;
      if (kind == Collective::kSyncWarp) release(&lanes[other].result);
    }
    warp.waiting &= ~mask;
    warp.runnable |= mask;
  }
  if (kind == Collective::kSyncWarp) acquire(&self.result);
  return self.result;
}

}  // namespace simulator

using namespace simulator;

void __syncthreads() {
  char* order = &barrier_order[current->barriers++ % 2];
  release(order);
  ++at_barrier;
  suspend();
  acquire(order);
}

void __pipeline_memcpy_async(void* shared, const void* global, size_t bytes) {
  const auto to = reinterpret_cast<uintptr_t>(shared), from = reinterpret_cast<uintptr_t>(global);
  const auto base = reinterpret_cast<uintptr_t>(dynamic_shared);
  if (bytes != 4 && bytes != 8 && bytes != 16) fault("a copy must be of 4, 8 or 16 bytes");
  if (to % bytes || from % bytes) fault("a misaligned copy");
  if (to < base || to + bytes > base + shared_bytes) fault("a copy outside shared memory");
  std::memset(shared, kPoison, bytes);
  current->copies.push_back({shared, global, bytes, current->committed});
}

void __pipeline_commit() { ++current->committed; }

void __pipeline_wait_prior(size_t groups_left_in_flight) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + groups_left_in_flight < current->committed; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

const char* cudaGetErrorString(cudaError_t) { return refusal; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = multiprocessors;
  return cudaSuccess;
}

// For the tests, through ctypes.
#pragma GCC visibility push(default)
extern "C" void simulator_reset(int multiprocessor_count, uint64_t seed) {
  multiprocessors = multiprocessor_count;
  shuffler.seed(seed);
}
extern "C" int64_t simulator_launches() { return launches; }
#pragma GCC visibility pop
