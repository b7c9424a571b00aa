// Linear layers on quantized weights, and the LM head of a greedy step, which reads little more than half its weights.
#include <cmath>

#include "cpu/conv_product.h"
#include "cpu/grouped_product.h"
#include "cpu/nibbles.h"
#include "cpu/product.h"

namespace fi {
namespace {

// The low nibbles act as rounding errors, uniform over 16 steps. Their contribution to an output is then close to
// normal, with this standard deviation for a unit scale and input. It exceeds seven deviations once in 10^12 times.
constexpr float kLowNibbleStddev = 4.61f, kMarginStddevs = 7;

// Returns the largest `out` + margin * |scale| over the outputs of a panel.
FI_INLINE float panel_max(const LinearParams& p, const float* out, int64_t panel, float margin) {
  vf top = splat(-kInfinity);
  for_vectors(std::min<int64_t>(kPanel, p.outputs - panel * kPanel), [&](int64_t offset, int n) {
    const int64_t i = panel * kPanel + offset;
    top = vmax(top, first(load(out + i, n) + vabs(load(p.scales + i)) * margin, n, -kInfinity));
  });
  return reduce_max(top);
}

// A linear layer for argmax: each row's largest output equals that of `linear`, and the others are only known to be
// smaller. All outputs are estimated from the high nibbles, and the panels that could hold the largest are then
// multiplied in full.
void screened_linear(const LinearParams& p, Context& context) {
  const int64_t rows = p.step ? p.step->count : p.rows;
  if (rows == 0 || rows > 2) return linear<SplitInt8>(p, context);  // More rows are compute-bound.
  float* maxima = static_cast<float*>(context.shared_bytes(context.threads * rows * sizeof(float)));
  Gemm<HighNibbles> estimate(p, rows, context.threads);
  Gemm<SplitInt8> exact(p, rows, context.threads);
  if (!maxima) return;
  if (!estimate.run(context)) return context.barrier();
  exact.use_rows_of(estimate);
  const Range my_panels = context.share(ceil_div(p.outputs, kPanel));
  for (int64_t row = 0; row < rows; ++row) {
    const float* out = p.out + row * p.out_stride;
    float& top = maxima[row * context.threads + context.thread] = -kInfinity;
    int64_t best = -1;
    for (int64_t panel = my_panels.begin; panel < my_panels.end; ++panel)
      if (const float found = panel_max(p, out, panel, 0); found > top) top = found, best = panel;
    if (best < 0) continue;
    exact.stream({best, best + 1});
    top = panel_max(p, out, best, 0);
  }
  context.barrier();
  for (int64_t row = 0; row < rows; ++row) {
    const float top = *std::max_element(maxima + row * context.threads, maxima + (row + 1) * context.threads);
    const float margin = kMarginStddevs * kLowNibbleStddev * estimate.encoded_norm(row);
    for (int64_t panel = my_panels.begin; panel < my_panels.end; ++panel)
      if (panel_max(p, p.out + row * p.out_stride, panel, margin) >= top) exact.stream({panel, panel + 1});
  }
}

FI_KERNEL(linear_int8, LinearParams, linear<Int8>);
FI_KERNEL(linear_int8_split, LinearParams, linear<SplitInt8>);
FI_KERNEL(linear_int4, LinearParams, linear<Int4>);
FI_KERNEL(screened_linear_int8_split, LinearParams, screened_linear);
FI_KERNEL(grouped_linear_int8, GroupedParams, grouped_linear<Int8>);
FI_KERNEL(grouped_linear_int4, GroupedParams, grouped_linear<Int4>);
FI_KERNEL(conv_product_int8, ConvProductParams, conv_product<Int8>);

}  // namespace
}  // namespace fi
