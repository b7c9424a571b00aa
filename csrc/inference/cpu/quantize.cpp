// Packs rows of a matrix into int8 panels, with the codes and scales that _Int8.encode in weights/formats.py gives.
// Other back ends run that method itself: a GPU needs no kernel for it.
#include <cfloat>

#include "cpu/formats.h"
#include "cpu/team.h"

namespace fi {
namespace {

// The kernel's suffix is the type of x.
struct QuantizeParams {
  int64_t rows, inputs;  // Whole panels of rows.
  const void* x;         // [rows, inputs], in the order of the stored rows.
  uint8_t* weight;       // The first of their panels.
  float* scales;         // [rows]
  const float* columns;  // Of a conditioned matrix: [inputs]. Else null.
  const float* mean;

  FI_FIELDS(rows, inputs, x, weight, scales, columns, mean)
};

constexpr int kGroup = 16;  // Rows that one thread takes together: their lanes fill whole cache lines of a panel.

constexpr bool is_negative(int row, int column) { return __builtin_parity(row & column); }

// x times the orthonormal Hadamard matrix, in place. It sums in the order of the inputs, as torch's matrix product
// does. The fast transform rounds differently, and would give each back end its own weights.
FI_INLINE void rotate_block(float* x, const vf (&signs)[kLanes]) {
  vf sums[kBlockVectors] = {};
  _Pragma("GCC unroll 64") for (int k = 0; k < kBlock; ++k) {
    const vf term = splat(x[k]) * signs[k % kLanes];
    FI_UNROLL for (int v = 0; v < kBlockVectors; ++v)
      sums[v] = is_negative(k / kLanes, v) ? sums[v] - term : sums[v] + term;
  }
  FI_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(x + v * kLanes, sums[v]);
}

// Divides by the columns, and takes the mean out unless that would make the row larger. Returns whether it stays in.
bool condition_row(const QuantizeParams& p, float* row, const float* mean) {
  vf along{}, squares{};
  for_vectors(p.inputs, [&](int64_t i, int n) {
    const vf v = first(load(row + i, n) / load(p.columns + i, n), n, 0), m = load(mean + i);
    store(row + i, v);
    along += v * m, squares += m * m;
  });
  if (2 * reduce_add(along) <= reduce_add(squares)) return true;
  for (int64_t i = 0; i < p.inputs; i += kLanes) store(row + i, load(row + i) - load(mean + i));
  return false;
}

// Returns the row's scale. `row` has room for its padded width.
template <class T>
float encode_row(const QuantizeParams& p, const T* x, float* row, const float* mean, int8_t* codes) {
  const int64_t width = round_up(p.inputs, kBlock);
  std::fill(row + width - kBlock, row + width, 0.0f);
  for_vectors(p.inputs, [&](int64_t i, int n) { store(row + i, load(x + i, n), n); });
  const bool keeps_mean = p.mean && condition_row(p, row, mean);

  vf signs[kLanes], largest{}, not_finite{};
  for (int k = 0; k < kLanes; ++k)
    for (int lane = 0; lane < kLanes; ++lane) signs[k][lane] = is_negative(k, lane) ? -0.125f : 0.125f;
  for (int64_t i = 0; i < width; i += kBlock) rotate_block(row + i, signs);
  for (int64_t i = 0; i < width; i += kLanes) {
    largest = vmax(largest, vabs(load(row + i)));
    not_finite += load(row + i) * 0.0f;  // A maximum would drop a NaN.
  }

  float scale = reduce_max(largest) / 127 + reduce_add(not_finite);
  if (p.mean) scale = keeps_mean ? -scale : std::max(scale, FLT_MIN);
  const float factor = scale != 0 ? 1 / scale : 0;
  for (int64_t i = 0; i < width; i += kLanes) {
    vf scaled = load(row + i) * factor;
    pin(scaled);  // Rounded to fp32 before it is rounded to an integer, as in torch.
    store_bytes(codes + i, (vi)((vu)(scaled + kRounder) - (vu)splat(kRounder)));
  }
  return scale;
}

// From kGroup rows of codes to their place in each line of a panel.
void store_group(const int8_t* codes, int64_t width, uint8_t* panel) {
  for (int64_t line = 0; line < width / 4; line += kLanes) {
    for (int row = 0; row < kGroup; row += kLanes) {
      vf square[kLanes];
      FI_UNROLL for (int k = 0; k < kLanes; ++k)
        square[k] = (vf)(load_bits<vu>(codes + (row + k) * width + 4 * line) ^ 0x80808080);
      transpose(square);
      FI_UNROLL for (int k = 0; k < kLanes; ++k) store_bits(panel + ((line + k) * kPanel + row) * 4, square[k]);
    }
  }
}

template <class T>
void quantize(const QuantizeParams& p, Context& context) {
  const int64_t width = round_up(p.inputs, kBlock);
  float* row = context.scratch<float>(2 * width + kGroup * width / 4);
  if (!row) return;
  float* mean = row + width;
  int8_t* codes = reinterpret_cast<int8_t*>(mean + width);
  for (int64_t i = 0; p.mean && i < width; ++i) mean[i] = i < p.inputs ? p.mean[i] / p.columns[i] : 0;

  const Range groups = context.share(p.rows / kGroup);
  for (int64_t start = groups.begin * kGroup; start < groups.end * kGroup; start += kGroup) {
    const T* x = static_cast<const T*>(p.x) + start * p.inputs;
    for (int r = 0; r < kGroup; ++r)
      p.scales[start + r] = encode_row(p, x + r * p.inputs, row, mean, codes + r * width);
    store_group(codes, width, p.weight + start / kPanel * kPanel * width + start % kPanel * 4);
  }
}

FI_FLOAT_KERNELS(quantize_int8, QuantizeParams, quantize);

}  // namespace
}  // namespace fi
