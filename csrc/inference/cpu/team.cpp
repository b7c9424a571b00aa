// One OpenMP region per replay, on the runtime that torch has loaded: a second pool would spin against torch's.
#include "cpu/team.h"

#include <omp.h>

#include <cstdlib>
#include <new>
#include <thread>

namespace fi {

struct Team {
  // How much of one thread's share is claimed. Phases use the two counts in turn, so the idle one can be cleared.
  struct alignas(64) Claimed {
    std::atomic<int64_t> count[2] = {};
  };
  std::vector<Claimed> claimed;
  alignas(64) std::atomic<int64_t> tickets{0};
  alignas(64) std::atomic<int> arrived{0};
  alignas(64) std::atomic<unsigned> phase{0};
  std::atomic<bool> out_of_memory{false};
  void* shared = nullptr;
};

int64_t Context::ticket() { return team->tickets.fetch_add(1, std::memory_order_relaxed); }

Range Context::claim(int64_t count, int64_t max_size) {
  for (int step = 0; step < std::min(threads, 4); ++step) {
    const int owner = (thread + step) % threads;
    const Range owner_range = Context{owner, threads, team}.share(count);
    std::atomic<int64_t>& claimed = team->claimed[owner].count[team->phase.load(std::memory_order_relaxed) & 1];
    const int64_t remaining = owner_range.end - owner_range.begin - claimed.load(std::memory_order_relaxed);
    if (remaining <= 0) continue;
    // Parts shrink, so that threads finish together.
    const int64_t size = std::clamp<int64_t>(remaining / 4, 1, max_size);
    const int64_t begin = owner_range.begin + claimed.fetch_add(size, std::memory_order_relaxed);
    if (begin < owner_range.end) return {begin, std::min(begin + size, owner_range.end)};
  }
  return {0, 0};
}

// libgomp's barrier makes a system call each time, and a decode step has hundreds of barriers.
void Context::barrier() {
  const unsigned phase = team->phase.load(std::memory_order_relaxed);
  team->claimed[thread].count[~phase & 1].store(0, std::memory_order_relaxed);
  if (team->arrived.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
    team->arrived.store(0, std::memory_order_relaxed);
    team->tickets.store(0, std::memory_order_relaxed);
    team->phase.store(phase + 1, std::memory_order_release);
    return;
  }
  for (int64_t spins = 0; team->phase.load(std::memory_order_acquire) == phase; ++spins) {
    if (spins > 500) std::this_thread::yield();  // The late thread may be waiting to run on this core.
    relax();
  }
}

namespace {

class Buffer {
 public:
  ~Buffer() { std::free(data_); }

  // The buffer is kept between calls so that its pages stay mapped, unless one huge input left it far too large.
  void* get(size_t bytes, Team& team) {
    if (!data_ || bytes > size_ || (size_ > (64u << 20) && bytes < size_ / 16)) {
      std::free(data_);
      size_ = size_t(round_up(int64_t(bytes) + 1, 64));
      data_ = std::aligned_alloc(64, size_);
      if (!data_) team.out_of_memory = true;
    }
    return data_;
  }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace

void* Context::scratch_bytes(size_t bytes) {
  thread_local Buffer buffer;
  return buffer.get(bytes, *team);
}

void* Context::shared_bytes(size_t bytes) {
  thread_local Buffer buffer;
  if (bytes > shared_size) {
    if (thread == 0) team->shared = buffer.get(bytes, *team);
    barrier();
    shared = team->shared;
    shared_size = bytes;
  }
  return shared;
}

void replay(const std::vector<Call>& calls, int threads, uintptr_t) {
  Team team{std::vector<Team::Claimed>(std::max(threads, 1))};
  const auto run_calls = [&](int thread, int size) {
    Context context{thread, size, &team};
    for (const Call& call : calls) {
      if (&call != calls.data()) context.barrier();
      call.kernel->run(call.params.data(), context);
    }
  };
  if (threads <= 1) {
    run_calls(0, 1);
  } else {
#pragma omp parallel num_threads(threads)
    run_calls(omp_get_thread_num(), omp_get_num_threads());
  }
  if (team.out_of_memory) throw std::bad_alloc();
}

}  // namespace fi
