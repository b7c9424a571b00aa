// The convolutions of speech encoders. Their inputs and outputs have the channels last.
#pragma once

#include "params/linear.h"
#include "params/step.h"

namespace fi {

// A convolution over time and frequency in which each output channel reads one input channel: its own, or the only one.
// Output (t, f) reads the inputs from (start + t * stride, f * stride - padding) on, and those outside x are zero.
struct DepthwiseConvParams {
  int64_t frames, bins, channels;  // The shape of `out`.
  int64_t x_frames, x_bins, x_channels;
  int64_t time_taps, bin_taps, stride, start, padding;
  const float* x;
  const float* weights;  // [time_taps, bin_taps, channels]
  const float* bias;     // [channels] or null.
  int64_t activation;
  float* out;

  FI_FIELDS(frames, bins, channels, x_frames, x_bins, x_channels, time_taps, bin_taps, stride, start, padding, x,
            weights, bias, activation, out)
};

// Returns the channels that one tap reads for one output. Null stands for zeros.
FI_SHARED const float* tap_input(const DepthwiseConvParams& p, int64_t frame, int64_t bin, int64_t time_tap,
                                 int64_t bin_tap) {
  const int64_t t = p.start + frame * p.stride + time_tap, f = bin * p.stride - p.padding + bin_tap;
  return t < 0 || t >= p.x_frames || f < 0 || f >= p.x_bins ? nullptr : p.x + (t * p.x_bins + f) * p.x_channels;
}

// With u = value * sigmoid(gate), and zero at padding and outside the token's sequence,
//   out[t] = activation(bias + the sum over tap < taps of weights[tap] * u[t + tap - taps / 2]).
// The step has every token that its tokens see.
struct GluConvParams {
  const Step* step;
  const Token* tokens;
  int64_t rows, width, taps;
  const float* x;        // [rows, 2 * width]: the values, then the gates.
  const float* weights;  // [taps, width]
  const float* bias;     // [width]
  int64_t activation;
  float* out;  // [rows, width]

  FI_FIELDS(step, tokens, rows, width, taps, x, weights, bias, activation, out)
};

// Whether token t's neighbour at this distance is in its sequence, and is not padding.
FI_SHARED bool sees_neighbour(const Token& token, int64_t distance) {
  return token.slot + distance >= token.first && token.slot + distance < token.last;
}

// A convolution over time as a matrix product: row t of `out` is the linear layer of the `taps` rows of x from
// start + t * stride on, which are zero outside x. Each group of outputs reads only its own group of channels. The
// kernel's suffix is the weight's format. Only the CPU has this kernel.
struct ConvProductParams {
  int64_t frames, outputs;     // The shape of `out`.
  int64_t x_frames, channels;  // The shape of x.
  int64_t taps, stride, start, groups;
  const float* x;
  const float* tap_scales;  // [taps] or null: a factor on each row of a window.
  const void* weight;       // [outputs, taps * channels / groups], with these three as in LinearParams.
  const float *bias, *scales, *columns;
  int64_t exact, activation;
  float* out;

  FI_FIELDS(frames, outputs, x_frames, channels, taps, stride, start, groups, x, tap_scales, weight, bias, scales,
            columns, exact, activation, out)
};

}  // namespace fi
