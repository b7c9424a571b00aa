#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// One row's. They are read from memory, so one plan serves every request. ops/plan/sample.py fills them.
struct SampleSettings {
  double uniform;      // The random number, in [0, 1).
  double temperature;  // 0 picks the first largest logit.
  double top_k;        // 0 for all. Ties with the k-th largest stay, as in transformers.
  double top_p, min_p;
  double banned_count;
  double banned[11];  // Token ids that may not be picked.

  FI_FIELDS(uniform, temperature, top_k, top_p, min_p, banned_count, banned)
};

// Picks one token a row. Candidates are ordered by falling logit, then rising id (by id alone when nothing cuts
// them), and the pick is the first whose running sum of probabilities exceeds the row's uniform number.
// It is -1 for a row that has a NaN or no finite maximum.
struct SampleParams {
  const Step* step;  // If not null, step->count rows are computed, not `rows`.
  int64_t rows, vocabulary;
  float* logits;                   // [rows, vocabulary]; overwritten.
  const SampleSettings* settings;  // [rows]
  int64_t* out;                    // [rows]

  FI_FIELDS(step, rows, vocabulary, logits, settings, out)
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
