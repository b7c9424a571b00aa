// The mean and scale of a norm, for the norm kernels and the GEMM prologue.
#pragma once

#include "cuda/team.cuh"

namespace fi {

// The normalised row is ((x - mean) - mean_error) * scale, where `mean_error` is what rounding left out of the mean.
struct Moments {
  float mean = 0, mean_error = 0, scale = 1;

  FI_DEVICE float operator()(float x) const { return ((x - mean) - mean_error) * scale; }
};

// A team that is one warp, whatever the block's other warps do.
struct Warp {
  template <class Op>
  FI_DEVICE float reduce(float value, Op op) const { return reduce_lanes(value, op); }
};

// `visit(f)` calls f on each of this thread's elements. Every thread of a Team's block, or of the Warp, must call this.
template <class Threads, class Visit>
FI_DEVICE Moments moments(const Threads& team, int64_t width, bool centred, float epsilon, Visit visit) {
  Moments m;
  float sum = 0, squares = 0;
  if (centred) {
    visit([&](float x) { sum += x; });
    m.mean = team.reduce(sum, Sum()) / float(width);
    sum = 0;
  }
  visit([&](float x) {
    const float deviation = x - m.mean;
    sum += deviation, squares += deviation * deviation;
  });
  if (centred) m.mean_error = team.reduce(sum, Sum()) / float(width);
  const float variance = team.reduce(squares, Sum()) / float(width) - m.mean_error * m.mean_error;
  m.scale = 1 / sqrtf((variance < 0 ? 0 : variance) + epsilon);  // Unlike fmaxf, this keeps a NaN.
  return m;
}

}  // namespace fi
