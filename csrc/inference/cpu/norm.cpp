// LayerNorm and RMSNorm. One loop reads a row and writes an earlier one, so that memory is kept as busy as in a copy.
#include "params/norm.h"

#include "cpu/moments.h"
#include "cpu/rows.h"

namespace fi {
namespace {

// Copies `vector` + `added` as floats, padded to whole vectors. A null `vector` becomes `fallback`, which keeps
// branches out of the loops over each row.
void expand(float* out, const NormParams& p, const void* vector, float fallback, float added) {
  const int64_t padded = round_up(p.width, kLanes);
  if (!vector) return fill(out, padded, fallback);
  store(out + padded - kLanes, vf{});
  to_float_row(out, vector, p.vector_type, 0, p.width);
  for (int64_t i = 0; added != 0 && i < padded; i += kLanes) store(out + i, load(out + i) + added);
}

struct MeanVariance {
  float mean, variance;
};

// Writes term(i, n) to `s` in whole vectors, and returns its mean and variance. With `centred` false the mean is taken
// as zero. on_pair(i) runs between the loads and the stores of every two whole vectors: a load that follows a store
// waits for it if their addresses are a multiple of 4 KB apart (4K aliasing), as those of rows often are.
template <class Term, class OnPair>
FI_INLINE MeanVariance store_and_measure(float* s, int64_t width, bool centred, Term term, OnPair on_pair) {
  vf sum{}, squares{};
  for (int64_t block = 0; block < width; block += kSumBlock) {
    const int64_t end = std::min(block + kSumBlock, width);
    vf sum0{}, sum1{}, squares0{}, squares1{};
    int64_t i = block;
    for (; i + kPair <= end; i += kPair) {
      const vf a = term(i, kLanes), b = term(i + kLanes, kLanes);
      on_pair(i);
      store(s + i, a), store(s + i + kLanes, b);
      sum0 += a, sum1 += b;
      squares0 += a * a, squares1 += b * b;
    }
    for (; i < end; i += kLanes) {
      const int n = int(std::min<int64_t>(kLanes, end - i));
      const vf a = first(term(i, n), n, 0);
      store(s + i, a);
      sum0 += a, squares0 += a * a;
    }
    sum += sum0 + sum1, squares += squares0 + squares1;
  }
  const float mean = centred ? reduce_add(sum) / width : 0;
  return {mean, reduce_add(squares) / width - mean * mean};
}

// Writes x + bias + residual to `s`, and to p.sum if that is not null. Returns the row's moments.
template <class T, class OnPair>
FI_INLINE Moments read_row(float* s, const NormParams& p, int64_t row, int64_t width, const float* bias, bool centred,
                           OnPair on_pair) {
  const T* x = static_cast<const T*>(p.x) + row * p.x_stride;
  const T* residual = p.residual ? static_cast<const T*>(p.residual) + row * p.residual_stride : nullptr;
  const auto unfused = [&](int64_t i, int n) { return load(x + i, n); };
  const auto fused = [&](int64_t i, int n) {
    const vf value = load(x + i, n) + load(bias + i);
    return residual ? value + load(residual + i, n) : value;
  };
  MeanVariance stats = p.bias || residual ? store_and_measure(s, width, centred, fused, on_pair)
                                          : store_and_measure(s, width, centred, unfused, on_pair);
  if (p.sum) {
    T* sum = static_cast<T*>(p.sum) + row * width;
    for_vectors(width, [&](int64_t i, int n) { store(sum + i, load(s + i), n); });
  }
  // The variance is a difference, which loses at most one bit while the mean is within one deviation of zero. Any
  // other row has its mean subtracted and is measured again; the new mean is what rounding left out of the first.
  if (centred && !(stats.mean * stats.mean <= stats.variance && stats.variance < kInfinity)) {
    const float mean = stats.mean;
    stats = store_and_measure(s, width, true, [&](int64_t i, int) { return load(s + i) - mean; }, [](int64_t) {});
  }
  return {stats.mean, 1 / std::sqrt(std::max(stats.variance, 0.0f) + p.epsilon)};
}

template <class T>
void norm(const NormParams p, Context& context, bool centred) {
  const Range rows = context.share(p.step ? p.step->count : p.rows);
  if (rows.begin == rows.end) return;
  const int64_t width = p.width, padded = round_up(width, 16);
  float* gain = context.scratch<float>(5 * padded);
  if (!gain) return;
  float *shift = gain + padded, *bias = shift + padded, *buffer = bias + padded;
  expand(gain, p, p.gain, 1, p.zero_centered ? 1 : 0);
  expand(shift, p, p.shift, -0.0f, 0);
  if (p.bias || p.residual) expand(bias, p, p.bias, -0.0f, 0);
  const bool streams = !p.step && p.out != p.x && bypasses_cache(static_cast<T*>(p.out), p.rows, width);
  constexpr int64_t kAhead = 4096 / sizeof(T);  // How far ahead to prefetch.

  // A row's moments end in a chain of shuffles and divisions. The row is written two rows later, to hide that latency.
  // The new row takes its place as it goes, so that the stores find their lines in L1 even if a row does not fit there.
  struct Pending {
    float* values;
    Moments moments;
  } oldest{buffer, {}}, newest{buffer + padded, {}};
  for (int64_t row = rows.begin; row < rows.end + 2; ++row) {
    const bool reads = row < rows.end, writes = row >= rows.begin + 2;
    T* out = static_cast<T*>(p.out) + (writes ? row - 2 : 0) * width;
    const auto result = [&](int64_t i) {
      return (load(oldest.values + i) - oldest.moments.mean) * oldest.moments.scale * load(gain + i) + load(shift + i);
    };
    const int64_t rest = reads ? width - width % kPair : 0;  // Where `write_pair` stops.
    if (writes) write_row(out + rest, width - rest, [&](int64_t i) { return result(rest + i); });
    if (reads) {
      const T* x = static_cast<const T*>(p.x) + row * p.x_stride;
      const auto write_pair = [&](int64_t i) __attribute__((always_inline)) {
        prefetch_pair(x + i + kAhead);
        if (p.residual) prefetch_pair(static_cast<const T*>(p.residual) + row * p.residual_stride + i + kAhead);
        if (!writes) return;
        if (streams) return store_pair<true>(out + i, result(i), result(i + kLanes));
        prefetch_pair(out + i + kAhead);
        store_pair(out + i, result(i), result(i + kLanes));
      };
      oldest.moments = read_row<T>(oldest.values, p, row, width, bias, centred, write_pair);
    }
    std::swap(oldest, newest);
  }
  if (streams) finish_streams();
}

template <class T>
void layer_norm(const NormParams& p, Context& context) { norm<T>(p, context, true); }
template <class T>
void rms_norm(const NormParams& p, Context& context) { norm<T>(p, context, false); }

FI_FLOAT_KERNELS(layer_norm, NormParams, layer_norm);
FI_FLOAT_KERNELS(rms_norm, NormParams, rms_norm);

}  // namespace
}  // namespace fi
