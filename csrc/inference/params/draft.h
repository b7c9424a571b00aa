// The state of a draft model's loop, which replays one decode plan on its own tokens. ops/plan/draft_loop.py fills it.
#pragma once

#include "kernel.h"
#include "params/sample.h"
#include "params/step.h"

namespace fi {

constexpr int64_t kMaxDraftDepth = 8, kConfidenceBins = 8, kMaxDraftStops = 4;

struct DraftLoop {
  int64_t running;  // Cleared after the last pass.
  int64_t sequences, passes, max_passes;
  double pass_cost, row_cost;  // The accepted tokens that repay one more pass, and the row that verifies one guess.

  FI_FIELDS(running, sequences, passes, max_passes, pass_cost, row_cost)
};

// One sequence. The first four arrays have an entry for each pass.
struct DraftSequence {
  double uniforms[kMaxDraftDepth];
  float* states[kMaxDraftDepth];      // Where a recurrent model writes its state.
  int64_t token_ids[kMaxDraftDepth];  // Output: the guesses.
  double logprobs[kMaxDraftDepth];    // Output: their log probabilities under the draft model.
  int64_t stop_ids[kMaxDraftStops];   // Tokens that end the sequence, and so its guesses; or -1.
  double hit_rates[kConfidenceBins];  // How often a guess is right, for equal ranges of its probability.
  double mean_hit_rate;               // The same for a guess that is yet to be made.
  double accept_prob;                 // The probability that all the guesses so far are right.

  FI_FIELDS(uniforms, states, token_ids, logprobs, stop_ids, hit_rates, mean_hit_rate, accept_prob)
};

// Ends a pass, in which row i of the step was the last token of sequence i. It stores the guesses, decides whether
// another pass pays, and makes the guesses the step's only tokens.
struct FeedBackParams {
  DraftLoop* loop;
  DraftSequence* sequences;
  const int64_t* token_ids;  // These two are the sampler's results.
  const float* logprobs;
  SampleSettings* settings;
  Step* step;
  Token* tokens;
  StateLink* links;  // Null if the model has no recurrent state.

  FI_FIELDS(loop, sequences, token_ids, logprobs, settings, step, tokens, links)
};

// After that, gives the new tokens their cosines and sines for one rotary embedding.
struct NextRotationParams {
  const DraftLoop* loop;
  int64_t width;
  const float* table;  // [max_passes - 1, sequences, width]
  float* cos_sin;      // [sequences, width]

  FI_FIELDS(loop, width, table, cos_sin)
};

}  // namespace fi
