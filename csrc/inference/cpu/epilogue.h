// The GEMM epilogue, which runs while a tile is still in L1: scale, bias, activation, gate and residual.
#pragma once

#include <algorithm>

#include "cpu/formats.h"

namespace fi {

// x / (1 + 2^power(x)), which is x times a sigmoid.
template <int N, class Power>
FI_INLINE void times_sigmoid(vf (&x)[N], Power power) {
  vf e[N];
  FI_UNROLL for (int i = 0; i < N; ++i) e[i] = vmin(splat(115.0f), power(x[i]));
  vexp2(e);
  FI_UNROLL for (int i = 0; i < N; ++i) x[i] /= 1.0f + e[i];
}

// relu(x) - |x| Phi(-|x|). The polynomial is a minimax fit of log2 Phi, which leaves the result within 3e-7.
template <int N>
FI_INLINE void gelu(vf (&x)[N]) {
  vf a[N], phi[N];
  FI_UNROLL for (int i = 0; i < N; ++i) a[i] = vmin(splat(6.0f), vabs(x[i]));
  polynomial(phi, a,
             {2.38614248e-5f, -6.89339708e-4f, 7.82349892e-3f, -5.30276559e-2f, -4.59041536e-1f, -1.15112185f, -1.0f});
  vexp2<false>(phi);
  FI_UNROLL for (int i = 0; i < N; ++i) x[i] = vmax(vf{}, x[i]) - a[i] * phi[i];
}

template <Activation A, int N>
FI_INLINE void activate(vf (&x)[N]) {
  constexpr float kSlope = -1.59576912f * kLog2E;
  if constexpr (A == kGelu) gelu(x);
  if constexpr (A == kGeluTanh) times_sigmoid(x, [](vf v) { return v * (kSlope + v * v * (kSlope * 0.044715f)); });
  if constexpr (A == kSilu) times_sigmoid(x, [](vf v) { return v * -kLog2E; });
  if constexpr (A == kQuickGelu) times_sigmoid(x, [](vf v) { return v * (-1.702f * kLog2E); });
  if constexpr (A == kRelu) FI_UNROLL for (vf& v : x) v = vmax(vf{}, v);
  if constexpr (A == kRelu2) FI_UNROLL for (vf& v : x) v *= vmax(vf{}, v);
}
template <Activation A>
FI_INLINE vf activate(vf x) {
  vf one[] = {x};
  return activate<A>(one), one[0];
}

// Applies the epilogue to one vector of columns in R rows. It is not inlined: in a loop, g++ would keep the
// activation's constants in the registers that the rows need.
template <Activation A, bool kClampedSwiglu, int R>
__attribute__((noinline)) void finish_rows(const LinearParams& p, const float* c, int64_t row, int64_t panel,
                                           int column, const float* mean_terms) {
  const auto read = [&](vf (&y)[R], int i) __attribute__((always_inline)) {
    const vf scale = p.scales ? load(p.scales + panel * kPanel + i) : splat(1.0f);
    const vf bias = p.bias ? load(p.bias + panel * kPanel + i) : vf{};
    FI_UNROLL for (int r = 0; r < R; ++r) {
      vf sum = bias;
      if (mean_terms) sum += scale > 0 ? splat(mean_terms[row + r]) : vf{};
      multiply_add(sum, load(c + r * kPanel + i), scale), y[r] = sum;
    }
  };
  vf y[R], up[R];
  read(y, column);
  activate<A>(y);
  if (p.gated) {
    read(up, column + kPanel / 2);
    if constexpr (kClampedSwiglu) {
      const vf limit = splat(p.swiglu_limit);
      FI_UNROLL for (vf& v : y) v = vmin(limit, v);
      FI_UNROLL for (vf& v : up) v = vmax(-limit, vmin(limit, v)) + 1.0f;
      times_sigmoid(y, [&](vf v) { return v * (p.swiglu_alpha * -kLog2E); });
    }
    FI_UNROLL for (int r = 0; r < R; ++r) y[r] *= up[r];
  }
  const int64_t output = panel * (p.gated ? kPanel / 2 : kPanel) + column, stride = p.out_stride;
  const int n = int(std::min<int64_t>(kLanes, p.outputs - output));
  const float* const residual = p.residual;
  float* const out = p.out;
  FI_UNROLL for (int r = 0; r < R; ++r) {
    const int64_t at = (row + r) * stride + output;
    vf result = y[r];
    pin(result);  // Otherwise g++ might fuse its last product with the addition for only some R.
    if (residual) result += load(residual + at, n);
    store(out + at, result, n);
  }
}

// Applies the epilogue to `count` rows of c[][kPanel], the first of which is row `row`. `mean_terms`, if not null, has
// each row's x . mean, which is added to the outputs of mean-centered weight rows.
template <Activation A, bool kClampedSwiglu = false>
void apply_epilogue(const LinearParams& p, const float* c, int64_t row, int count, int64_t panel,
                    const float* mean_terms) {
  const int width = p.gated ? kPanel / 2 : kPanel;
  for (int column = 0; column < std::min<int64_t>(width, p.outputs - panel * width); column += kLanes)
    for_groups<kRegisters >= 32 ? 6 : 4>(0, count, [&](int first, auto size) {
      finish_rows<A, kClampedSwiglu, size>(p, c + first * kPanel, row + first, panel, column, mean_terms);
    });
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
  const int width = p.gated ? kPanel / 2 : kPanel, last = width - kPanel / 2;  // The first and the last line.
  for (int64_t r = 0, at = row * p.out_stride + panel * width; r < count; ++r, at += p.out_stride) {
    prefetch_for_writing(p.out + at, 1), prefetch_for_writing(p.out + at + last, 1);
    if (p.residual) __builtin_prefetch(p.residual + at), __builtin_prefetch(p.residual + at + last);
  }
}

}  // namespace fi
