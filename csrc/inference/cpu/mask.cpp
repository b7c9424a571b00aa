// Masking only moves bits, so the two 16-bit types differ in nothing but how the value is rounded.
#include "params/mask.h"

#include "cpu/rows.h"

namespace fi {
namespace {

// out = flags ? value : x, on integers, which keeps a NaN's payload.
template <class Bits>
void blend(Bits* out, const Bits* x, const uint8_t* flags, Bits value, int64_t count) {
  constexpr int kCount = sizeof(vf) / sizeof(Bits);
  typedef Bits Vector __attribute__((vector_size(sizeof(vf))));
  int64_t i = 0;
  for (; i + kCount <= count; i += kCount)
    store_bits(out + i, widen_bytes<Vector>(flags + i) != 0 ? value + Vector{} : load_bits<Vector>(x + i));
  for (; i < count; ++i) out[i] = flags[i] ? value : x[i];
}

template <class T>
void mask(const FillParams& p, Context& context) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  const T rounded = from_float<T>(p.value);
  const Bits value = load_bits<Bits>(&rounded);
  // Threads split the work by elements, since the whole tensor may be one row.
  const Range part = context.share(p.size0 * p.size1 * p.size2 * p.width);
  RowIndex index(part.begin / p.width, p.size1, p.size2);
  for (int64_t at = part.begin, column = at % p.width; at < part.end; column = 0, index.advance()) {
    const int64_t count = std::min(p.width - column, part.end - at);
    const Bits* x = static_cast<const Bits*>(p.x) + index.offset(p.x_stride0, p.x_stride1, p.x_stride2) + column;
    const uint8_t* flags = p.mask + index.offset(p.mask_stride0, p.mask_stride1, p.mask_stride2);
    Bits* out = static_cast<Bits*>(p.out) + at;
    if (p.mask_stride3) blend(out, x, flags + column, value, count);
    else if (*flags) fill(static_cast<T*>(p.out) + at, count, p.value);
    else if (out != x) std::memcpy(out, x, count * sizeof(T));
    at += count;
  }
}

template <class T>
void mask_attention(const AttentionMaskParams& p, Context& context) {
  const Range rows = context.share(p.batch * p.queries);
  T* padding = context.scratch<T>(p.keys);  // The mask row of a query that only padding restricts.
  if (!padding) return;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t query = row % p.queries;
    if (row == rows.begin || query == 0) {
      const uint8_t* keep = p.keep + row / p.queries * p.keys;
      for_vectors(p.keys, [&](int64_t i, int n) {
        store(padding + i, load_flags(keep + i, n) ? vf{} : splat(p.hidden), n);
      });
    }
    const Range visible = visible_key_range(query, p.queries, p.keys, p.causal, p.window);
    T* out = static_cast<T*>(p.out) + row * p.keys;
    fill(out, visible.begin, p.hidden);
    std::memcpy(out + visible.begin, padding + visible.begin, (visible.end - visible.begin) * sizeof(T));
    fill(out + visible.end, p.keys - visible.end, p.hidden);
  }
}

// Returns the part of [start, start + width) inside `bounds`, which are not negative. No intermediate can overflow.
Range clip(int64_t start, int64_t width, Range bounds) {
  if (width <= 0 || start >= bounds.end) return {0, 0};
  const int64_t end = start < 0 ? start + width : start + std::min(width, bounds.end - start);
  return {std::max(start, bounds.begin), std::min(end, bounds.end)};
}

template <class T>
void fill_rectangle(const SpansParams& p, T* sample, Range bins, Range frames) {
  if (bins.begin >= bins.end || frames.begin >= frames.end) return;
  T* corner = sample + bins.begin * p.bin_stride + frames.begin * p.frame_stride;
  int64_t lines = bins.end - bins.begin, length = frames.end - frames.begin, gap = p.bin_stride, step = p.frame_stride;
  if (gap < step) std::swap(lines, length), std::swap(gap, step);  // A transposed spectrogram.
  const T value = from_float<T>(p.value);
  for (int64_t line = 0; line < lines; ++line) {
    if (step == 1) fill(corner + line * gap, length, p.value);
    else for (int64_t i = 0; i < length; ++i) corner[line * gap + i * step] = value;
  }
}

template <class T>
void mask_spans(const SpansParams& p, Context& context) {
  // Threads split the work by bins, so that no element has two writers and one long sample still uses every thread.
  const Range part = context.share(p.batch * p.bins);
  for (int64_t b = part.begin / p.bins; b * p.bins < part.end; ++b) {
    const Range bins{std::max<int64_t>(part.begin - b * p.bins, 0), std::min(part.end - b * p.bins, p.bins)};
    const Range frames{0, p.lengths ? std::clamp<int64_t>(p.lengths[b], 0, p.frames) : p.frames};
    T* sample = static_cast<T*>(p.x) + b * p.batch_stride;
    for (int64_t i = b * p.freq_spans; i < (b + 1) * p.freq_spans; ++i)
      fill_rectangle(p, sample, clip(p.freq_starts[i], p.freq_widths[i], bins), {0, p.frames});
    for (int64_t i = b * p.time_spans; i < (b + 1) * p.time_spans; ++i)
      fill_rectangle(p, sample, bins, clip(p.time_starts[i], p.time_widths[i], frames));
  }
}

FI_FLOAT_KERNELS(mask, FillParams, mask);
FI_FLOAT_KERNELS(mask_attention, AttentionMaskParams, mask_attention);
FI_FLOAT_KERNELS(mask_spans, SpansParams, mask_spans);

}  // namespace
}  // namespace fi
