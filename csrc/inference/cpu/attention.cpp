// Attention with an online softmax, which holds one block of scores at a time. This file schedules the threads' jobs.
#include "cpu/attend_tiles.h"
#include "cpu/attend_token.h"

namespace fi {
namespace {

// Split-KV, as in Flash-Decoding: a token's keys go to the threads in splits of this many. The size is fixed, so
// results do not depend on the thread count.
constexpr int64_t kSplitKeys = 512;

// Every thread walks the same list of jobs, and does those whose ticket it drew, or else those in a given range.
class Jobs {
 public:
  explicit Jobs(Context& context) : context_(&context), ticket_(context.thread) {}
  explicit Jobs(Range part) : ticket_(part.begin), end_(part.end) {}

  template <class Work>
  void distribute(int64_t count, Work work) {
    for (; ticket_ < std::min(offset_ + count, end_); ticket_ = next_ticket()) work(ticket_ - offset_);
    offset_ += count;
  }

  int64_t walked() const { return offset_; }

 private:
  int64_t next_ticket() const { return context_ ? context_->threads + context_->ticket() : ticket_ + 1; }

  Context* context_ = nullptr;
  int64_t ticket_, end_ = INT64_MAX, offset_ = 0;
};

// Whether token t may share the loads of the one before it, as beams do in cross-attention.
bool reads_same_keys(const AttentionParams& p, int64_t t) {
  const bool by_distance = p.biases || p.slopes || p.window > 0;
  return p.group == 1 && !by_distance && p.tokens[t].last == p.tokens[t - 1].last;
}

// Calls prefill(tokens) for each prompt, and decode(tokens, keys, splits) for each run of decoded tokens that read the
// same keys. The two paths round differently, so a step's size must not choose between them. A plain forward pass does
// not label its tokens: there, any sequence that fills enough of a tile counts as a prompt.
template <class Prefill, class Decode>
void for_sequences(const AttentionParams& p, Prefill prefill, Decode decode) {
  const int64_t decoded = p.step->decoded;
  for (int64_t start = 0, end = 0; start < p.step->count; start = end) {
    const Token& first_token = p.tokens[start];
    const int64_t limit = start < decoded ? decoded : p.step->count;
    while (end < limit && p.tokens[end].row == first_token.row && p.tokens[end].first == first_token.first) ++end;
    const bool is_prompt = decoded >= 0 ? start >= decoded : end - start > 1 && (end - start) * p.group > kQueries / 4;
    if (is_prompt || p.buckets || !p.cache) {  // Only tiles have disentangled attention, or read `qkv`.
      prefill(Range{start, end});
      continue;
    }
    for (int64_t t = start, next = t; t < end; t = next) {
      while (++next < end && reads_same_keys(p, next)) continue;
      const KeyRange visible = visible_keys(p, p.tokens[t]);
      decode(Range{t, next}, Range{visible.begin, visible.end},
             std::max<int64_t>(ceil_div(visible.end - visible.begin, kSplitKeys), 1));
    }
  }
}

Range heads_of(const AttentionParams& p, int64_t kv_head) {
  const int64_t head = kv_head * p.group - p.group_offset;
  return {std::max<int64_t>(head, 0), std::min(head + p.group, p.heads)};
}

template <class T>
void run_prefill_jobs(const AttentionParams& p, Context& context, Jobs& jobs, Range tokens) {
  // Tiles in the whole step. A thread should get 6 jobs.
  const int64_t tiles = ceil_div(p.step->count, kQueries) * p.heads;
  // A job's queries and results should stay in L2, so very wide heads have fewer tiles.
  const int64_t max_tiles = std::clamp<int64_t>(kTiles * 256 / p.head_size, 1, kTiles);
  const int64_t job_tiles = std::clamp<int64_t>(ceil_div(tiles, 6 * context.threads), 1, max_tiles);
  // Too few queries to repay the conversion to 16 bits.
  const bool is_short = p.step->two_sided && tokens.end - tokens.begin <= 64;
  const auto attend = p.exact || is_short ? attend_tiles<Fp32Math, T> : attend_tiles<ReducedMath, T>;
  const int64_t length = tokens.end - tokens.begin, max_queries = length * p.group;
  const int64_t job_queries = kQueries * even_part(ceil_div(max_queries, kQueries), job_tiles);
  const int64_t head_jobs = ceil_div(max_queries, job_queries);
  jobs.distribute(p.kv_heads * head_jobs, [&](int64_t index) {
    const Range heads = heads_of(p, index / head_jobs);
    // The last queries go first, since under a causal mask they cost most.
    const int64_t queries = length * (heads.end - heads.begin), q = (head_jobs - 1 - index % head_jobs) * job_queries;
    if (q >= queries) return;
    attend(p, context, tokens.begin, index / head_jobs, heads, {q, std::min(q + job_queries, queries)});
  });
}

// Attention with no cache. Each thread starts on adjacent jobs, whose rows of `qkv` it has probably just written.
void attend_in_place(const AttentionParams& p, Context& context) {
  const auto walk = [&](Range part) {
    Jobs jobs(part);
    for_sequences(p, [&](Range tokens) { run_prefill_jobs<float>(p, context, jobs, tokens); }, [](auto...) {});
    return jobs.walked();
  };
  const int64_t count = walk({0, 0});
  if (p.step->count <= kQueries) walk(context.share(count));  // Such a job takes no longer than a claim.
  else for (Range part; part = context.claim(count, count), part.begin < part.end;) walk(part);
}

// With several splits, each query's result for each split goes to `partials`: the largest score, the softmax total, and
// the weighted values.
template <class T>
void run_decode_jobs(const AttentionParams& p, Jobs& jobs, Range tokens, Range keys, int64_t splits, int64_t pack_size,
                     float* partials) {
  const bool multi_token = tokens.end - tokens.begin > 1;  // Each token then has one query for a KV head.
  for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
    const Range heads = heads_of(p, kv_head);
    const int64_t queries = (tokens.end - tokens.begin) * (heads.end - heads.begin);
    const int64_t packs = ceil_div(queries, pack_size);
    jobs.distribute(packs * splits, [&](int64_t index) {
      const int64_t split = index / packs, pack = index % packs, begin = keys.begin + split * kSplitKeys;
      const int64_t first = queries * pack / packs, count = queries * (pack + 1) / packs - first;
      const int64_t t = multi_token ? first : 0, head = heads.begin + (multi_token ? 0 : first);
      const auto query_index = [&](int64_t q) { return t * p.heads + head + q * (multi_token ? p.heads : 1); };
      Partial parts[kMaxQueries];
      for (int64_t q = 0; q < count; ++q) {
        parts[q].out = splits == 1 ? p.out + (tokens.begin * p.heads + query_index(q)) * p.head_size
                                   : partials + (query_index(q) * splits + split) * (p.head_size + 2) + 2;
      }
      const Range split_keys{begin, std::min(begin + kSplitKeys, keys.end)};
      attend_token<T>(p, tokens.begin + t, head, count, multi_token ? p.qkv_width : p.head_size, split_keys, parts);
      for (int64_t q = 0; q < count; ++q) {
        const int64_t query = tokens.begin * p.heads + query_index(q);
        if (splits == 1) merge_partials(p, query, 1, [&](int64_t) { return parts[q]; });
        else parts[q].out[-2] = parts[q].largest, parts[q].out[-1] = parts[q].total;
      }
    });
  }
}

template <class T>
void attention(const AttentionParams& p, Context& context) {
  if (!p.cache) return attend_in_place(p, context);
  const int64_t record = p.head_size + 2;
  const auto partials_size = [&](Range tokens, int64_t splits) {
    return splits > 1 ? (tokens.end - tokens.begin) * p.heads * splits * record : 0;
  };
  int64_t total_splits = 0, total_size = 0;
  for_sequences(p, [](Range) {}, [&](Range tokens, Range, int64_t splits) {
    total_splits += splits, total_size += partials_size(tokens, splits);
  });
  float* const partials = total_size ? static_cast<float*>(context.shared_bytes(total_size * sizeof(float))) : nullptr;
  if (total_size && !partials) return;

  // Queries that read the same keys share a job, as far as that leaves two jobs for each thread.
  const int64_t wanted_jobs = 2 * context.threads;
  const int64_t pack_size = total_splits * p.kv_heads >= wanted_jobs
                                ? kMaxQueries
                                : std::clamp<int64_t>(total_splits * p.heads / wanted_jobs, 1, kMaxQueries);
  Jobs jobs(context);
  float* next = partials;
  for_sequences(
      p, [&](Range tokens) { run_prefill_jobs<T>(p, context, jobs, tokens); },
      [&](Range tokens, Range keys, int64_t splits) {
        run_decode_jobs<T>(p, jobs, tokens, keys, splits, pack_size, next);
        next += partials_size(tokens, splits);
      });
  if (!total_size) return;

  context.barrier();
  next = partials;
  int64_t turn = 0;
  for_sequences(p, [](Range) {}, [&](Range tokens, Range, int64_t splits) {
    if (splits == 1) return;
    for (int64_t query = tokens.begin * p.heads; query < tokens.end * p.heads; ++query, next += splits * record) {
      if (turn++ % context.threads != context.thread) continue;
      merge_partials(p, query, splits, [&](int64_t split) {
        float* stored = next + split * record;
        return Partial{stored[0], stored[1], stored + 2};
      });
    }
  });
}

FI_CACHE_KERNELS(attention, AttentionParams, attention);

}  // namespace
}  // namespace fi
