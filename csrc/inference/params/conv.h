#pragma once

#include "params/step.h"

namespace fi {

// A causal, depthwise convolution over each sequence's tokens. With u = input_gate * x,
//   out[t] = output_gate[t] * activation(bias + the sum over lag < taps of weights[taps - 1 - lag] * u[t - lag]).
// Its state is [taps, width]: the last values of u, the newest last.
struct ShortConvParams {
  const Step* step;
  const StateLink* links;
  int64_t rows, width, taps;
  int64_t state_offset;                   // Where this layer's part of a state begins, in floats.
  const float* x;                         // [rows, width], with rows `stride` apart.
  const float *input_gate, *output_gate;  // The same, or null.
  int64_t stride;
  const float* weights;  // [taps, width]
  const float* bias;     // [width] or null.
  int64_t silu;          // The activation is SiLU, and otherwise there is none.
  float* out;            // [rows, width]

  FI_FIELDS(step, links, rows, width, taps, state_offset, x, input_gate, output_gate, stride, weights, bias, silu, out)
};

// Where to find u for one token. It is x times the gate; x alone if the gate is null; and zero if x is null.
struct ConvInput {
  const float *x, *gate;
};

// Finds u for the token that stands `lag` places before token t in its sequence: in this step, or in the state.
FI_SHARED ConvInput conv_input(const ShortConvParams& p, int64_t t, int64_t lag) {
  for (; lag > 0 && p.links[t].previous >= 0; --lag) t = p.links[t].previous;
  const StateLink& link = p.links[t];
  if (lag > 0) return {link.state_in ? link.state_in + p.state_offset + (p.taps - lag) * p.width : nullptr, nullptr};
  return {link.is_padding ? nullptr : p.x + t * p.stride, p.input_gate ? p.input_gate + t * p.stride : nullptr};
}

}  // namespace fi
