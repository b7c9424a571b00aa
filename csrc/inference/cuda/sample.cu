// Sampling takes three launches, and no sort. The first two spread each row over blocks: one finds its largest logit,
// and one groups each part's logits into bins by their distance below that, and sums the bins. Top-k, top-p and the
// draw then all ask one question: walking down from the largest logit, where does a running sum pass a target? The sums
// name the bin, so the last launch reads only that bin's few logits.
// Probabilities are summed as 64-bit fixed-point numbers, so the order of the atomic additions cannot change a pick.
#include "params/sample.h"

#include "cuda/pack.cuh"

namespace fi {
namespace {

using Mass = unsigned long long;
constexpr int kThreads = 256, kWarps = kThreads / kWarp, kPerThread = 4 * kPacks, kPart = kThreads * kPerThread;
constexpr int kBins = 1024, kBinsPerNat = 32;  // A logit past the last bin has no probability that counts.
constexpr int kDigitBits = 8;

struct Part {
  Mass best;          // Its first largest logit, as an `order_of`.
  Mass total, likely;  // The mass of all its logits, and of those that min-p keeps.
  uint16_t ends[kBins], members[kPart];  // The places of its logits, bin after bin.
};

// A row's working memory. Its parts follow.
struct Bins {
  Mass masses[kBins], counts[kBins];
};

struct SpreadParams : SampleParams {
  char* workspace;  // [rows, row_bytes]
  int64_t row_bytes;

  FI_FIELDS(step, rows, vocabulary, logits, settings, out, workspace, row_bytes)
};

struct Row {
  const float* logits;
  int size, part_count;
  const SampleSettings& settings;
  Bins& bins;
  Part* parts;

  FI_DEVICE explicit Row(const SpreadParams& p)
      : logits(p.logits + blockIdx.x * p.vocabulary),
        size(int(p.vocabulary)),
        part_count(ceil_div(size, kPart)),
        settings(p.settings[blockIdx.x]),
        bins(*reinterpret_cast<Bins*>(p.workspace + blockIdx.x * p.row_bytes)),
        parts(reinterpret_cast<Part*>(&bins + 1)) {}

  // One field of all the parts, joined. Every warp works it out for itself.
  template <class Op>
  FI_DEVICE Mass joined(Mass Part::*field, Op op, Mass value = 0) const {
    for (int part = threadIdx.x % kWarp; part < part_count; part += kWarp) value = op(value, parts[part].*field);
    return reduce_lanes(value, op);
  }

  // Calls use(logit, place, n) on this thread's nth logit of the block's part.
  template <class Use>
  FI_DEVICE void for_logits_in_part(Use use) const {
    const int left = size - blockIdx.y * kPart;
    Pack<float> packs[kPacks];
    FI_UNROLL
    for (int k = 0; k < kPacks; ++k) {
      const int at = 4 * (threadIdx.x + k * kThreads);
      packs[k] = load<4>(logits + blockIdx.y * kPart + at, left - at);
    }
    FI_UNROLL
    for (int n = 0; n < kPerThread; ++n)
      if (const int at = 4 * (threadIdx.x + n / 4 * kThreads) + n % 4; at < left) use(packs[n / 4][n % 4], at, n);
  }

