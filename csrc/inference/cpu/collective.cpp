// All-reduce and all-gather over shared memory, a slot at a time.
#include <cstring>

#include "cpu/exchange.h"
#include "cpu/simd.h"

namespace fi {
namespace {

// From this many elements on, more than two ranks sum a slice each and then swap the sums: a second meeting costs less
// than reading every rank's whole slot.
constexpr int64_t kSliced = 4096;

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
  const int64_t total = (p.step ? p.step->count : p.rows) * p.width, room = p.slot_bytes / sizeof(float);
  Exchange exchange(p, context, total * sizeof(float));
  for (int64_t start = 0; start < total && exchange.takes_part(); start += room) {
    const int64_t count = std::min(room, total - start);
    float* x = p.x + start;
    copy(exchange.outbox<float>(), x, exchange.share(count));
    if (!exchange.meet()) return;
    if (p.ranks == 2 || count < kSliced) {
      sum(x, exchange, p.ranks, exchange.share(count));
      continue;
    }
    const auto slice = [&](int64_t rank) {
      const int64_t begin = count * rank / p.ranks;
      const Range mine = exchange.share(count * (rank + 1) / p.ranks - begin);
      return Range{begin + mine.begin, begin + mine.end};
    };
    sum(exchange.outbox<float>(), exchange, p.ranks, slice(p.rank));
    if (!exchange.meet()) return;
    for (int64_t rank = 0; rank < p.ranks; ++rank) copy(x, exchange.inbox<float>(rank), slice(rank));
  }
}

void all_gather(const AllGatherParams& p, Context& context) {
  const int64_t rows = p.step ? p.step->count : p.rows, out_width = p.bounds[p.ranks];
  const auto width_of = [&](int64_t rank) { return p.bounds[rank + 1] - p.bounds[rank]; };
  int64_t largest = 0;
  for (int64_t rank = 0; rank < p.ranks; ++rank) largest = std::max(largest, rows * width_of(rank));
  Exchange exchange(p, context, rows * out_width);
  for (int64_t start = 0; start < largest && exchange.takes_part(); start += p.slot_bytes) {
    const auto share_of = [&](int64_t rank) {
      return exchange.share(std::clamp<int64_t>(rows * width_of(rank) - start, 0, p.slot_bytes));
    };
    if (const Range mine = share_of(p.rank); mine.begin < mine.end)
      std::memcpy(exchange.outbox<char>() + mine.begin, p.part + start + mine.begin, size_t(mine.end - mine.begin));
    if (!exchange.meet()) return;
    for (int64_t rank = 0; rank < p.ranks; ++rank) {
      const int64_t width = width_of(rank);
      for (Range left = share_of(rank); left.begin < left.end;) {
        const int64_t row = (start + left.begin) / width, column = (start + left.begin) % width;
        const int64_t run = std::min(width - column, left.end - left.begin);
        char* to = p.out + row * out_width + p.bounds[rank] + column;
        std::memcpy(to, exchange.inbox<char>(rank) + left.begin, size_t(run));
        left.begin += run;
      }
    }
  }
}

FI_KERNEL(all_reduce_fp32, AllReduceParams, all_reduce);
FI_KERNEL(all_gather_bytes, AllGatherParams, all_gather);

}  // namespace
}  // namespace fi
