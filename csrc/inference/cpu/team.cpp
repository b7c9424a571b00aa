// One OpenMP region per replay, on the runtime that torch has loaded: a second pool would spin against torch's.
#include "cpu/team.h"

#include <omp.h>

#include <cstdlib>
#include <new>
#include <thread>

namespace fi {

// Phases, the stretches between barriers, use the two counts of each pair in turn, so the idle one can be cleared.
struct Team {
  struct Member {
    alignas(64) std::atomic<int64_t> claimed[2] = {};  // How much of this thread's share is claimed.
    alignas(64) std::atomic<unsigned> barriers{0};     // How many barriers it has reached.
  };
  std::vector<Member> members;
  alignas(64) std::atomic<int64_t> tickets[2] = {};
  alignas(64) std::atomic<bool> out_of_memory{false};
  void* shared = nullptr;
};

int64_t Context::ticket() { return team->tickets[phase & 1].fetch_add(1, std::memory_order_relaxed); }

Range Context::claim(int64_t count, int64_t max_size) {
  for (int step = 0; step < std::min(threads, 4); ++step) {
    const int owner = (thread + step) % threads;
    const Range owner_range = Context{owner, threads, team}.share(count);
    std::atomic<int64_t>& claimed = team->members[owner].claimed[phase & 1];
    const int64_t remaining = owner_range.end - owner_range.begin - claimed.load(std::memory_order_relaxed);
    if (remaining <= 0) continue;
    // Parts shrink, so that threads finish together.
    const int64_t size = std::clamp<int64_t>(remaining / 4, 1, max_size);
    const int64_t begin = owner_range.begin + claimed.fetch_add(size, std::memory_order_relaxed);
    if (begin < owner_range.end) return {begin, std::min(begin + size, owner_range.end)};
  }
  return {0, 0};
}

// libgomp's barrier makes a system call each time, and a decode step has hundreds of barriers. Here each thread writes
// only its own cache line, so the last one to arrive releases the others with one transfer between cores.
void Context::barrier() {
  const auto clear = [](std::atomic<int64_t>& count) {  // A store of the same value would still take the cache line.
    if (count.load(std::memory_order_relaxed)) count.store(0, std::memory_order_relaxed);
  };
  ++phase;
  clear(team->members[thread].claimed[phase & 1]);
  if (thread == 0) clear(team->tickets[phase & 1]);
  team->members[thread].barriers.store(phase, std::memory_order_release);
  for (int64_t spins = 0;; ++spins) {
    bool waits = false;
    for (int other = 0; other < threads; ++other)
      waits |= team->members[other].barriers.load(std::memory_order_acquire) == phase - 1;
    if (!waits) return;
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
  Team team{std::vector<Team::Member>(std::max(threads, 1))};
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
