// AArch64. Only the dot product of bytes uses more than Armv8.0.
#pragma once

#include <arm_neon.h>

namespace fi {

constexpr int kRegisters = 32;

FI_INLINE vf load(const fp16* p) { return (vf)vcvt_f32_f16(load_bits<float16x4_t>(p)); }
FI_INLINE vf load(const bf16* p) { return (vf)vshll_n_u16(load_bits<uint16x4_t>(p), 16); }
FI_INLINE vf load(const int8_t* p) {
  const int8x8_t bytes = (int8x8_t)vdup_n_s32(load_bits<int32_t>(p));
  return to_floats((vi)vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
FI_INLINE void store(fp16* p, vf v) { store_bits(p, vcvt_f16_f32((float32x4_t)v)); }
FI_INLINE void store(bf16* p, vf v) { store_bits(p, vmovn_u32((uint32x4_t)bf16_bits(v))); }

FI_INLINE void stream(void* p, vf v) { store_bits(p, v); }
FI_INLINE void finish_streams() {}

FI_INLINE void store_bytes(void* p, vi v) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)v);
  store_bits(p, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0));
}

// FMAX always returns the NaN, and FMAXNM never does. The kernels need the order of a and b to decide, as on x86.
FI_INLINE vf vmax(vf a, vf b) { return a > b ? a : b; }
FI_INLINE vf vmin(vf a, vf b) { return a < b ? a : b; }

template <int D>
FI_INLINE vf swap_lanes(vf v) {
  if constexpr (D == 1) return (vf)vrev64q_f32((float32x4_t)v);
  else return (vf)vextq_f32((float32x4_t)v, (float32x4_t)v, 2);
}

// Sums of four products of signed bytes. Every lane of b is the same.
FI_INLINE vi signed_dot4(vi sum, vi a, vi b) {
#if defined(__ARM_FEATURE_DOTPROD)
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(a), "w"(b[0]));  // For the intrinsic, g++ fills all of b.
  return sum;
#else
  const int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  // Activations stay within 127, so two products sum within 16 bits and the result is SDOT's.
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
  // Volatile, or g++ would begin several products at once, and their temporaries would not fit the registers.
  asm volatile("sadalp %0.4s, %1.8h" : "+w"(sum) : "w"(pairs));
  return sum;
#endif
}

// SDOT needs both factors signed. Flipping the top bit of an unsigned byte subtracts 128 from it.
FI_INLINE vi dot4(vi sum, vi u8, vi s8) { return signed_dot4(sum, (vi)((vu)u8 ^ 0x80808080), s8); }
FI_INLINE vi dot8(vi sum, vi a, vi x, vi b, vi y) { return signed_dot4(signed_dot4(sum, a, x), b, y); }
FI_INLINE vi dot16(const vi (&u5)[4], const int32_t* lanes) {
  const vi first = dot8(vi{}, u5[0], splat(lanes[0]), u5[1], splat(lanes[1]));
  return dot8(first, u5[2], splat(lanes[2]), u5[3], splat(lanes[3]));
}

FI_INLINE vi repeat_table(const void* p) { return load_bits<vi>(p); }
FI_INLINE vi look_up(vi table, vi v) { return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)v); }

}  // namespace fi

#include "cpu/simd/partial.h"
