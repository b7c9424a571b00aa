// Sums along a row, and the mean and scale of a norm that is fused into another kernel.
#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace fi {

// Returns the sum of term(i, n) over the vectors of [0, count). Four accumulators hide the latency of the additions.
template <class Term>
FI_INLINE float sum_vectors(int64_t count, Term term) {
  vf a{}, b{}, c{}, d{};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    a += term(i, kLanes);
    b += term(i + kLanes, kLanes);
    c += term(i + 2 * kLanes, kLanes);
    d += term(i + 3 * kLanes, kLanes);
  }
  for_vectors(count - i, [&](int64_t j, int n) { a += first(term(i + j, n), n, 0); });
  return reduce_add((a + b) + (c + d));
}

// The normalised row is (x - mean) * scale.
struct Moments {
  float mean, scale;
};

// With `centred` false the mean is taken as zero, which is RMSNorm.
template <class T>
inline Moments moments(const T* x, int64_t width, bool centred, float epsilon) {
  const float mean = centred ? sum_vectors(width, [&](int64_t i, int n) { return load(x + i, n); }) / width : 0;
  const float squares = sum_vectors(width, [&](int64_t i, int n) {
    const vf deviation = load(x + i, n) - mean;
    return deviation * deviation;
  });
  return {mean, 1 / std::sqrt(squares / width + epsilon)};
}

}  // namespace fi
