// Quantizes rows of a matrix into panels, with the codes and scales that `encode` in weights/quantized.py gives.
// Other back ends run that method itself: a GPU needs no kernel for it.
#include <cfloat>

#include "cpu/formats.h"
#include "cpu/team.h"

namespace fi {
namespace {

// The kernel's suffix is the dtype of x.
struct QuantizeParams {
  int64_t rows, inputs;  // Whole panels of rows.
  const void* x;         // [rows, inputs], in the order of the stored rows.
  uint8_t* weight;       // The first output panel.
  float* scales;         // [rows]
  const float* columns;  // [inputs] or null.
  const float* mean;     // [inputs] for a mean-centered matrix, else null.

  FI_FIELDS(rows, inputs, x, weight, scales, columns, mean)
};

constexpr int kGroup = 16;  // Rows that one thread takes together: their lanes fill whole cache lines of a panel.

constexpr bool is_negative(int row, int column) { return __builtin_parity(row & column); }

// Multiplies x by the orthonormal Hadamard matrix, in place. It sums in the order of the inputs, as torch's matmul
// does. The fast transform rounds differently, and would give each back end different weights.
FI_INLINE void rotate_block(float* x, const vf (&signs)[kLanes]) {
  vf sums[kBlockVectors] = {};
  _Pragma("GCC unroll 64") for (int k = 0; k < kBlock; ++k) {
    const vf term = splat(x[k]) * signs[k % kLanes];
    FI_UNROLL for (int v = 0; v < kBlockVectors; ++v)
      sums[v] = is_negative(k / kLanes, v) ? sums[v] - term : sums[v] + term;
  }
  FI_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(x + v * kLanes, sums[v]);
}

// Subtracts the mean from the row, unless that would increase its norm. Returns true if the row is left unchanged.
bool centre_row(const QuantizeParams& p, float* row, const float* mean) {
  vf dot_mean{}, squares{};
  for (int64_t i = 0; i < p.inputs; i += kLanes) {
    const vf m = load(mean + i);
    dot_mean += load(row + i) * m, squares += m * m;
  }
  if (2 * reduce_add(dot_mean) <= reduce_add(squares)) return true;
  for (int64_t i = 0; i < p.inputs; i += kLanes) store(row + i, load(row + i) - load(mean + i));
  return false;
}

FI_INLINE vf rounded(vf v) {
  pin(v);  // Rounded to fp32 before it is rounded to an integer, as in torch.
  return v + kRounder - kRounder;
}

// Writes x to `row` as integers up to `range`, and returns their scale. `row` must hold the padded width.
template <class T>
float scale_row(const QuantizeParams& p, const T* x, float* row, const float* mean, float range) {
  const int64_t width = round_up(p.inputs, kBlock);
  std::fill(row + width - kBlock, row + width, 0.0f);
  for_vectors(p.inputs, [&](int64_t i, int n) {
    store(row + i, p.columns ? load(x + i, n) / load(p.columns + i, n) : load(x + i, n), n);
  });
  const bool keeps_mean = p.mean && centre_row(p, row, mean);

  vf signs[kLanes];
  for (int k = 0; k < kLanes; ++k)
    for (int lane = 0; lane < kLanes; ++lane) signs[k][lane] = is_negative(k, lane) ? -0.125f : 0.125f;
  for (int64_t i = 0; i < width; i += kBlock) rotate_block(row + i, signs);

  float scale = largest_magnitude(width, [&](int64_t i, int) { return load(row + i); }) / range;
  if (p.mean) scale = keeps_mean ? -scale : std::max(scale, FLT_MIN);
  const float factor = scale != 0 ? 1 / scale : 0;
  for (int64_t i = 0; i < width; i += kLanes) {
    const vf v = rounded(load(row + i) * factor);
    store(row + i, vabs(v) <= range ? v : vf{});  // Non-finite values become 0; the row's scale is then non-finite.
  }
  return scale;
}

// Packs each 8 values, all below 16, into one 32-bit lane.
FI_INLINE void store_nibbles(const uint8_t* values, int64_t count, uint8_t* out) {
  for (int64_t i = 0; i < count; i += 8)
    store_bits(out + i / 2, load_bits<uint32_t>(values + i) | load_bits<uint32_t>(values + i + 4) << 4);
}

// Each target format has kRange, the largest magnitude in a scaled row; bytes(), the size of a row in a panel; and
// encode(), which writes those bytes.
struct ToInt8 {
  static constexpr float kRange = 127;
  static int64_t bytes(int64_t width) { return width; }
  static void encode(const float* row, int64_t width, uint8_t* out) {
    for (int64_t i = 0; i < width; i += kLanes) store_bytes(out + i, __builtin_convertvector(load(row + i), vi));
    for (int64_t i = 0; i < width; i += 8) store_bits(out + i, load_bits<uint64_t>(out + i) ^ 0x8080808080808080);
  }
};

struct ToSplitInt8 : ToInt8 {
  static void encode(const float* row, int64_t width, uint8_t* out) {
    for (int64_t start = 0; start < width; start += kBlock) {
      uint8_t codes[kBlock], high[kBlock];
      ToInt8::encode(row + start, kBlock, codes);
      for (int i = 0; i < kBlock; ++i) high[i] = codes[i] >> 4, codes[i] &= 15;
      store_nibbles(high, kBlock, out + start / 2), store_nibbles(codes, kBlock, out + (width + start) / 2);
    }
  }
};

struct ToInt4 {
  static constexpr float kRange = 63 * 112;
  static int64_t bytes(int64_t width) { return group_bytes(width / kBlock) + width / 2; }

