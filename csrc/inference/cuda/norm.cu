// LayerNorm and RMSNorm. A team of threads holds a row in registers, so it is read once. A longer row is read again for
// each pass.
#include "params/norm.h"

#include "cuda/moments.cuh"
#include "cuda/pack.cuh"

namespace fi {
namespace {

template <class T, int N>
FI_DEVICE void read_vector(float (&values)[N], const NormParams& p, const void* vector, int64_t at, int count) {
  if (sizeof(T) == 4 || p.vector_type == kFp32) read(values, static_cast<const float*>(vector) + at, count);
  else read(values, static_cast<const T*>(vector) + at, count);
}

// s = (x + bias) + residual, for K packs that lie `gap` apart.
template <class T, int K, int N>
FI_DEVICE void load_inputs(float (&s)[K][N], const NormParams& p, int64_t row, int64_t at, int gap, int remaining) {
  Pack<T> x[K], residual[K];
  FI_UNROLL
  for (int k = 0; k < K; ++k) {
    x[k] = load<N>(static_cast<const T*>(p.x) + row * p.x_stride + at + k * gap, remaining - k * gap);
    residual[k] = {};
    if (p.residual)
      residual[k] =
          load<N>(static_cast<const T*>(p.residual) + row * p.residual_stride + at + k * gap, remaining - k * gap);
  }
  FI_UNROLL
  for (int k = 0; k < K; ++k) {
    widen(s[k], x[k]);
    if (p.bias) {
      float bias[N];
      read_vector<T>(bias, p, p.bias, at + k * gap, remaining - k * gap);
      FI_UNROLL
      for (int i = 0; i < N; ++i) s[k][i] += bias[i];
    }
    if (p.residual) {
      FI_UNROLL
      for (int i = 0; i < N; ++i) s[k][i] += residual[k][i];
    }
  }
}

template <class T, int N>
FI_DEVICE void write_normalised(float (&s)[N], const NormParams& p, const Moments& m, int64_t row, int64_t at,
                                int count) {
  if (p.sum) write(static_cast<T*>(p.sum) + row * p.width + at, s, count);
  float vector[N];
  FI_UNROLL
  for (int i = 0; i < N; ++i) s[i] = m(s[i]);
  if (p.gain) {
    read_vector<T>(vector, p, p.gain, at, count);
    FI_UNROLL
    for (int i = 0; i < N; ++i) s[i] *= vector[i] + (p.zero_centered ? 1.0f : -0.0f);
  }
  if (p.shift) {
    read_vector<T>(vector, p, p.shift, at, count);
    FI_UNROLL
    for (int i = 0; i < N; ++i) s[i] += vector[i];
  }
  write(static_cast<T*>(p.out) + row * p.width + at, s, count);
}

template <class T, bool kTiled>
__global__ void __launch_bounds__(kMaxTeam) norm_kernel(NormParams p, int team_size, bool centred) {
  constexpr int N = kPerPack<T>, K = kTiled ? 1 : kPacks;
  const Team team(team_size);
  const int64_t row = team.row(), first = team.rank * N, width = row < rows_in(p.step, p.rows) ? p.width : 0;
  const int gap = team.size * N;
  await_inputs();

  float s[K][N];
  if (!kTiled) load_inputs<T>(s, p, row, first, gap, narrow(width - first));
  const auto for_packs = [&](auto use) {
    if constexpr (kTiled) {
      for (int64_t at = first; at < width; at += gap) {
        load_inputs<T>(s, p, row, at, gap, narrow(width - at));
        use(s[0], at, narrow(width - at));
      }
    } else {
      FI_UNROLL
      for (int k = 0; k < K; ++k) use(s[k], first + k * gap, int(width - first) - k * gap);
    }
  };
  const Moments m = moments(team, p.width, centred, p.epsilon, [&](auto take) {
    for_packs([&](float (&pack)[N], int64_t, int count) {
      FI_UNROLL
      for (int i = 0; i < N; ++i)
        if (i < count) take(pack[i]);
    });
  });
  for_packs([&](float (&pack)[N], int64_t at, int count) { write_normalised<T>(pack, p, m, row, at, count); });
}

template <class T>
void norm(const NormParams& p, Context& context, bool centred) {
  const int64_t packs = ceil_div(p.width, kPerPack<T>);
  const RowShape shape(p.rows, packs);
  const auto kernel = packs > kPacks * shape.team ? norm_kernel<T, true> : norm_kernel<T, false>;
  launch(kernel, shape.grid, shape.threads, 0, context, p, shape.team, centred);
}

template <class T>
void layer_norm(const NormParams& p, Context& context) { norm<T>(p, context, true); }
template <class T>
void rms_norm(const NormParams& p, Context& context) { norm<T>(p, context, false); }

FI_FLOAT_KERNELS(layer_norm, NormParams, layer_norm);
FI_FLOAT_KERNELS(rms_norm, NormParams, rms_norm);

}  // namespace
}  // namespace fi
