// Asynchronous copies to shared memory. The destination is poisoned when the copy is issued and
// filled only when its thread waits for it, so reading too early or issuing too soon shows.
#pragma once

#include <cstddef>

void __pipeline_memcpy_async(void* shared, const void* global, size_t size_and_align);
void __pipeline_commit();
void __pipeline_wait_prior(size_t groups_left_in_flight);
