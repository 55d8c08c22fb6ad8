// Huge pages for large host buffers.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace leadnet {

// Faulting a fresh buffer in 4 KiB at a time costs more than most kernels spend on filling it.
// Like NumPy, ask for huge pages from 4 MiB on. It is a hint, so failure does not matter.
inline void prefer_huge_pages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (bytes < 2 * kPage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kPage - 1) & ~(kPage - 1), end = (start + bytes) & ~(kPage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace leadnet