  // Every term is an integer that fp32 holds exactly, so the order of summation cannot change which scale is chosen.
  static float squared_error(const FloatBlock& x, float scale) {
    FloatBlock nearest;
    FI_UNROLL for (vf& v : nearest) v = splat(kInfinity);
    for (const int8_t level : kInt4Levels)
      FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) nearest[i] = vmin(nearest[i], vabs(x[i] - level * scale));
    vf sum{};
    FI_UNROLL for (const vf v : nearest) sum += v * v;
    return reduce_add(sum);
  }

  static void encode(const float* row, int64_t width, uint8_t* out) {
    const int64_t header = group_bytes(width / kBlock);
    std::fill_n(out, header, 0);
    for (int64_t block = 0; block < width / kBlock; ++block) {
      FloatBlock x;
      vf maxima{}, minima{};
      FI_UNROLL for (int i = 0; i < kBlockVectors; ++i)
        x[i] = load(row + block * kBlock + i * kLanes), maxima = vmax(maxima, x[i]), minima = vmin(minima, x[i]);
      const float top = reduce_max(maxima), bottom = reduce_max(-minima), sign = top >= bottom ? 1 : -1;
      FI_UNROLL for (vf& v : x) v *= sign;
      float best_scale = 1, best_error = kInfinity;
      for (int step = 28; step <= 36; ++step) {
        const float scale = std::max(1, (int(std::max(top, bottom)) * step + 63 * 16) / (63 * 32));
        if (const float error = squared_error(x, scale); error < best_error) best_error = error, best_scale = scale;
      }
      uint8_t codes[kBlock];
      for (int i = 0; i < kBlockVectors; ++i) {
        vi code{};
        FI_UNROLL for (int k = 0; k < 15; ++k) code -= x[i] > (kInt4Levels[k] + kInt4Levels[k + 1]) * 0.5f * best_scale;
        store_bytes(codes + i * kLanes, code);
      }
      out[block] = uint8_t(int(sign * best_scale));
      store_nibbles(codes, kBlock, out + header + block * kBlock / 2);
    }
  }
};

// Transposes kGroup rows of codes, `stride` apart, into their lanes in each of a panel's `lines`.
void store_group(const uint8_t* codes, int64_t stride, int64_t lines, uint8_t* panel) {
  for (int64_t line = 0; line < lines; line += kLanes) {
    for (int row = 0; row < kGroup; row += kLanes) {
      vf square[kLanes];
      FI_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = load_bits<vf>(codes + (row + k) * stride + 4 * line);
      transpose(square);
      FI_UNROLL for (int k = 0; k < kLanes; ++k)
        if (line + k < lines) store_bits(panel + ((line + k) * kPanel + row) * 4, square[k]);
    }
  }
}

template <class To, class T>
void quantize(const QuantizeParams& p, Context& context) {
  const int64_t width = round_up(p.inputs, kBlock), bytes = To::bytes(width);
  float* row = context.scratch<float>(2 * width + kGroup * width / 4);
  if (!row) return;
  float* mean = row + width;
  uint8_t* codes = reinterpret_cast<uint8_t*>(mean + width);
  for (int64_t i = 0; p.mean && i < width; ++i) mean[i] = i < p.inputs ? p.mean[i] / p.columns[i] : 0;

  const Range groups = context.share(p.rows / kGroup);
  for (int64_t start = groups.begin * kGroup; start < groups.end * kGroup; start += kGroup) {
    const T* x = static_cast<const T*>(p.x) + start * p.inputs;
    for (int r = 0; r < kGroup; ++r) {
      p.scales[start + r] = scale_row(p, x + r * p.inputs, row, mean, To::kRange);
      To::encode(row, width, codes + r * width);
    }
    store_group(codes, width, bytes / 4, p.weight + start / kPanel * kPanel * bytes + start % kPanel * 4);
  }
}

template <class T>
void to_int8(const QuantizeParams& p, Context& context) { quantize<ToInt8, T>(p, context); }
template <class T>
void to_split_int8(const QuantizeParams& p, Context& context) { quantize<ToSplitInt8, T>(p, context); }
template <class T>
void to_int4(const QuantizeParams& p, Context& context) { quantize<ToInt4, T>(p, context); }

constexpr int kCandidates = 32, kCandidateVectors = kCandidates / kLanes;

// Rounds one block of each row to int4 with error feedback, as `_search_in_torch` in weights/error_feedback.py does.
struct SearchParams {
  int64_t rows;
  const float* x;           // [rows, kBlock]
  const float* candidates;  // [rows, kCandidates]: the scales to try.
  const float* feedback;    // [kBlock, kBlock]: row k has the share of each later value's error that value k takes on.
  const float* costs;       // [kBlock]: the weight of each value's squared rounding error.
  float* levels;            // [rows, kBlock]
  float* scales;            // [rows]