  // Calls use(logit, id) on this thread's share of a bin.
  template <class Use>
  FI_DEVICE void for_logits_in_bin(int bin, Use use) const {
    constexpr int kLanes = 8;
    for (int index = threadIdx.x / kLanes; index < part_count; index += kThreads / kLanes) {
      const Part& part = parts[index];
      const int begin = bin ? part.ends[bin - 1] : 0, end = part.ends[bin];
      for (int at = begin + threadIdx.x % kLanes; at < end; at += kLanes) {
        const int id = index * kPart + part.members[at];
        use(logits[id], id);
      }
    }
  }
};

// Unsigned keys in the order of the floats. Both zeros have one key, and any NaN has the largest.
FI_DEVICE uint32_t key_of(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0f);
  return logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// A candidate as one number, which is greater for the one that comes first.
FI_DEVICE Mass order_of(float logit, int id) { return Mass(key_of(logit)) << 32 | ~uint32_t(id); }
FI_DEVICE int id_of(Mass order) { return int(~uint32_t(order)); }
FI_DEVICE float logit_of(Mass order) {
  const uint32_t key = uint32_t(order >> 32);
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

// A logit's probability against the largest's, and its bin.
struct Weigh {
  float largest, inverse_temperature, unit;

  FI_DEVICE Weigh(const Row& row, float largest) : largest(largest) {
    inverse_temperature = float(1 / row.settings.temperature), unit = float(Mass(1) << (30 + __clz(row.size)));
  }

  FI_DEVICE Mass operator()(float logit) const {
    if (logit == largest) return Mass(unit);
    return logit > -kInfinity ? Mass(expf((logit - largest) * inverse_temperature) * unit) : 0;
  }
  // A high temperature does not widen the bins, or a few would hold the whole row.
  FI_DEVICE int bin(float logit) const {
    if (logit == largest) return 0;
    return int(fminf((largest - logit) * fmaxf(inverse_temperature, 1) * kBinsPerNat, kBins - 1));
  }
};

// Sums in shared memory, which adds only 32 bits at once.
template <int N>
struct Histogram {
  unsigned low[N], high[N];

  FI_DEVICE void clear() {
    for (int i = threadIdx.x; i < N; i += kThreads) low[i] = high[i] = 0;
  }
  FI_DEVICE void add(int i, Mass mass) {
    if (!mass) return;
    if (const Mass carried = (mass + atomicAdd(low + i, unsigned(mass))) >> 32) atomicAdd(high + i, unsigned(carried));
  }
  FI_DEVICE Mass operator[](int i) const { return Mass(high[i]) << 32 | low[i]; }
};

// The sum of the values of the threads before this one. Every thread of the block must call it.
template <class T>
FI_DEVICE T sum_before(T value) {
  __shared__ T warp_sums[kWarps];
  T before = sum_of_earlier_lanes(value);
  if (threadIdx.x % kWarp == kWarp - 1) warp_sums[threadIdx.x / kWarp] = before + value;
  __syncthreads();
  for (int warp = 0; warp < int(threadIdx.x / kWarp); ++warp) before += warp_sums[warp];
  return before;  // The caller has a barrier before it calls again.
}

// The first i below `count` whose running sum of mass(i) exceeds `target`, which loses the mass before that i.
// The target is below the whole sum. Every thread of the block must call it.
template <class MassOf>
FI_DEVICE int locate(int count, Mass& target, MassOf mass) {
  __shared__ int found;
  __shared__ Mass rest;
  const int share = ceil_div(count, kThreads), begin = threadIdx.x * share, end = least(begin + share, count);
  Mass own = 0;
  _Pragma("unroll 4")
  for (int i = begin; i < end; ++i) own += mass(i);
  if (const Mass before = sum_before(own); before <= target && target - before < own) {
    Mass left = target - before;
    int i = begin;
    for (; i + 1 < end && mass(i) <= left; ++i) left -= mass(i);
    found = i, rest = left;
  }
  __syncthreads();
  target = rest;
  return found;
}

// The same among a bin's candidates, in their order. Each round keeps a 256th of the range that is left.
template <class MassOf>
FI_DEVICE Mass select(const Row& row, int bin, Mass& target, MassOf mass) {
  __shared__ Histogram<1 << kDigitBits> digits;
  const Team block(kThreads);
  Mass high = ~Mass(0), range = high;
  while (true) {
    const auto for_remaining = [&](auto use) {
      row.for_logits_in_bin(bin, [&](float logit, int id) {
        if (const Mass order = order_of(logit, id); order <= high && high - order <= range) use(order, logit);
      });
    };
    Mass first = 0, not_last = 0;
    for_remaining([&](Mass order, float) { first = most(first, order), not_last = most(not_last, ~order); });
    digits.clear();
    high = block.reduce(first, Max()), range = high - ~block.reduce(not_last, Max());
    if (range == 0 || high == 0) return high;
    const int shift = most(64 - __clzll(range) - kDigitBits, 0);
    for_remaining([&](Mass order, float logit) { digits.add(int((high - order) >> shift), mass(logit)); });
    __syncthreads();
    high -= Mass(locate(1 << kDigitBits, target, [&](int digit) { return digits[digit]; })) << shift;
    range = (Mass(1) << shift) - 1;
  }
}

FI_DEVICE Mass below(double share, Mass total) { return least(Mass(share * double(total)), total - 1); }

FI_DEVICE bool is_ordered(const SampleSettings& settings) {
  return settings.top_k > 0 || settings.top_p < 1 || settings.min_p > 0;
}

FI_DEVICE bool draws(const Row& row, float largest) {
  return fabsf(largest) < kInfinity && row.settings.temperature > 0;
}

__global__ void __launch_bounds__(kThreads) largest_kernel(SpreadParams p) {
  await_inputs();
  if (blockIdx.x >= rows_in(p.step, p.rows)) return;
  const Row row(p);
  const int first = blockIdx.y * kPart;
  Mass best = 0;
  row.for_logits_in_part([&](float logit, int at, int) { best = most(best, order_of(logit, first + at)); });
  best = Team(kThreads).reduce(best, Max());
  if (threadIdx.x == 0) row.parts[blockIdx.y].best = best;
  if (blockIdx.y == 0)
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) row.bins.masses[bin] = row.bins.counts[bin] = 0;
}

__global__ void __launch_bounds__(kThreads, 2) bin_kernel(SpreadParams p) {
  __shared__ Histogram<kBins> masses;
  __shared__ unsigned counts[kBins];  // And then where each bin begins.
  await_inputs();
  if (blockIdx.x >= rows_in(p.step, p.rows)) return;
  const Row row(p);
  if (!(row.settings.temperature > 0)) return;
  const Weigh weigh(row, logit_of(row.joined(&Part::best, Max())));
  if (!draws(row, weigh.largest)) return;
  const Team block(kThreads);
  Part& part = row.parts[blockIdx.y];
  masses.clear();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) counts[bin] = 0;
  const float least_likely = fminf(float(row.settings.min_p), 1) * weigh.unit;
  Mass total = 0, likely = 0;
  row.for_logits_in_part([&](float logit, int, int) {
    const Mass mass = weigh(logit);
    total += mass, likely += float(mass) >= least_likely ? mass : 0;
  });
  total = block.reduce(total, Sum()), likely = block.reduce(likely, Sum());
  if (threadIdx.x == 0) part.total = total, part.likely = likely;
  if (!is_ordered(row.settings)) return;

