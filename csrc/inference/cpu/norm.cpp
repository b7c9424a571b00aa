// Each row is read from memory once; the passes for the variance and the result find it in the cache.
#include "params/norm.h"

#include "cpu/moments.h"
#include "cpu/rows.h"

namespace fi {
namespace {

// Copies `vector` + `added` as floats, padded to whole vectors. An absent one becomes `absent`, which keeps branches
// out of the loops over each row.
void expand(float* out, const NormParams& p, const void* vector, float absent, float added) {
  const int64_t padded = round_up(p.width, kLanes);
  if (!vector) return fill(out, padded, absent);
  store(out + padded - kLanes, vf{});
  to_float_row(out, vector, p.vector_type, 0, p.width);
  for (int64_t i = 0; added != 0 && i < padded; i += kLanes) store(out + i, load(out + i) + added);
}

// Writes term(i, n) to `s` in whole vectors, and returns the sum.
template <class Term>
FI_INLINE float gather(float* s, int64_t width, Term term) {
  float total = 0;
  for (int64_t block = 0; block < width; block += kSumBlock) {
    total += sum_vectors(std::min(kSumBlock, width - block), [&](int64_t i, int n) __attribute__((always_inline)) {
      const vf value = term(block + i, n);
      store(s + block + i, value);
      return value;
    });
  }
  return total;
}

// Subtracts `mean` from the row, and returns the moments of what is left: their mean is what rounding left out of
// the first. This pass leaves the memory bus idle, so it asks for the next row.
template <class T>
FI_INLINE Moments centre(float* s, int64_t width, float mean, bool centred, float epsilon, const T* next) {
  vf sum{}, squares{};
  for (int64_t block = 0; block < width; block += kSumBlock) {
    const int64_t end = std::min(block + kSumBlock, width);
    vf sum0{}, sum1{}, squares0{}, squares1{};
    int64_t i = block;
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      for (size_t k = 0; k < 2 * kLanes; k += 64 / sizeof(T)) __builtin_prefetch(next + i + k);
      const vf a = load(s + i) - mean, b = load(s + i + kLanes) - mean;
      store(s + i, a), store(s + i + kLanes, b);
      sum0 += a, sum1 += b;
      squares0 += a * a, squares1 += b * b;
    }
    for (; i < end; i += kLanes) {
      const vf a = first(load(s + i) - mean, int(end - i), 0);
      store(s + i, a);
      sum0 += a, squares0 += a * a;
    }
    sum += sum0 + sum1, squares += squares0 + squares1;
  }
  const float rest = centred ? reduce_add(sum) / width : 0;
  return {rest, 1 / std::sqrt(std::max(reduce_add(squares) / width - rest * rest, 0.0f) + epsilon)};
}

// Writes x + bias + residual to `s`, and to p.sum if that is wanted, and returns the sum over the row.
template <class T>
FI_INLINE float read_row(float* s, const NormParams& p, int64_t row, int64_t width, const float* bias) {
  const T* x = static_cast<const T*>(p.x) + row * p.x_stride;
  const T* residual = p.residual ? static_cast<const T*>(p.residual) + row * p.residual_stride : nullptr;
  const auto alone = [&](int64_t i, int n) { return load(x + i, n); };
  const auto fused = [&](int64_t i, int n) {
    const vf value = load(x + i, n) + load(bias + i);
    return residual ? value + load(residual + i, n) : value;
  };
  const float total = p.bias || residual ? gather(s, width, fused) : gather(s, width, alone);
  if (p.sum) {
    T* sum = static_cast<T*>(p.sum) + row * width;
    for_vectors(width, [&](int64_t i, int n) { store(sum + i, load(s + i), n); });
  }
  return total;
}

template <class T>
void norm(const NormParams& p, Context& context, bool centred) {
  const Range rows = context.share(p.step ? p.step->count : p.rows);
  if (rows.begin == rows.end) return;
  // Each pass ends in a chain of shuffles and divisions that the next waits for. Short rows therefore take each pass
  // in groups, and one row's arithmetic fills another's wait.
  constexpr int64_t kMostRows = 4;
  const int64_t width = p.width, padded = round_up(width, 16), group = std::clamp<int64_t>(1024 / padded, 1, kMostRows);
  float* gain = context.scratch<float>((3 + group) * padded);
  if (!gain) return;
  float *shift = gain + padded, *bias = shift + padded, *buffer = bias + padded;
  expand(gain, p, p.gain, 1, p.zero_centered ? 1 : 0);
  expand(shift, p, p.shift, -0.0f, 0);
  if (p.bias || p.residual) expand(bias, p, p.bias, -0.0f, 0);

  for (int64_t row = rows.begin; row < rows.end; row += group) {
    const int64_t count = std::min(group, rows.end - row);
    const auto ahead = [&](int64_t k) { return std::min(row + k + group, rows.end - 1); };
    float means[kMostRows];
    Moments rests[kMostRows];
    for (int64_t k = 0; k < count; ++k) {
      const float total = read_row<T>(buffer + k * padded, p, row + k, width, bias);
      means[k] = centred ? total / width : 0;
    }
    for (int64_t k = 0; k < count; ++k) {
      const T* next = static_cast<const T*>(p.x) + ahead(k) * p.x_stride;
      rests[k] = centre(buffer + k * padded, width, means[k], centred, p.epsilon, next);
    }
    for (int64_t k = 0; k < count; ++k) {
      const float* s = buffer + k * padded;
      const T* next = static_cast<T*>(p.out) + ahead(k) * width;
      const Moments rest = rests[k];
      write_row(static_cast<T*>(p.out) + (row + k) * width, width, [&](int64_t i) {
        __builtin_prefetch(next + i, 1);
        return (load(s + i) - rest.mean) * rest.scale * load(gain + i) + load(shift + i);
      });
    }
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
