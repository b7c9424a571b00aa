// The masking kernels. No size is zero, strides count elements, and rows are aligned only to their element. Each fill
// value is rounded to the kernel's dtype. A mask has one byte per element, and is true where it is not zero.
#pragma once

#include "kernel.h"

namespace fi {

// mask_<dtype>: out = mask ? value : x, on [size0, size1, size2, width]. Unmasked elements are copied bit for bit.
struct FillParams {
  int64_t size0, size1, size2, width;
  const void* x;  // Contiguous along the width.
  int64_t x_stride0, x_stride1, x_stride2;
  const uint8_t* mask;
  int64_t mask_stride0, mask_stride1, mask_stride2, mask_stride3;  // 0 where broadcast; the last is 0 or 1.
  void* out;  // Contiguous. It is x itself or overlaps no input.
  float value;

  FI_FIELDS(size0, size1, size2, width, x, x_stride0, x_stride1, x_stride2, mask, mask_stride0, mask_stride1,
            mask_stride2, mask_stride3, out, value)
};

// mask_attention_<dtype>: out[b, i, j] is 0 if query i sees key j, else `hidden`. Query i stands at
// p = i + keys - queries, which may be negative.
struct AttentionMaskParams {
  int64_t batch, queries, keys;
  const uint8_t* keep;  // [batch, keys], contiguous.
  void* out;            // [batch, queries, keys], contiguous.
  int64_t causal;       // Keeps j <= p.
  int64_t window;       // Keeps j > p - window; 0 for no window.
  float hidden;

  FI_FIELDS(batch, queries, keys, keep, out, causal, window, hidden)
};

// mask_spans_<dtype>: writes `value` over spans of x, [batch, bins, frames] with any strides, and touches nothing else.
// Starts, widths and lengths are unchecked and may be any int64: a span is the part of [start, start + width) that
// lies in [0, bins) for frequency, and in [0, min(length, frames)) for time.
struct SpansParams {
  int64_t batch, bins, frames;
  void* x;
  int64_t batch_stride, bin_stride, frame_stride;
  const int64_t* lengths;  // [batch], or null for whole samples.
  int64_t freq_spans, time_spans;  // Either may be zero.
  const int64_t* freq_starts;      // [batch, freq_spans], contiguous; and likewise the others.
  const int64_t* freq_widths;
  const int64_t* time_starts;
  const int64_t* time_widths;
  float value;

  FI_FIELDS(batch, bins, frames, x, batch_stride, bin_stride, frame_stride, lengths, freq_spans, time_spans,
            freq_starts, freq_widths, time_starts, time_widths, value)
};

}  // namespace fi
