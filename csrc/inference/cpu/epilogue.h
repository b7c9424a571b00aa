// What follows a product while its tile is still in L1: scale, bias, activation, gate and residual.
#pragma once

#include <algorithm>

#include "cpu/formats.h"

namespace fi {

FI_INLINE vf times_sigmoid(vf x, vf of) { return x / (1.0f + vexp(vmin(splat(80.0f), -of))); }

template <Activation A>
FI_INLINE vf activate(vf x) {
  if constexpr (A == kGelu) {  // erfc by Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
    const vf t = 1.0f / (1.0f + vabs(x) * (0.3275911f * 0.70710678f));
    const vf series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    const vf tail = series * t * 0.5f * vexp(x * x * -0.5f);
    return x * (x > 0.0f ? 1.0f - tail : tail);
  }
  if constexpr (A == kGeluTanh) return times_sigmoid(x, x * (1.59576912f + x * x * (1.59576912f * 0.044715f)));
  if constexpr (A == kSilu) return times_sigmoid(x, x);
  if constexpr (A == kRelu) return vmax(vf{}, x);
  if constexpr (A == kRelu2) return vmax(vf{}, x) * x;
  return x;
}

// Finishes `count` rows of c[][kPanel], the first of which is row `row`. `lift` is added to all of a row, if given.
template <Activation A>
void finish_as(const LinearParams& p, const float* c, int64_t row, int count, int64_t panel, const float* lift) {
  const int width = p.gated ? kPanel / 2 : kPanel;
  const int64_t stride = p.outputs, columns = std::min<int64_t>(width, stride - panel * width);
  const auto part = [&](const float* values, int i, float absent) {
    return values ? load(values + panel * kPanel + i) : splat(absent);
  };
  for (int i = 0; i < columns; i += kLanes) {
    const int n = int(std::min<int64_t>(kLanes, columns - i)), partner = p.gated ? i + width : i;
    const vf scale = part(p.scales, i, 1), bias = part(p.bias, i, 0);
    const vf up_scale = part(p.scales, partner, 1), up_bias = part(p.bias, partner, 0);
    const float* residual = p.residual;
    float* out = p.out;
    for (int64_t r = 0, at = row * stride + panel * width + i; r < count; ++r, at += stride) {
      const float raised = lift ? lift[row + r] : 0;
      vf y = activate<A>(load(c + r * kPanel + i) * scale + (bias + raised));
      if (partner != i) y *= load(c + r * kPanel + partner) * up_scale + (up_bias + raised);
      if (residual) y += load(residual + at, n);
      store(out + at, y, n);
    }
  }
}

inline auto finisher(int64_t activation) {
  constexpr decltype(&finish_as<kIdentity>) kAll[] = {finish_as<kIdentity>, finish_as<kGelu>,  finish_as<kGeluTanh>,
                                                      finish_as<kRelu>,     finish_as<kRelu2>, finish_as<kSilu>};
  return kAll[activation];
}

// What `finish_as` touches lies scattered, so each line would be a miss of its own.
inline void prefetch_finish(const LinearParams& p, int64_t row, int count, int64_t panel) {
  if (p.scales) prefetch(p.scales + panel * kPanel, kPanel);
  if (p.bias) prefetch(p.bias + panel * kPanel, kPanel);
  for (int64_t r = row; r < row + count; ++r) {
    const int64_t at = r * p.outputs + panel * (p.gated ? kPanel / 2 : kPanel);
    prefetch(p.out + at, p.gated ? kPanel / 2 : kPanel);
    if (p.residual) prefetch(p.residual + at, p.gated ? kPanel / 2 : kPanel);
  }
}

}  // namespace fi
