// All-reduce and all-gather over shared memory, a slot at a time.
#include <cstring>

#include "cpu/exchange.h"
#include "cpu/simd.h"

namespace fi {
namespace {

// From this many elements on, more than two ranks use reduce-scatter and all-gather: each sums one slice, and they
// exchange the sums. The second barrier costs less than reading every rank's whole slot.
constexpr int64_t kReduceScatterMin = 4096;

void copy(float* to, const float* from, Range range) {
  std::memcpy(to + range.begin, from + range.begin, size_t(range.end - range.begin) * sizeof(float));
}

void sum(float* out, const Exchange& exchange, int64_t ranks, Range range) {
  for (int64_t rank = 1; rank < ranks; ++rank) {
    const float* before = (rank == 1 ? exchange.inbox<float>(0) : out) + range.begin;
    const float* term = exchange.inbox<float>(rank) + range.begin;
    for_vectors(range.end - range.begin, [&](int64_t i, int n) {
      store(out + range.begin + i, load(before + i, n) + load(term + i, n), n);
    });
  }
}

void all_reduce(const AllReduceParams& p, Context& context) {
  const int64_t total = (p.step ? p.step->count : p.rows) * p.width, slot_capacity = p.slot_bytes / sizeof(float);
  Exchange exchange(p, context, total * sizeof(float));
  for (int64_t start = 0; start < total && exchange.is_active(); start += slot_capacity) {
    const int64_t count = std::min(slot_capacity, total - start);
    float* x = p.x + start;
    copy(exchange.outbox<float>(), x, exchange.share(count));
    if (!exchange.synchronize()) return;
    if (p.ranks == 2 || count < kReduceScatterMin) {
      sum(x, exchange, p.ranks, exchange.share(count));
      continue;
    }
    const auto slice = [&](int64_t rank) {
      const int64_t begin = count * rank / p.ranks;
      const Range my_range = exchange.share(count * (rank + 1) / p.ranks - begin);
      return Range{begin + my_range.begin, begin + my_range.end};
    };
    sum(exchange.outbox<float>(), exchange, p.ranks, slice(p.rank));
    if (!exchange.synchronize()) return;
    for (int64_t rank = 0; rank < p.ranks; ++rank) copy(x, exchange.inbox<float>(rank), slice(rank));
  }
}

void all_gather(const AllGatherParams& p, Context& context) {
  const int64_t rows = p.step ? p.step->count : p.rows, out_width = p.bounds[p.ranks];
  const auto width_of = [&](int64_t rank) { return p.bounds[rank + 1] - p.bounds[rank]; };
  int64_t largest = 0;
  for (int64_t rank = 0; rank < p.ranks; ++rank) largest = std::max(largest, rows * width_of(rank));
  Exchange exchange(p, context, rows * out_width);
  for (int64_t start = 0; start < largest && exchange.is_active(); start += p.slot_bytes) {
    const auto share_of = [&](int64_t rank) {
      return exchange.share(std::clamp<int64_t>(rows * width_of(rank) - start, 0, p.slot_bytes));
    };
    if (const Range my_range = share_of(p.rank); my_range.begin < my_range.end)
      std::memcpy(exchange.outbox<char>() + my_range.begin, p.part + start + my_range.begin,
                  size_t(my_range.end - my_range.begin));
    if (!exchange.synchronize()) return;
    for (int64_t rank = 0; rank < p.ranks; ++rank) {
      const int64_t width = width_of(rank);
      for (Range remaining = share_of(rank); remaining.begin < remaining.end;) {
        const int64_t row = (start + remaining.begin) / width, column = (start + remaining.begin) % width;
        const int64_t run = std::min(width - column, remaining.end - remaining.begin);
        char* to = p.out + row * out_width + p.bounds[rank] + column;
        std::memcpy(to, exchange.inbox<char>(rank) + remaining.begin, size_t(run));
        remaining.begin += run;
      }
    }
  }
}

FI_KERNEL(all_reduce_fp32, AllReduceParams, all_reduce);
FI_KERNEL(all_gather_bytes, AllGatherParams, all_gather);

}  // namespace
}  // namespace fi
