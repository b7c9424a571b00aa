// The GEMM epilogue, which runs while a tile is still in L1: scale, bias, activation, gate and residual.
#pragma once

#include <algorithm>

#include "cpu/formats.h"

namespace fi {

FI_INLINE vf over_one_plus_exp2(vf x, vf power) { return x / (1.0f + vexp2(vmin(splat(115.0f), power))); }

// relu(x) - |x| Phi(-|x|). The polynomial is a minimax fit of log2 Phi, which leaves the result within 3e-7.
FI_INLINE vf gelu(vf x) {
  const vf a = vmin(splat(6.0f), vabs(x));
  vf p = a * 2.38614248e-5f - 6.89339708e-4f;
  p = p * a + 7.82349892e-3f;
  p = p * a - 5.30276559e-2f;
  p = p * a - 4.59041536e-1f;
  p = p * a - 1.15112185f;
  return vmax(vf{}, x) - a * vexp2(p * a - 1.0f);
}

template <Activation A>
FI_INLINE vf activate(vf x) {
  constexpr float kSlope = -1.59576912f * kLog2E;
  if constexpr (A == kGelu) return gelu(x);
  if constexpr (A == kGeluTanh) return over_one_plus_exp2(x, x * (kSlope + x * x * (kSlope * 0.044715f)));
  if constexpr (A == kSilu) return over_one_plus_exp2(x, x * -kLog2E);
  if constexpr (A == kQuickGelu) return over_one_plus_exp2(x, x * (-1.702f * kLog2E));
  if constexpr (A == kRelu) return vmax(vf{}, x);
  if constexpr (A == kRelu2) return vmax(vf{}, x) * x;
  return x;
}

FI_INLINE vf clamped_swiglu(vf gate, vf up, float alpha, float limit) {
  gate = vmin(splat(limit), gate), up = vmax(splat(-limit), vmin(splat(limit), up));
  return over_one_plus_exp2(gate, gate * (alpha * -kLog2E)) * (up + 1.0f);
}

// Applies the epilogue to `count` rows of c[][kPanel], the first of which is row `row`. `mean_terms`, if not null, has
// each row's x . mean, which is added to the outputs of mean-centered weight rows.
template <Activation A, bool kClampedSwiglu = false>
void apply_epilogue(const LinearParams& p, const float* c, int64_t row, int count, int64_t panel,
                    const float* mean_terms) {
  const int width = p.gated ? kPanel / 2 : kPanel;
  const int64_t stride = p.out_stride, columns = std::min<int64_t>(width, p.outputs - panel * width);
  const auto load_or = [&](const float* values, int i, float fallback) {
    return values ? load(values + panel * kPanel + i) : splat(fallback);
  };
  for (int i = 0; i < columns; i += kLanes) {
    const int n = int(std::min<int64_t>(kLanes, columns - i)), up_column = p.gated ? i + width : i;
    const vf scale = load_or(p.scales, i, 1), bias = load_or(p.bias, i, 0);
    const vf up_scale = load_or(p.scales, up_column, 1), up_bias = load_or(p.bias, up_column, 0);
    const vf centred = scale > 0 ? splat(1.0f) : vf{}, up_centred = up_scale > 0 ? splat(1.0f) : vf{};
    const float* residual = p.residual;
    float* out = p.out;
    for (int64_t r = 0, at = row * stride + panel * width + i; r < count; ++r, at += stride) {
      const float mean_term = mean_terms ? mean_terms[row + r] : 0;
      vf y = activate<A>(load(c + r * kPanel + i) * scale + (bias + mean_term * centred));
      if (up_column != i) {
        const vf up = load(c + r * kPanel + up_column) * up_scale + (up_bias + mean_term * up_centred);
        y = kClampedSwiglu ? clamped_swiglu(y, up, p.swiglu_alpha, p.swiglu_limit) : y * up;
      }
      if (residual) y += load(residual + at, n);
      store(out + at, y, n);
    }
  }
}

inline auto select_epilogue(const LinearParams& p) {
  constexpr decltype(&apply_epilogue<kNone>) kByActivation[] = {
      apply_epilogue<kNone>,  apply_epilogue<kGelu>, apply_epilogue<kGeluTanh>, apply_epilogue<kRelu>,
      apply_epilogue<kRelu2>, apply_epilogue<kSilu>, apply_epilogue<kQuickGelu>};
  return p.swiglu_limit > 0 ? apply_epilogue<kNone, true> : kByActivation[p.activation];
}

// Prefetches the operands of `apply_epilogue`. They are scattered, so each line would otherwise be a separate miss.
inline void prefetch_epilogue(const LinearParams& p, int64_t row, int count, int64_t panel) {
  if (p.scales) prefetch(p.scales + panel * kPanel, kPanel);
  if (p.bias) prefetch(p.bias + panel * kPanel, kPanel);
  for (int64_t r = row; r < row + count; ++r) {
    const int64_t at = r * p.out_stride + panel * (p.gated ? kPanel / 2 : kPanel);
    prefetch(p.out + at, p.gated ? kPanel / 2 : kPanel);
    if (p.residual) prefetch(p.residual + at, p.gated ? kPanel / 2 : kPanel);
  }
}

}  // namespace fi
