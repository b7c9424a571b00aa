// Overwrites the rows of a step's padding, for a model that masks padded queries as well as padded keys.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// For each token t that is padding, out[t] = the mean of `values` over all tokens of its sequence, padding included.
struct FillPaddingParams {
  const Step* step;
  const Token* tokens;
  int64_t rows, width;
  const float* values;  // [rows, width], with rows that lie `stride` apart. Null stands for zeros.
  int64_t stride;
  float* out;  // [rows, width]

  FI_FIELDS(step, tokens, rows, width, values, stride, out)
};

// Padding is the only kind of token that does not see its own key.
FI_SHARED bool is_padding(const Token& token) { return token.slot < token.first || token.slot >= token.last; }

FI_SHARED bool in_one_sequence(const Token& a, const Token& b) { return a.row == b.row && a.first == b.first; }

struct PaddedSequence {
  int64_t end;
  bool has_padding;
};

FI_SHARED PaddedSequence sequence_from(const FillPaddingParams& p, int64_t start) {
  PaddedSequence found{start, false};
  for (; found.end < p.step->count && in_one_sequence(p.tokens[start], p.tokens[found.end]); ++found.end)
    found.has_padding |= is_padding(p.tokens[found.end]);
  return found;
}

}  // namespace fi