  // Logits with no mass come last, and no cut among them changes a pick. Often they are most of the row.
  unsigned ranks[kPerThread] = {};
  row.for_logits_in_part([&](float logit, int, int n) {
    if (const Mass mass = weigh(logit))
      masses.add(weigh.bin(logit), mass), ranks[n] = 1 + atomicAdd(counts + weigh.bin(logit), 1u);
  });
  __syncthreads();
  constexpr int kOwn = kBins / kThreads;
  unsigned own = 0;
  for (int i = 0; i < kOwn; ++i) own += counts[kOwn * threadIdx.x + i];
  unsigned end = sum_before(own);
  for (int bin = kOwn * threadIdx.x; bin < kOwn * int(threadIdx.x + 1); ++bin) {
    const unsigned count = counts[bin];
    if (count) atomicAdd(row.bins.masses + bin, masses[bin]), atomicAdd(row.bins.counts + bin, Mass(count));
    counts[bin] = end, part.ends[bin] = uint16_t(end += count);
  }
  __syncthreads();
  row.for_logits_in_part([&](float logit, int at, int n) {
    if (ranks[n]) part.members[counts[weigh.bin(logit)] + ranks[n] - 1] = uint16_t(at);
  });
}

// Each cut leaves the candidates up to some place in their order, so the mass that is kept says all about it.
FI_DEVICE int draw_in_order(const Row& row, const Weigh& weigh) {
  const SampleSettings& settings = row.settings;
  const Team block(kThreads);
  const auto sum_of_bins = [&](const Mass* values, int count) {
    Mass sum = 0;
    for (int bin = threadIdx.x; bin < count; bin += kThreads) sum += values[bin];
    return block.reduce(sum, Sum());
  };
  Mass kept = row.joined(&Part::total, Sum()), chosen = 0;
  // The three selections are iterations of one loop, so that their code exists once.
  enum { kTopK, kTopP, kDraw };
  FI_ROLLED
  for (int stage = kTopK; stage <= kDraw; ++stage) {
    Mass wanted;
    if (stage == kTopK) {
      if (!(settings.top_k >= 1 && settings.top_k < double(sum_of_bins(row.bins.counts, kBins)))) continue;
      wanted = Mass(settings.top_k) - 1;
    } else if (stage == kTopP) {
      if (!(settings.top_p < 1)) continue;
      wanted = least(most(Mass(ceil(settings.top_p * double(kept))), Mass(1)), kept) - 1;  // The last reaches top_p.
    } else {
      wanted = below(settings.uniform, least(kept, row.joined(&Part::likely, Sum())));
    }
    Mass target = wanted;
    const Mass* values = stage == kTopK ? row.bins.counts : row.bins.masses;
    const int bin = locate(kBins, target, [&](int bin) { return values[bin]; });
    chosen = select(row, bin, target, [&](float logit) { return stage == kTopK ? 1 : weigh(logit); });
    if (stage == kTopP) kept = wanted - target + weigh(logit_of(chosen));
    if (stage == kTopK) {  // Ties with the last one stay.
      Mass inside = 0;
      row.for_logits_in_bin(bin, [&](float logit, int) { inside += logit >= logit_of(chosen) ? weigh(logit) : 0; });
      kept = block.reduce(inside, Sum());
      kept += sum_of_bins(row.bins.masses, bin);
    }
  }
  return id_of(chosen);
}

FI_DEVICE int draw_by_id(const Row& row, const Weigh& weigh) {
  Mass target = below(row.settings.uniform, row.joined(&Part::total, Sum()));
  const int first = kPart * locate(row.part_count, target, [&](int part) { return row.parts[part].total; });
  return first + locate(least(kPart, row.size - first), target, [&](int at) { return weigh(row.logits[first + at]); });
}

__global__ void __launch_bounds__(kThreads, 1) pick_kernel(SpreadParams p) {
  await_inputs();
  if (blockIdx.x >= rows_in(p.step, p.rows)) return;
  const Row row(p);
  const Mass best = row.joined(&Part::best, Max());
  int pick = fabsf(logit_of(best)) < kInfinity ? id_of(best) : -1;
  if (draws(row, logit_of(best))) {
    const Weigh weigh(row, logit_of(best));
    pick = is_ordered(row.settings) ? draw_in_order(row, weigh) : draw_by_id(row, weigh);
  }
  if (threadIdx.x == 0) p.out[blockIdx.x] = pick;
}

void sample(const SpreadParams& p, Context& context) {
  const int64_t parts = ceil_div(p.vocabulary, kPart);
  if (p.row_bytes % alignof(Bins) || size_t(p.row_bytes) < sizeof(Bins) + parts * sizeof(Part))
    throw std::runtime_error("the workspace is too small");
  launch(largest_kernel, {p.rows, parts}, kThreads, 0, context, p);
  launch(bin_kernel, {p.rows, parts}, kThreads, 0, context, p);
  launch(pick_kernel, {p.rows}, kThreads, 0, context, p);
}

// A block takes a row. Each thread holds the best of its own logits, and looks for the next only when that is taken.
__global__ void __launch_bounds__(kMaxTeam) logprobs_kernel(LogprobsParams p) {
  const int64_t row = blockIdx.x;
  await_inputs();
  if (row >= rows_in(p.step, p.rows) || p.settings[row].top_logprobs < 0 || p.token_ids[row] < 0) return;
  const Team block(kMaxTeam);
  const float* logits = p.logits + row * p.vocabulary;
  const auto best_after = [&](Mass taken) {
    Mass best = 0;
    for (int id = threadIdx.x; id < p.vocabulary; id += kMaxTeam)
      if (const Mass order = order_of(logits[id], id); order < taken) best = most(best, order);
    return best;
  };
  Mass own_best = best_after(~Mass(0));
  const float largest = logit_of(block.reduce(own_best, Max()));
  float total = 0;
  for (int id = threadIdx.x; id < p.vocabulary; id += kMaxTeam) total += expf(logits[id] - largest);
  const float log_total = logf(block.reduce(total, Sum()));
  float* out = p.logprobs + row * (1 + kMaxTopLogprobs);
  if (threadIdx.x == 0) out[0] = logits[p.token_ids[row]] - largest - log_total;
  for (int rank = 0; rank < least(p.settings[row].top_logprobs, p.vocabulary); ++rank) {
    if (block.reduce(own_best, Max()) != own_best) continue;
    out[1 + rank] = logit_of(own_best) - largest - log_total;
    p.top_ids[row * kMaxTopLogprobs + rank] = id_of(own_best);
    own_best = best_after(own_best);
  }
}

void logprobs(const LogprobsParams& p, Context& context) { launch(logprobs_kernel, {p.rows}, kMaxTeam, 0, context, p); }

__global__ void scale_logits_kernel(ScaleLogitsParams p) {
  const int64_t row = blockIdx.x, at = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * 4;
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  float v[4], *x = p.logits + row * p.vocabulary + at;
  read(v, x, narrow(p.vocabulary - at));
  FI_UNROLL
  for (float& logit : v) logit = soft_capped(logit * p.scale, p.soft_cap);
  write(x, v, narrow(p.vocabulary - at));
}

void scale_logits(const ScaleLogitsParams& p, Context& context) {
  const int threads = threads_for(p.vocabulary, 256);
  launch(scale_logits_kernel, {p.rows, ceil_div(p.vocabulary, 4 * threads)}, threads, 0, context, p);
}

FI_KERNEL(sample_fp32, SpreadParams, sample);
FI_KERNEL(logprobs_fp32, LogprobsParams, logprobs);
FI_KERNEL(scale_logits_fp32, ScaleLogitsParams, scale_logits);

}  // namespace
}  // namespace fi
