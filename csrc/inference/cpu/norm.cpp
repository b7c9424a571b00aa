// Each row is read from memory once; the passes for the variance and the result find it in the cache.
#include "params/norm.h"

#include "cpu/moments.h"
#include "cpu/rows.h"

namespace fi {
namespace {

// The operands of one value a column, as floats.
struct Vectors {
  const float* bias;
  const float* gain;
  const float* shift;
};

Vectors float_vectors(const NormParams& p, float* room, int64_t stride) {
  const auto floats = [&](const void* vector, float* copy, bool changed) -> const float* {
    if (!vector || (p.vector_type == kFp32 && !changed)) return static_cast<const float*>(vector);
    to_float_row(copy, vector, p.vector_type, 0, p.width);
    for (int64_t i = 0; changed && i < p.width; i += kLanes) store(copy + i, load(copy + i) + 1);
    return copy;
  };
  return {floats(p.bias, room, false), floats(p.gain, room + stride, p.zero_centered),
          floats(p.shift, room + 2 * stride, false)};
}

// The normalised row is (s - mean - remainder) * scale, where the remainder is what rounding left out of the mean.
struct Statistics {
  float remainder, scale;
};

FI_INLINE Statistics statistics(const float* s, int64_t width, float mean, bool centred, float epsilon) {
  vf sum{}, squares{};
  for (int64_t block = 0; block < width; block += kSumBlock) {
    const int64_t end = std::min(block + kSumBlock, width);
    vf sum0{}, sum1{}, squares0{}, squares1{};
    int64_t i = block;
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      const vf a = load(s + i) - mean, b = load(s + i + kLanes) - mean;
      sum0 += a, sum1 += b;
      squares0 += a * a, squares1 += b * b;
    }
    for_vectors(end - i, [&](int64_t j, int n) {
      const vf a = first(load(s + i + j) - mean, n, 0);
      sum0 += a, squares0 += a * a;
    });
    sum += sum0 + sum1, squares += squares0 + squares1;
  }
  const float remainder = centred ? reduce_add(sum) / width : 0;
  return {remainder, 1 / std::sqrt(std::max(reduce_add(squares) / width - remainder * remainder, 0.0f) + epsilon)};
}

template <class T>
void norm(const NormParams& p, Context& context, bool centred) {
  const Range rows = context.share(p.step ? p.step->count : p.rows);
  if (rows.begin == rows.end) return;
  const int64_t width = p.width, padded = round_up(width, 16);
  float* s = context.scratch<float>(4 * padded);
  if (!s) return;
  const Vectors v = float_vectors(p, s + padded, padded);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* x = static_cast<const T*>(p.x) + row * p.x_stride;
    const T* residual = p.residual ? static_cast<const T*>(p.residual) + row * p.residual_stride : nullptr;
    T* out = static_cast<T*>(p.out) + row * width;
    const bool more = row + 1 < rows.end;
    const T* next_x = more ? x + p.x_stride : x;
    T* next_out = more ? out + width : out;

    vf total{};
    for (int64_t block = 0; block < width; block += kSumBlock) {
      vf sum{};
      for_vectors(std::min(kSumBlock, width - block), [&](int64_t j, int n) {
        const int64_t i = block + j;
        __builtin_prefetch(next_out + i, 1);
        vf value = load(x + i, n);
        if (v.bias) value += load(v.bias + i, n);
        if (residual) value += load(residual + i, n);
        store(s + i, value);
        sum += value;
      });
      total += sum;
    }
    if (p.sum) {
      T* sum = static_cast<T*>(p.sum) + row * width;
      for_vectors(width, [&](int64_t i, int n) { store(sum + i, load(s + i), n); });
    }

    const float mean = centred ? reduce_add(total) / width : 0;
    const Statistics found = statistics(s, width, mean, centred, p.epsilon);
    for_vectors(width, [&](int64_t i, int n) {
      __builtin_prefetch(next_x + i);
      vf value = (load(s + i) - mean - found.remainder) * found.scale;
      if (v.gain) value *= load(v.gain + i, n);
      if (v.shift) value += load(v.shift + i, n);
      store(out + i, value, n);
    });
  }
}

template <class T>
void layer_norm(const NormParams& p, Context& context) { norm<T>(p, context, true); }
template <class T>
void rms_norm(const NormParams& p, Context& context) { norm<T>(p, context, false); }

FI_FLOAT_KERNELS(layer_norm, NormParams, layer_norm);
FI_FLOAT_KERNELS(rms_norm, NormParams, rms_norm);

}  // namespace
}  // namespace fi
