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

// Whether token t may share the loads of the one before it, as beams do in cross-attention.
bool reads_alike(const AttentionParams& p, int64_t t) {
  const bool by_distance = p.biases || p.slopes || p.window > 0;
  return p.group == 1 && !by_distance && p.tokens[t].last == p.tokens[t - 1].last;
}

// Calls many(tokens) for each prompt, and one(tokens, keys, spans) for decoded tokens that read alike. The two round
// differently, so a step's size must not choose between them. A forward has no such kinds: there a prompt is what
// fills enough of a tile.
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
    for (int64_t t = start, next = t; t < end; t = next) {
      while (++next < end && reads_alike(p, next)) continue;
      const KeyRange seen = visible_keys(p, p.tokens[t]);
      one(Range{t, next}, Range{seen.begin, seen.end}, std::max<int64_t>(ceil_div(seen.end - seen.begin, kSpan), 1));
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

// With several spans, each query's results for each go to `partials`: the largest score, the total, and the values.
template <class T>
void share_tokens(const AttentionParams& p, Jobs& jobs, Range tokens, Range keys, int64_t spans, int64_t together,
                  float* partials) {
  const bool several = tokens.end - tokens.begin > 1;  // Each then has one query for a KV head.
  for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
    const Range heads = heads_of(p, kv_head);
    const int64_t queries = (tokens.end - tokens.begin) * (heads.end - heads.begin);
    const int64_t packs = ceil_div(queries, together);
    jobs.share_out(packs * spans, [&](int64_t index) {
      const int64_t span = index / packs, pack = index % packs, begin = keys.begin + span * kSpan;
      const int64_t first = queries * pack / packs, count = queries * (pack + 1) / packs - first;
      const int64_t t = several ? first : 0, head = heads.begin + (several ? 0 : first);
      Partial parts[kMostQueries];
      for (int64_t q = 0; q < count; ++q) {
        const int64_t place = t * p.heads + head + q * (several ? p.heads : 1);
        parts[q].out = spans == 1 ? p.out + (tokens.begin * p.heads + place) * p.head_size
                                  : partials + (place * spans + span) * (p.head_size + 2) + 2;
      }
      const Range own{begin, std::min(begin + kSpan, keys.end)};
      attend_token<T>(p, tokens.begin + t, head, count, (several ? p.qkv_heads : 1) * p.head_size, own, parts);
      for (const Partial* part = parts; part < parts + count; ++part) {
        if (spans == 1) join_partials(part->out, p.head_size, 1, [&](int64_t) { return *part; });
        else part->out[-2] = part->largest, part->out[-1] = part->total;
      }
    });
  }
}

template <class T>
void attention(const AttentionParams& p, Context& context) {
  const int64_t record = p.head_size + 2;
  const auto room = [&](Range tokens, int64_t spans) {
    return spans > 1 ? (tokens.end - tokens.begin) * p.heads * spans * record : 0;
  };
  int64_t all_spans = 0, all_room = 0;
  for_sequences(p, [](Range) {}, [&](Range tokens, Range, int64_t spans) {
    all_spans += spans, all_room += room(tokens, spans);
  });
  float* const partials = all_room ? static_cast<float*>(context.shared_bytes(all_room * sizeof(float))) : nullptr;
  if (all_room && !partials) return;

  // Queries that read the same keys stay together, if that leaves enough jobs to go round.
  const int64_t together = all_spans * p.kv_heads >= 2 * context.threads ? kMostQueries : 1;
  Jobs jobs(context);
  float* next = partials;
  for_sequences(
      p, [&](Range tokens) { share_tiles<T>(p, context, jobs, tokens); },
      [&](Range tokens, Range keys, int64_t spans) {
        share_tokens<T>(p, jobs, tokens, keys, spans, together, next);
        next += room(tokens, spans);
      });
  if (!all_room) return;

  context.barrier();
  next = partials;
  int64_t turn = 0;
  for_sequences(p, [](Range) {}, [&](Range tokens, Range, int64_t spans) {
    if (spans == 1) return;
    for (int64_t query = tokens.begin * p.heads; query < tokens.end * p.heads; ++query, next += spans * record) {
      if (turn++ % context.threads != context.thread) continue;
      join_partials(p.out + query * p.head_size, p.head_size, spans, [&](int64_t span) {
        float* stored = next + span * record;
        return Partial{stored[0], stored[1], stored + 2};
      });
    }
  });
}

FI_CACHE_KERNELS(attention, AttentionParams, attention);

}  // namespace
}  // namespace fi
