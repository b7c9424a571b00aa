// Linear layers on quantized weights, and the LM head of a greedy step, which reads little more than half of its own.
#include <cmath>

#include "cpu/nibbles.h"
#include "cpu/product.h"

namespace fi {
namespace {

// The low nibbles are rounding errors, spread evenly over 16 steps. What they add to an output is then as good as
// normal, with this deviation for a unit scale and input; it passes seven deviations once in 10^12 times.
constexpr float kLowDeviation = 4.61f, kDeviations = 7;

// The largest of `out` + margin * |scale| over the outputs of a panel.
FI_INLINE float panel_top(const LinearParams& p, const float* out, int64_t panel, float margin) {
  vf top = splat(-kInfinity);
  for_vectors(std::min<int64_t>(kPanel, p.outputs - panel * kPanel), [&](int64_t offset, int n) {
    const int64_t i = panel * kPanel + offset;
    top = vmax(top, first(load(out + i, n) + vabs(load(p.scales + i)) * margin, n, -kInfinity));
  });
  return reduce_max(top);
}

// Only each row's largest output is sure to be that of `linear`, and the others to be smaller. All are estimated from
// the high nibbles, and then the panels that could hold the largest are multiplied in full.
void screened_linear(const LinearParams& p, Context& context) {
  const int64_t rows = p.step ? p.step->count : p.rows;
  if (rows == 0 || rows > 2) return linear<SplitInt8>(p, context);  // More rows are bound by arithmetic.
  float* tops = static_cast<float*>(context.shared_bytes(context.threads * rows * sizeof(float)));
  Product<HighNibbles> estimate(p, rows, context.threads);
  Product<SplitInt8> whole(p, rows, context.threads);
  if (!tops) return;
  if (!estimate.run(context)) return context.barrier();
  whole.use_rows_of(estimate);
  const Range mine = context.share(ceil_div(p.outputs, kPanel));
  for (int64_t row = 0; row < rows; ++row) {
    const float* out = p.out + row * p.outputs;
    float& top = tops[row * context.threads + context.thread] = -kInfinity;
    int64_t best = -1;
    for (int64_t panel = mine.begin; panel < mine.end; ++panel)
      if (const float found = panel_top(p, out, panel, 0); found > top) top = found, best = panel;
    if (best < 0) continue;
    whole.stream({best, best + 1});
    top = panel_top(p, out, best, 0);
  }
  context.barrier();
  for (int64_t row = 0; row < rows; ++row) {
    const float top = *std::max_element(tops + row * context.threads, tops + (row + 1) * context.threads);
    const float margin = kDeviations * kLowDeviation * estimate.encoded_norm(row);
    for (int64_t panel = mine.begin; panel < mine.end; ++panel)
      if (panel_top(p, p.out + row * p.outputs, panel, margin) >= top) whole.stream({panel, panel + 1});
  }
}

FI_KERNEL(linear_int8, LinearParams, linear<Int8>);
FI_KERNEL(linear_int8_split, LinearParams, linear<SplitInt8>);
FI_KERNEL(linear_int4, LinearParams, linear<Int4>);
FI_KERNEL(screened_linear_int8_split, LinearParams, screened_linear);
FI_KERNEL(grouped_linear_int8, GroupedParams, grouped_linear<Int8>);
FI_KERNEL(grouped_linear_int4, GroupedParams, grouped_linear<Int4>);

}  // namespace
}  // namespace fi
