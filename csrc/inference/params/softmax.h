#pragma once

#include "kernel.h"
#include "params/element.h"

namespace fi {

// softmax_<dtype>: out = dropout(softmax(scale * scores + bias)) over the keys, where bias = alibi + mask.
//
// Query i stands at p = i + keys - queries, which may be negative. A key is excluded, whatever its score, by the
// causal mask, by the window, by a true bool mask, by a mask value at or below `mask_floor`, or by a bias of -inf.
// A row with no logit above -inf is zero. A row with a logit of NaN or +inf is NaN in every column.
//
// No size is zero. Strides count elements, and are 0 along a broadcast dimension; keys are adjacent in every operand.
// Rows are aligned only to their element.
struct SoftmaxParams {
  int64_t batch, heads, queries, keys;
  const void* scores;
  int64_t scores_batch, scores_head, scores_query;
  void* out;  // Contiguous. It is the scores themselves or overlaps no input.

  const void* mask;  // Or null.
  int64_t mask_type, mask_batch, mask_head, mask_query;
  float mask_floor;   // The lowest finite value of a floating mask's type.
  const void* alibi;  // Or null. Floating, the same for every query, and already at this rank's first head.
  int64_t alibi_type, alibi_batch, alibi_head;

  float scale;
  int64_t causal;  // Keeps j <= p.
  int64_t window;  // Keeps j > p - window; 0 for no window.

  const int64_t* seed;  // [2] on the device, or null for no dropout. random.h gives each element's draw.
  int64_t drop_below;   // An element is multiplied by 0 if its draw is below this, and by keep_scale if not.
  float keep_scale;

  FI_FIELDS(batch, heads, queries, keys, scores, scores_batch, scores_head, scores_query, out, mask, mask_type,
            mask_batch, mask_head, mask_query, mask_floor, alibi, alibi_type, alibi_batch, alibi_head, scale, causal,
            window, seed, drop_below, keep_scale)
};

}  // namespace fi
