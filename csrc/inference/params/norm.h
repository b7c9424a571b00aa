#pragma once

#include "kernel.h"
#include "params/element.h"
#include "params/step.h"

namespace fi {

// With s = (x + bias) + residual, kept in fp32:
//   layer_norm_<dtype>: out = (s - mean(s)) / sqrt(variance(s) + epsilon) * gain + shift
//   rms_norm_<dtype>:   out = s / sqrt(mean(s^2) + epsilon) * gain + shift
// A mean rounded to fp32 is too coarse for rows such as 100 + i / 1000, so their deviations are centred once more.
//
// No size is zero. Strides count elements. Rows are aligned only to their element.
struct NormParams {
  const Step* step;  // If not null, step->count rows are computed, not `rows`.
  int64_t rows, width;
  const void* x;
  const void* residual;  // Has x's dtype. May be null.
  int64_t x_stride, residual_stride;
  void* out;  // Contiguous. It is x itself or overlaps no input.
  void* sum;  // Contiguous, or null: receives s.

  const void* bias;  // Each [width] or null.
  const void* gain;
  const void* shift;
  int64_t vector_type;    // The dtype of bias, gain and shift: kFp32, or the kernel's dtype.
  int64_t zero_centered;  // The gain is 1 + gain, formed in fp32. A null gain is 1 either way.
  float epsilon;

  FI_FIELDS(step, rows, width, x, residual, x_stride, residual_stride, out, sum, bias, gain, shift, vector_type,
            zero_centered, epsilon)
};

}  // namespace fi
