// One block a row, and no sort. Top-k, top-p and the draw all ask one question: walking down from the largest logit,
// where does a running sum pass a target? A radix selection answers it in three passes. Probabilities are summed as
// 64-bit fixed-point numbers, so the order of the atomic additions cannot change a pick.
#include "params/sample.h"

#include "cuda/pack.cuh"

namespace fi {
namespace {

using Mass = unsigned long long;
constexpr int kMaxThreads = 1024, kDigit = 11, kBins = 1 << kDigit;

// Unsigned keys in the order of the floats. Both zeros have one key, and any NaN has the largest.
FI_DEVICE uint32_t key_of(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0f);
  return logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
FI_DEVICE float logit_of(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

struct Row {
  const float* logits;
  int size;

  // Calls use(logit, id) on this thread's share.
  template <class Use>
  FI_DEVICE void each(Use use) const {
    const int gap = 4 * blockDim.x;
    FI_ROLLED
    for (int at = 4 * threadIdx.x; at < size; at += kPacks * gap) {
      Pack<float> packs[kPacks];
      FI_UNROLL
      for (int k = 0; k < kPacks; ++k) packs[k] = load<4>(logits + at + k * gap, size - at - k * gap);
      FI_UNROLL
      for (int n = 0; n < 4 * kPacks; ++n)
        if (const int id = at + n / 4 * gap + n % 4; id < size) use(packs[n / 4][n % 4], id);
    }
  }
};

// The first i below `count` whose running sum of mass(i) exceeds `target`, which loses the mass before that i.
// Each round gives every warp a part of the range, and keeps one part.
template <class MassOf>
FI_DEVICE int locate(int count, Mass& target, MassOf mass) {
  __shared__ Mass sums[kWarp];
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  int begin = 0;
  while (count > 1) {
    const int part = ceil_div(count, warps);
    Mass sum = 0;
    _Pragma("unroll 4")
    for (int i = warp * part + lane; i < least((warp + 1) * part, count); i += kWarp) sum += mass(begin + i);
    sum = reduce_lanes(sum, Sum());
    if (lane == 0) sums[warp] = sum;
    __syncthreads();
    int kept = 0;
    for (; (kept + 1) * part < count && sums[kept] <= target; ++kept) target -= sums[kept];
    __syncthreads();
    begin += kept * part, count = least(part, count - kept * part);
  }
  return begin;
}

// A logit's probability against the largest's, or 1 for each while top-k counts them.
struct Weigh {
  float largest, inverse_temperature, unit, floor;
  bool counting;

  FI_DEVICE float ratio(float logit) const {
    return logit == largest ? 1 : expf((logit - largest) * inverse_temperature);
  }
  FI_DEVICE Mass operator()(float logit) const {
    return counting ? 1 : logit > -kInfinity && logit >= floor ? Mass(ratio(logit) * unit) : 0;
  }
};

// The logit at which the running sum, from the largest down, exceeds `target`, which loses the mass of all above it.
FI_DEVICE float select(const Row& row, const Weigh& weigh, Mass& target) {
  __shared__ unsigned low[kBins], high[kBins];  // Shared memory adds only 32 bits at once.
  uint32_t found = 0, known = 0;
  FI_ROLLED
  for (int shift = 2 * kDigit; shift >= 0; shift -= kDigit) {
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) low[bin] = high[bin] = 0;
    __syncthreads();
    row.each([&](float logit, int) {
      const uint32_t rank = ~key_of(logit), bin = rank >> shift & (kBins - 1);
      if ((rank & known) != found) return;
      if (const Mass mass = weigh(logit)) {
        const Mass carried = (mass + atomicAdd(low + bin, unsigned(mass))) >> 32;
        if (carried) atomicAdd(high + bin, unsigned(carried));
      }
    });
    __syncthreads();
    found |= uint32_t(locate(kBins, target, [&](int bin) { return Mass(high[bin]) << 32 | low[bin]; })) << shift;
    known = ~0u << shift;
  }
  return logit_of(~found);
}

FI_DEVICE Mass below(double share, Mass total) { return least(Mass(share * double(total)), total - 1); }

FI_DEVICE int draw(const Row& row, const SampleSettings& settings, float largest) {
  const Team block(blockDim.x);
  const float unit = float(Mass(1) << (30 + __clz(row.size))), min_p = float(settings.min_p);
  Weigh weigh{largest, float(1 / settings.temperature), unit, -kInfinity, true};
  const bool ordered = settings.top_k > 0 || settings.top_p < 1 || settings.min_p > 0;
  Mass total = 0, kept = 0, target = 0;
  float chosen = 0;
  // The three selections are iterations of one loop, so that their code exists once.
  enum { kTopK, kTopP, kDraw };
  FI_ROLLED
  for (int stage = kTopK; stage <= kDraw; ++stage) {
    if (stage == kTopK) {
      if (!(settings.top_k >= 1 && settings.top_k < row.size)) continue;
      target = Mass(settings.top_k) - 1;
    } else if (stage == kTopP) {
      weigh.counting = false;
      row.each([&](float logit, int) {
        const Mass mass = weigh(logit);
        total += mass, kept += float(mass) >= min_p * unit ? mass : 0;
      });
      total = block.reduce(total, Sum()), kept = most(block.reduce(kept, Sum()), Mass(unit));
      if (!(settings.top_p < 1)) continue;
      target = most(Mass(ceil(settings.top_p * double(total))), Mass(1)) - 1;  // The last to stay reaches top_p.
    } else {
      target = below(settings.uniform, kept);
      if (!ordered) break;
    }
    const Mass wanted = target;
    chosen = select(row, weigh, target);
    if (stage == kTopK) weigh.floor = chosen;
    if (stage == kTopP) kept = least(kept, wanted - target % most(weigh(chosen), Mass(1)) + weigh(chosen));
  }
  // What is left of the target chooses among equal logits, by id.
  return locate(row.size, target, [&](int id) {
    return !ordered || row.logits[id] == chosen ? weigh(row.logits[id]) : 0;
  });
}

__global__ void __launch_bounds__(kMaxThreads) sample_kernel(SampleParams p) {
  await_inputs();
  if (blockIdx.x >= rows_in(p.step, p.rows)) return;
  float* logits = p.logits + blockIdx.x * p.vocabulary;
  const SampleSettings& settings = p.settings[blockIdx.x];
  if (threadIdx.x < settings.banned_count) {
    const double id = settings.banned[threadIdx.x];
    if (id >= 0 && id < p.vocabulary) logits[int(id)] = -kInfinity;
  }
  __syncthreads();

  const Row row{logits, int(p.vocabulary)};
  uint32_t best_key = 0, best_id = 0;
  row.each([&](float logit, int id) {
    if (key_of(logit) > best_key) best_key = key_of(logit), best_id = id;
  });
  const Mass best = Team(blockDim.x).reduce(Mass(best_key) << 32 | ~best_id, Max());
  const float largest = logit_of(uint32_t(best >> 32));
  int pick = fabsf(largest) < kInfinity ? int(~uint32_t(best)) : -1;
  if (pick >= 0 && settings.temperature > 0) pick = draw(row, settings, largest);
  if (threadIdx.x == 0) p.out[blockIdx.x] = pick;
}

void sample(const SampleParams& p, Context& context) {
  if (p.vocabulary > 1 << 30) throw std::runtime_error("the vocabulary is above 2^30");
  launch(sample_kernel, {p.rows}, p.vocabulary > 4096 ? kMaxThreads : 128, 0, context, p);
}

__global__ void scale_logits_kernel(ScaleLogitsParams p) {
  const int64_t row = blockIdx.x, at = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * 4;
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  float v[4], *x = p.logits + row * p.vocabulary + at;
  read(v, x, narrow(p.vocabulary - at));
  FI_UNROLL
  for (float& each : v) each = soft_capped(each * p.scale, p.soft_cap);
  write(x, v, narrow(p.vocabulary - at));
}

void scale_logits(const ScaleLogitsParams& p, Context& context) {
  const int threads = threads_for(p.vocabulary, 256);
  launch(scale_logits_kernel, {p.rows, ceil_div(p.vocabulary, 4 * threads)}, threads, 0, context, p);
}

FI_KERNEL(sample_fp32, SampleParams, sample);
FI_KERNEL(scale_logits_fp32, ScaleLogitsParams, scale_logits);

}  // namespace
}  // namespace fi
