// The thread team of one replay. Every thread enters every kernel, and a barrier follows each kernel. Kernels contain
// no OpenMP pragmas and never throw.
#pragma once

#include <algorithm>
#include <atomic>

#include "kernel.h"

namespace fi {

struct Team;

struct Range {
  int64_t begin, end;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
// Returns the size of the fewest equal parts, each at most `limit`, that cover `total`.
constexpr int64_t even_part(int64_t total, int64_t limit) { return ceil_div(total, ceil_div(total, limit)); }

// The CPU's pause hint, for each iteration of a spin-wait loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct Context {
  int thread, threads;
  Team* team;
  unsigned phase = 0;  // The number of barriers passed.
  void* shared = nullptr;
  size_t shared_size = 0;

  // Static scheduling: returns this thread's contiguous part of [0, count).
  Range share(int64_t count) const { return {count * thread / threads, count * (thread + 1) / threads}; }

  // Dynamic scheduling, for work of uneven cost: returns 0, 1, 2, ..., each to one thread. Every barrier resets it.
  int64_t ticket();

  // Work stealing: returns the next part of [0, count), at most `max_size` long and empty when all is taken. It comes
  // from this thread's share first, and then from its neighbours': cores differ in speed, by design or because they are
  // shared. Only one sequence of claims is allowed between two barriers.
  Range claim(int64_t count, int64_t max_size);

  void barrier();

  // Returns thread-private memory, aligned to 64 bytes and valid until the thread's next request. If memory has run out
  // the result is null: the kernel then skips its work, but not its barriers, and the replay raises MemoryError.
  template <class T>
  T* scratch(int64_t count) { return static_cast<T*>(scratch_bytes(size_t(count) * sizeof(T))); }
  void* scratch_bytes(size_t bytes);

  // Like `scratch_bytes`, but one block for the whole team. Every thread must ask for the same size, since growing the
  // block runs a barrier.
  void* shared_bytes(size_t bytes);
};

}  // namespace fi
