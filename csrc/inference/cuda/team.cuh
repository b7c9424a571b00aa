// Kernel launches, and reductions over the team of threads that share a row. Blocks have one dimension and whole warps.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "cuda/platform.cuh"
#include "params/step.h"

#define FI_UNROLL _Pragma("unroll")
#define FI_ROLLED _Pragma("unroll 1")

namespace fi {

constexpr int kWarp = 32;
constexpr float kInfinity = INFINITY;

template <class T>
__host__ FI_DEVICE constexpr T ceil_div(T a, int b) { return (a + b - 1) / b; }
template <class T>
__host__ FI_DEVICE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T>
__host__ FI_DEVICE constexpr T most(T a, T b) { return a > b ? a : b; }

struct Grid {
  int64_t x, y = 1, z = 1;
};

template <class... Args>
void launch(void (*kernel)(Args...), Grid grid, int threads, size_t shared, Context& context, Args... args) {
  if (grid.x <= 0 || grid.y <= 0 || grid.z <= 0) return;
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) throw std::runtime_error("too many blocks for one grid");
  start(kernel, dim3(unsigned(grid.x), unsigned(grid.y), unsigned(grid.z)), threads, shared, context, args...);
  ++context.launches;
}

FI_DEVICE int64_t rows_in(const Step* step, int64_t rows) { return step ? step->count : rows; }

FI_DEVICE float soft_capped(float x, float cap) { return cap > 0 ? cap * tanhf(x / cap) : x; }

// Butterfly shuffle: returns the value of lane `this lane ^ distance`. The whole warp must call it.
template <class T>
FI_DEVICE T exchange(T value, int distance) { return __shfl_xor_sync(0xffffffffu, value, distance); }

struct Sum {
  template <class T>
  FI_DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T>
  FI_DEVICE T operator()(T a, T b) const { return most(a, b); }
};

// Reduces over each aligned group of `lanes`, a power of two. Every lane of a group gets a bit-identical result.
template <class T, class Op>
FI_DEVICE T reduce_lanes(T value, Op op, int lanes = kWarp) {
  FI_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    if (distance < lanes) value = op(value, exchange(value, distance));
  return value;
}

// Returns the exclusive prefix sum over the warp's lanes. The whole warp must call it.
template <class T>
FI_DEVICE T sum_of_earlier_lanes(T value) {
  T before = 0;
  FI_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T other = exchange(value, distance);
    before += threadIdx.x & distance ? other : 0;
    value += other;
  }
  return before;
}

// `size` adjacent threads of a block: a power of two up to a warp, or whole warps.
struct Team {
  int size, rank, index;

  FI_DEVICE explicit Team(int threads) : size(threads), rank(threadIdx.x % threads), index(threadIdx.x / threads) {}

  FI_DEVICE int64_t row() const { return int64_t(blockIdx.x) * (blockDim.x / size) + index; }

  // Reduces over the team. Every thread of the block must call it.
  template <class T, class Op>
  FI_DEVICE T reduce(T value, Op op) const {
    __shared__ T partial[kWarp];
    value = reduce_lanes(value, op, size);
    if (size <= kWarp) return value;
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
    __syncthreads();
    const int warps = size / kWarp;
    value = partial[index * warps];
    FI_ROLLED
    for (int warp = 1; warp < warps; ++warp) value = op(value, partial[index * warps + warp]);
    __syncthreads();  // The next reduction writes `partial` again.
    return value;
  }
};

// Row kernels keep this many 16-byte packs a thread in registers: enough loads in flight to fill the memory bus.
constexpr int kPacks = 4;
constexpr int kMaxTeam = 512;

// Returns a block size, in whole warps, that gives each thread about four of a row's elements.
inline int threads_for(int64_t width, int limit) {
  return int(std::min<int64_t>(ceil_div(width, 4 * kWarp) * kWarp, limit));
}

// The launch shape of a row kernel. It has the smallest team that holds a row of `packs` at once, or else the largest
// team, which then walks the row a tile at a time.
struct RowShape {
  int team = 1, threads;
  Grid grid;

  RowShape(int64_t rows, int64_t packs) {
    const int64_t needed = ceil_div(packs, kPacks);
    while (team < needed && team < kMaxTeam) team += std::min(team, kWarp);
    threads = team > kWarp ? team : int(std::min<int64_t>(128, ceil_div(rows * team, kWarp) * kWarp));
    grid = {threads ? ceil_div(rows, threads / team) : 0};
  }
};

// The keys [begin, end) that a query sees under the causal mask and the sliding window. Empty if end <= begin.
struct VisibleKeys {
  int64_t begin, end;

  FI_DEVICE VisibleKeys(int64_t query, int64_t queries, int64_t keys, bool causal, int64_t window) {
    const int64_t next = query + keys - queries + 1;
    begin = window ? most<int64_t>(next - window, 0) : 0;
    end = causal ? next : keys;
  }
};

// A row's coordinates in [any, size1, size2].
struct RowIndex {
  int64_t i0, i1, i2;

  FI_DEVICE RowIndex(int64_t row, int64_t size1, int64_t size2) {
    const int64_t outer = row / size2;
    i0 = outer / size1, i1 = outer - i0 * size1, i2 = row - outer * size2;
  }
  FI_DEVICE int64_t offset(int64_t stride0, int64_t stride1, int64_t stride2) const {
    return i0 * stride0 + i1 * stride1 + i2 * stride2;
  }
};

}  // namespace fi
