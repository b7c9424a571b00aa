#pragma once

#include "kernel.h"
#include "params/groupwise.h"
#include "params/step.h"

namespace fi {

FI_ENUM(NormKind, kNoNorm, kLayerNorm, kRmsNorm);
FI_ENUM(Activation, kNone, kGelu, kGeluTanh, kRelu, kRelu2, kSilu, kQuickGelu);

// Stored rows are zero-padded to a multiple of this many inputs. It is also the size of the Hadamard blocks.
constexpr int64_t kBlock = 64;

// The value of each int4 code, before it is multiplied by the scales of its block and its row.
alignas(16) constexpr int8_t kInt4Levels[16] = {-53, -41, -32, -25, -18, -12, -6, 0, 5, 11, 17, 23, 30, 39, 49, 63};

// Returns the size of an int4 row's header, which holds each block's scale as a signed byte.
FI_SHARED constexpr int64_t group_bytes(int64_t blocks) { return (blocks + 7) / 8 * 8; }

// out = activation(norm(x) W' + bias) + residual. With `gated`, W has 2 * outputs rows, and the activation of the
// gate rows multiplies the others. The kernel's suffix is the weight's format; weights/layout.py gives the order.
struct LinearParams {
  const Step* step;  // If not null, step->count rows are computed, not `rows`.
  int64_t rows, inputs, outputs;
  const float* x;         // [rows, inputs]
  float* out;             // [rows, outputs]; may be the residual, never x.
  const float* residual;  // [rows, outputs] or null.
  int64_t out_stride;     // The distance between the rows of `out`, and of `residual`.

  int64_t norm;
  const float* gain;   // [inputs] or null.
  const float* shift;  // [inputs] or null.
  float epsilon;

  const void* weight;
  const float* bias;     // In the order of the stored rows, or null.
  const float* scales;   // Quantized: one for each stored row.
  const float* columns;  // Quantized: [inputs], multiplies x before the rotation. May be null.
  const float* mean;     // Mean-centered int8: [inputs]; outputs with a scale above 0 add x . mean. Else null.
  int64_t variant;       // Groupwise: the argument of groupwise_format().
  const int32_t* order;  // Groupwise: [inputs]; column j of the weights multiplies input order[j]. May be null.
  int64_t activation, gated;
  // With a limit above 0, a gated output is instead (up + 1) * gate * sigmoid(alpha * gate), after the gate has been
  // clamped to at most the limit, and up to within it.
  float swiglu_alpha, swiglu_limit;
  int64_t exact;  // x must not be rounded to the weight's format.

  FI_FIELDS(step, rows, inputs, outputs, x, out, residual, out_stride, norm, gain, shift, epsilon, weight, bias, scales,
            columns, mean, variant, order, activation, gated, swiglu_alpha, swiglu_limit, exact)
};

// Grouped GEMM for MoE: one linear layer for each expert, on that expert's rows of `out`. The experts' weights are
// stacked in one matrix, `stride` outputs apart, which is a multiple of 32. `outputs` is one expert's output count, and
// `rows` is the capacity of `out`. `step`, `residual` and `mean` are null.
struct GroupedParams : LinearParams {
  int64_t experts, stride;
  const int32_t* offsets;  // [experts + 1]: where each expert's rows begin.
  const int32_t* sources;  // [rows]: the row of x for each row of `out`. Null means the same row.

  FI_FIELDS(step, rows, inputs, outputs, x, out, residual, out_stride, norm, gain, shift, epsilon, weight, bias, scales,
            columns, mean, variant, order, activation, gated, swiglu_alpha, swiglu_limit, exact, experts, stride,
            offsets, sources)
};

}  // namespace fi