  FI_FIELDS(rows, x, candidates, feedback, costs, levels, scales)
};

FI_INLINE vf nearest_level(vf x) {
  vf level = splat(float(kInt4Levels[0]));
  FI_UNROLL for (int k = 1; k < 16; ++k)
    level = x > (kInt4Levels[k - 1] + kInt4Levels[k]) * 0.5f ? splat(float(kInt4Levels[k])) : level;
  return level;
}

// Each candidate has a lane, because the values of a block must be rounded one after another.
void search_int4(const SearchParams& p, Context& context) {
  const Range rows = context.share(p.rows);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float *x = p.x + row * kBlock, *candidates = p.candidates + row * kCandidates;
    vf errors[kBlock][kCandidateVectors], inverses[kCandidateVectors];
    float levels[kBlock][kCandidates], totals[kCandidates] = {};
    FI_UNROLL for (int v = 0; v < kCandidateVectors; ++v) inverses[v] = 1.0f / load(candidates + v * kLanes);
    for (int k = kBlock - 1; k >= 0; --k) {
      vf wanted[kCandidateVectors];
      FI_UNROLL for (vf& sum : wanted) sum = splat(x[k]);
      // The newest error comes last, so that the other terms need not wait for it.
      for (int j = kBlock - 1; j > k; --j)
        FI_UNROLL for (int v = 0; v < kCandidateVectors; ++v) wanted[v] += p.feedback[k * kBlock + j] * errors[j][v];
      FI_UNROLL for (int v = 0; v < kCandidateVectors; ++v) {
        const vf level = nearest_level(wanted[v] * inverses[v]), rounded = level * load(candidates + v * kLanes);
        const vf miss = wanted[v] - rounded;
        errors[k][v] = x[k] - rounded;
        store(levels[k] + v * kLanes, level);
        store(totals + v * kLanes, load(totals + v * kLanes) + p.costs[k] * miss * miss);
      }
    }
    const int64_t best = std::min_element(totals, totals + kCandidates) - totals;
    for (int k = 0; k < kBlock; ++k) p.levels[row * kBlock + k] = levels[k][best];
    p.scales[row] = candidates[best];
  }
}

FI_KERNEL(search_int4, SearchParams, search_int4);
FI_FLOAT_KERNELS(quantize_int8, QuantizeParams, to_int8);
FI_FLOAT_KERNELS(quantize_int8_split, QuantizeParams, to_split_int8);
FI_FLOAT_KERNELS(quantize_int4, QuantizeParams, to_int4);

}  // namespace
}  // namespace fi
