// Turns one pass of a draft model into the next. The work is tiny, so the first thread does it all.
#include "params/draft.h"

#include <cmath>

#include "cpu/team.h"

namespace fi {
namespace {

// Stores a pass's guess, and returns the tokens that the next guess is expected to gain beyond the cost of its row.
double store_guess(DraftSequence& sequence, const DraftLoop& loop, int64_t token_id, float logprob) {
  sequence.token_ids[loop.passes] = token_id, sequence.logprobs[loop.passes] = logprob;
  if (token_id < 0 || std::count(sequence.stop_ids, sequence.stop_ids + kMaxDraftStops, token_id))
    return sequence.accept_prob = 0;
  const int64_t bin = std::min(int64_t(std::exp(logprob) * kConfidenceBins), kConfidenceBins - 1);
  sequence.accept_prob *= sequence.hit_rates[bin];
  return std::max(sequence.accept_prob * sequence.mean_hit_rate - loop.row_cost, 0.0);
}

void feed_back(const FeedBackParams& p, Context& context) {
  if (context.thread) return;
  DraftLoop& loop = *p.loop;
  double gain = 0;
  for (int64_t i = 0; i < loop.sequences; ++i)
    gain += store_guess(p.sequences[i], loop, p.token_ids[i], p.logprobs[i * (1 + kMaxTopLogprobs)]);
  loop.running = ++loop.passes < loop.max_passes && gain > loop.pass_cost;
  if (!loop.running) return;
  p.step->count = p.step->decoded = loop.sequences;
  for (int64_t i = 0; i < loop.sequences; ++i) {
    Token& token = p.tokens[i];
    token.id = std::max<int64_t>(p.token_ids[i], 0);
    ++token.position, ++token.slot, ++token.last;
    p.settings[i].uniform = p.sequences[i].uniforms[loop.passes];
    if (p.links) p.links[i] = {-1, -1, 0, p.links[i].state_out, p.sequences[i].states[loop.passes]};
  }
}

void next_rotation(const NextRotationParams& p, Context& context) {
  const int64_t size = p.loop->sequences * p.width;
  if (context.thread == 0 && p.loop->running) std::copy_n(p.table + (p.loop->passes - 1) * size, size, p.cos_sin);
}

FI_KERNEL(feed_back_fp32, FeedBackParams, feed_back);
FI_KERNEL(next_rotation_fp32, NextRotationParams, next_rotation);

}  // namespace
}  // namespace fi
