// One round of a collective: each rank fills its own slot, waits for the others, and reads their slots. Double
// buffering saves a second barrier: a rank that has published round n + 1 has finished reading round n.
#pragma once

#include <fcntl.h>

#include <chrono>
#include <thread>

#include "cpu/team.h"
#include "params/collective.h"

namespace fi {

class Exchange {
 public:
  // `size` is in bytes, and the same on every rank. A small collective runs on one thread, to avoid the team's
  // barriers.
  Exchange(const CollectiveParams& params, Context& context, int64_t size)
      : p_(params), context_(context), size_(size), single_thread_(size <= 32 << 10) {
    is_active_ = (!single_thread_ || context.thread == 0) && !my_mailbox().fault;
    round_ = is_active_ ? my_mailbox().round : 0;
  }

  // Whether this thread has anything to do. After a fault none has, and Python reports it when the plan has ended.
  bool is_active() const { return is_active_; }

  Range share(int64_t count) const { return single_thread_ ? Range{0, count} : context_.share(count); }

  template <class T>
  T* outbox() const { return static_cast<T*>(slot(p_.rank, round_ + 1)); }

  // Returns what `rank` published at the last `synchronize`.
  template <class T>
  const T* inbox(int64_t rank) const { return static_cast<const T*>(slot(rank, round_)); }

  // Publishes the outbox, and waits for the other ranks to publish theirs. Returns false on a fault.
  bool synchronize() {
    ++round_;
    if (!single_thread_) context_.barrier();
    if (context_.thread == 0) publish_and_wait();
    if (!single_thread_) context_.barrier();
    return !my_mailbox().fault;
  }

 private:
  struct Failure {
    Fault fault;
    int64_t peer;
  };

  static int64_t read(const int64_t& shared) { return __atomic_load_n(&shared, __ATOMIC_ACQUIRE); }
  static void write(int64_t& shared, int64_t value) { __atomic_store_n(&shared, value, __ATOMIC_RELEASE); }

  char* at(int64_t offset) const { return static_cast<char*>(p_.segment) + offset; }
  Mailbox& mailbox(int64_t rank) const { return *reinterpret_cast<Mailbox*>(at(rank * kMailboxBytes)); }
  Mailbox& my_mailbox() const { return mailbox(p_.rank); }
  void* slot(int64_t rank, int64_t round) const {
    return at(p_.ranks * kMailboxBytes + (2 * rank + round % 2) * p_.slot_bytes);
  }

  void publish_and_wait() {
    my_mailbox().sizes[round_ % 2] = size_;
    write(my_mailbox().round, round_);
    for (int64_t peer = 0; peer < p_.ranks; ++peer) {
      Failure failure = wait_for(peer);
      const int64_t suspect = failure.fault ? failure.peer : peer;  // A later rank may have failed on a size mismatch.
      if (has_arrived(suspect) && mailbox(suspect).sizes[round_ % 2] != size_) failure = {kOtherSize, suspect};
      if (failure.fault) return my_mailbox().peer = failure.peer, write(my_mailbox().fault, failure.fault);
    }
  }

  bool has_arrived(int64_t peer) const { return read(mailbox(peer).round) >= round_; }

  // Spins, since a peer is usually microseconds away; then yields, since it may need this very core; then sleeps for a
  // small part of the time already spent, so that an idle rank costs nothing and needs no waking.
  Failure wait_for(int64_t peer) const {
    using namespace std::chrono;
    for (int spins = 0; spins < 200; ++spins, relax())
      if (has_arrived(peer)) return {};
    for (const auto start = steady_clock::now(); !has_arrived(peer);) {
      const duration<double> waited = steady_clock::now() - start;
      if (waited < milliseconds(2)) {
        std::this_thread::yield();
        continue;
      }
      const Failure failure = diagnose(peer, waited.count());
      if (failure.fault && !has_arrived(peer)) return failure;  // The peer may have published just before it exited.
      std::this_thread::sleep_for(std::min<duration<double>>(waited / 32, milliseconds(2)));
    }
    return {};
  }

  Failure diagnose(int64_t awaited, double seconds) const {
    if (read(mailbox(awaited).fault)) return {kPeerFailed, awaited};
    if (!is_alive(awaited)) return {kPeerEnded, awaited};
    if (seconds >= p_.timeout) return {kPeerLate, awaited};
    for (int64_t peer = 0; peer < p_.ranks; ++peer)
      if (read(mailbox(peer).fault)) return {kPeerFailed, peer};
    return {};
  }

  // The OS releases a process's locks however it exits, and its children inherit none.
  bool is_alive(int64_t peer) const {
    struct flock lock = {};
    lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = peer, lock.l_len = 1;
    return fcntl(int(p_.descriptor), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

  const CollectiveParams& p_;
  Context& context_;
  const int64_t size_;
  const bool single_thread_;
  bool is_active_;
  int64_t round_;
};

}  // namespace fi
