#pragma once

#include <cfloat>

#include "kernel.h"
#include "params/step.h"

namespace fi {

constexpr int64_t kMaxTopLogprobs = 20;

// The settings for one row of logits. They are read from memory, so one plan serves every request. Token ids outside
// the vocabulary are ignored. ops/plan/sample.py fills this struct.
struct SampleSettings {
  double uniform;      // The random number, in [0, 1).
  double temperature;  // 0 picks the first largest logit.
  double top_k;        // 0 for all. Ties with the k-th largest stay, as in transformers.
  double top_p, min_p;
  double repetition_penalty, presence_penalty, frequency_penalty;
  const int32_t* history;  // The tokens so far, for the penalties. The first `prompt_length` were not generated.
  int64_t history_length, prompt_length;
  const int32_t* bias_ids;  // [bias_count], without repeats.
  const float* bias_values;
  int64_t bias_count;
  const int32_t* banned_ids;
  int64_t banned_count;
  const uint32_t* mask;  // Null, or a bit for each token that is set if the token is allowed.
  int64_t top_logprobs;  // How many of the likeliest tokens to report. Below 0, no log probability is computed.

  FI_FIELDS(uniform, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, history,
            history_length, prompt_length, bias_ids, bias_values, bias_count, banned_ids, banned_count, mask,
            top_logprobs)
};

// The logit of a token that is in the history, where it was generated `times_generated` times.
FI_SHARED float penalized(float logit, uint32_t times_generated, const SampleSettings& settings) {
  const float repetition = float(settings.repetition_penalty);
  logit = logit < 0 ? logit * repetition : logit / repetition;
  if (!times_generated) return logit;
  return logit - float(settings.presence_penalty + times_generated * settings.frequency_penalty);
}

// A bias of minus infinity bans a token, even one whose logit is infinite.
FI_SHARED float biased(float logit, float bias) { return bias < -FLT_MAX ? bias : logit + bias; }

FI_SHARED bool is_allowed(const SampleSettings& settings, int64_t id) {
  return !settings.mask || (settings.mask[id / 32] >> id % 32 & 1);
}

struct LogitsParams {
  const Step* step;  // If not null, step->count rows are computed, not `rows`.
  int64_t rows, vocabulary;
  const float* logits;             // [rows, vocabulary]
  const SampleSettings* settings;  // [rows]
};

// Applies each row's penalties, then its biases, bans and mask.
struct ProcessLogitsParams : LogitsParams {
  float* out;  // [rows, vocabulary]. It may be `logits`.

  FI_FIELDS(step, rows, vocabulary, logits, settings, out)
};

// Picks one token a row. Candidates are ordered by falling logit, then rising id (by id alone when nothing cuts
// them), and the pick is the first whose running sum of probabilities exceeds the row's uniform number.
// It is -1 for a row that has a NaN or no finite maximum.
struct SampleParams : LogitsParams {
  int64_t* out;  // [rows]

  FI_FIELDS(step, rows, vocabulary, logits, settings, out)
};

// Reports log_softmax(logits) for each row's picked token and its likeliest tokens, by falling logit and rising id.
// It skips a row that asks for none, or whose pick is -1.
struct LogprobsParams : LogitsParams {
  const int64_t* token_ids;  // [rows]: the picks.
  float* logprobs;           // [rows, 1 + kMaxTopLogprobs]: the pick's, then those of `top_ids`.
  int32_t* top_ids;          // [rows, kMaxTopLogprobs]

  FI_FIELDS(step, rows, vocabulary, logits, settings, token_ids, logprobs, top_ids)
};

// In place, logits = scale * logits; then soft_cap * tanh(logits / soft_cap), if that is above 0.
struct ScaleLogitsParams {
  const Step* step;  // If not null, step->count rows are computed, not `rows`.
  int64_t rows, vocabulary;
  float* logits;
  float scale, soft_cap;

  FI_FIELDS(step, rows, vocabulary, logits, scale, soft_cap)
};

}  // namespace fi
