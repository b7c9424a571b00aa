// Every thread of the team enters every kernel, and a barrier follows each. Kernels hold no pragmas and never throw.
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

// For each turn of a loop that waits for another core.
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
  void* shared = nullptr;
  size_t shared_size = 0;

  // This thread's contiguous part of [0, count).
  Range share(int64_t count) const { return {count * thread / threads, count * (thread + 1) / threads}; }

  // 0, 1, 2, ... each given to one thread, for work of uneven cost. The count restarts at every barrier.
  int64_t ticket();

  // The next part of [0, count), at most `most` long and empty when all is taken. It comes from this thread's own
  // share, and then from its neighbours': cores differ in speed, by design or because they are shared. One
  // sequence of claims is allowed between two barriers.
  Range claim(int64_t count, int64_t most);

  void barrier();

  // Private to the thread, aligned to 64 bytes, and valid until it asks again. If memory has run out the result
  // is null: the kernel then skips its work, but not its barriers, and the replay raises MemoryError.
  template <class T>
  T* scratch(int64_t count) { return static_cast<T*>(scratch_bytes(size_t(count) * sizeof(T))); }
  void* scratch_bytes(size_t bytes);

  // One block for the whole team, on the same terms. Every thread must ask for the same size: growing is a barrier.
  void* shared_bytes(size_t bytes);
};

}  // namespace fi
