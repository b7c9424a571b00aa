// Roofline microbenchmarks: loops that only read or only multiply, to measure peak bandwidth and peak arithmetic.
#include "cpu/formats.h"
#include "cpu/team.h"

namespace fi {
namespace {

struct ReadParams {
  const char* data;
  int64_t bytes;
  int64_t streams;  // How many streams each thread reads side by side.
  int64_t ahead;    // The prefetch distance in bytes, or 0.
  float* sink;      // [threads]

  FI_FIELDS(data, bytes, streams, ahead, sink)
};

void read(const ReadParams& p, Context& context) {
  const int64_t length = p.bytes / context.threads / p.streams / 256 * 256;
  const char* start = p.data + context.thread * p.streams * length;
  vu checksum{};
  for (int64_t offset = 0; offset < length; offset += 256) {
    for (int64_t stream = 0; stream < p.streams; ++stream) {
      const char* at = start + stream * length + offset;
      if (p.ahead) FI_UNROLL for (int i = 0; i < 256; i += 64) __builtin_prefetch(at + p.ahead + i, 0, 2);
      FI_UNROLL for (int i = 0; i < 256; i += sizeof(vu)) checksum |= load_bits<vu>(at + i);
    }
  }
  p.sink[context.thread] = reduce_max((vf)checksum);
}

struct PeakParams {
  int64_t rounds;
  float* sink;           // [threads]
  int64_t* operations;  // Receives one thread's operation count, with a multiply-add as two.

  FI_FIELDS(rounds, sink, operations)
};

struct Fma {
  using Sum = vf;
  static constexpr int kLines = kBlock;
  static FI_INLINE vf dot(vf sum, vi w, vi x) { return sum + (vf)w * (vf)x; }
};

template <class F>
void peak(const PeakParams& p, Context& context) {
  constexpr int kSums = kRegisters * 3 / 4;
  typename F::Sum sums[kSums] = {};
  vi w = (vi)splat(1.0f);
  const vi x = (vi)splat(p.sink[context.thread]);
  for (int64_t round = 0; round < p.rounds; ++round) {
    FI_UNROLL for (int i = 0; i < kSums; ++i) {
      pin(w);  // Hides from the compiler that every product is the same.
      sums[i] = F::dot(sums[i], w, x);
      pin(sums[i]);
    }
  }
  FI_UNROLL for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  p.sink[context.thread] = reduce_max((vf)sums[0]);
  if (context.thread == 0) *p.operations = p.rounds * kSums * kLanes * (kBlock / F::kLines) * 2;
}

FI_KERNEL(read_fp32, ReadParams, read);
FI_KERNEL(peak_fp32, PeakParams, peak<Fma>);
FI_KERNEL(peak_fp16, PeakParams, peak<Fma>);
FI_KERNEL(peak_int8, PeakParams, peak<Int8>);
FI_KERNEL(peak_int4, PeakParams, peak<Int8>);
#if defined(__AVX512BF16__)
FI_KERNEL(peak_bf16, PeakParams, peak<DotBf16>);
#else
FI_KERNEL(peak_bf16, PeakParams, peak<Fma>);
#endif

}  // namespace
}  // namespace fi
