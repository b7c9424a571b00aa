// Attention with a running softmax, which never holds more than one block of scores. This file shares out the work.
#include "cpu/attend_tiles.h"
#include "cpu/attend_token.h"

namespace fi {
namespace {

// A token's keys go to the threads in spans of this many. It is fixed, so results do not depend on the threads.
constexpr int64_t kSpan = 512;

// Every thread walks the same list of jobs, and does those whose ticket it drew.
class Jobs {
 public:
  explicit Jobs(Context& context) : context_(context), drawn_(context.ticket()) {}

  template <class Work>
  void share_out(int64_t count, Work work) {
    for (; drawn_ < passed_ + count; drawn_ = context_.ticket()) work(drawn_ - passed_);
    passed_ += count;
  }

 private:
  Context& context_;
  int64_t drawn_, passed_ = 0;
};

// Calls many(tokens) for each prompt, and one(t, keys, spans) for each decoded token. The two round differently, so a
// step's size must not choose between them. A forward has no such kinds: there a prompt is what fills enough of a tile.
template <class Many, class One>
void for_sequences(const AttentionParams& p, Many many, One one) {
  const int64_t decoded = p.step->decoded;
  for (int64_t start = 0, end = 0; start < p.step->count; start = end) {
    const Token& opening = p.tokens[start];
    const int64_t limit = start < decoded ? decoded : p.step->count;
    while (end < limit && p.tokens[end].row == opening.row && p.tokens[end].first == opening.first) ++end;
    if (decoded >= 0 ? start >= decoded : end - start > 1 && (end - start) * p.group > kQueries / 4) {
      many(Range{start, end});
      continue;
    }
    for (int64_t t = start; t < end; ++t) {
      const KeyRange seen = visible_keys(p, p.tokens[t]);
      one(t, Range{seen.begin, seen.end}, std::max<int64_t>(ceil_div(seen.end - seen.begin, kSpan), 1));
    }
  }
}

Range heads_of(const AttentionParams& p, int64_t kv_head) {
  const int64_t head = kv_head * p.group - p.group_offset;
  return {std::max<int64_t>(head, 0), std::min(head + p.group, p.heads)};
}

template <class T>
void share_tiles(const AttentionParams& p, Context& context, Jobs& jobs, Range tokens) {
  const int64_t tiles = p.step->count * p.heads / kQueries;  // Of the whole step: a thread should get 6 jobs.
  const int64_t each = kQueries * std::clamp<int64_t>(tiles / (6 * context.threads), 1, kTiles);
  const bool brief = p.step->two_sided && tokens.end - tokens.begin <= 64;  // Too few queries to repay the rounding.
  const auto attend = p.exact || brief ? attend_tiles<Singles, T> : attend_tiles<Rounded, T>;
  for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
    const Range heads = heads_of(p, kv_head);
    const int64_t queries = (tokens.end - tokens.begin) * (heads.end - heads.begin);
    jobs.share_out(ceil_div(queries, each), [&](int64_t index) {  // Last first: under a causal mask they cost most.
      const int64_t q = round_up(queries, each) - (index + 1) * each;
      attend(p, context, tokens.begin, kv_head, heads, {q, std::min(q + each, queries)});
    });
  }
}

// With several spans, each head's results for each go to `partials`: the largest score, the total, and the values.
template <class T>
void share_token(const AttentionParams& p, Jobs& jobs, int64_t t, Range keys, int64_t spans, int64_t together,
                 float* partials) {
  for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
    const Range heads = heads_of(p, kv_head);
    const int64_t group = heads.end - heads.begin, packs = ceil_div(group, together);
    jobs.share_out(packs * spans, [&](int64_t index) {
      const int64_t span = index / packs, pack = index % packs, begin = keys.begin + span * kSpan;
      const Range own{heads.begin + group * pack / packs, heads.begin + group * (pack + 1) / packs};
      Partial parts[kMostHeads];
      for (int64_t head = own.begin; head < own.end; ++head)
        parts[head - own.begin].out = spans == 1 ? p.out + (t * p.heads + head) * p.head_size
                                                 : partials + (head * spans + span) * (p.head_size + 2) + 2;
      attend_token<T>(p, t, own, {begin, std::min(begin + kSpan, keys.end)}, parts);
      for (const Partial* part = parts; part < parts + (own.end - own.begin); ++part) {
        if (spans == 1) join_partials(part->out, p.head_size, 1, [&](int64_t) { return *part; });
        else part->out[-2] = part->largest, part->out[-1] = part->total;
      }
    });
  }
}

template <class T>
void attention(const AttentionParams& p, Context& context) {
  const int64_t record = p.head_size + 2;
  const auto room = [&](int64_t spans) { return spans > 1 ? spans * p.heads * record : 0; };
  int64_t all_spans = 0, all_room = 0;
  for_sequences(p, [](Range) {}, [&](int64_t, Range, int64_t spans) { all_spans += spans, all_room += room(spans); });
  float* const partials = all_room ? static_cast<float*>(context.shared_bytes(all_room * sizeof(float))) : nullptr;
  if (all_room && !partials) return;

  // Heads that read the same keys stay together, if that leaves enough jobs to go round.
  const int64_t together = all_spans * p.kv_heads >= 2 * context.threads ? kMostHeads : 1;
  Jobs jobs(context);
  float* next = partials;
  for_sequences(
      p, [&](Range tokens) { share_tiles<T>(p, context, jobs, tokens); },
      [&](int64_t t, Range keys, int64_t spans) {
        share_token<T>(p, jobs, t, keys, spans, together, next);
        next += room(spans);
      });
  if (!all_room) return;

  context.barrier();
  next = partials;
  int64_t turn = 0;
  for_sequences(p, [](Range) {}, [&](int64_t t, Range, int64_t spans) {
    for (int64_t head = 0; spans > 1 && head < p.heads; ++head, next += spans * record) {
      if (turn++ % context.threads != context.thread) continue;
      join_partials(p.out + (t * p.heads + head) * p.head_size, p.head_size, spans, [&](int64_t span) {
        float* stored = next + span * record;
        return Partial{stored[0], stored[1], stored + 2};
      });
    }
  });
}

FI_CACHE_KERNELS(attention, AttentionParams, attention);

}  // namespace
}  // namespace fi
