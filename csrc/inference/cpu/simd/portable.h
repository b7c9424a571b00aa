// No intrinsics: the compiler maps these 16-byte vectors to whatever the target has.
#pragma once

namespace fi {

constexpr int kRegisters = 16;

using shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using bytes = int8_t __attribute__((vector_size(kLanes)));

FI_INLINE vu load_shorts(const void* p) { return __builtin_convertvector(load_bits<shorts>(p), vu); }
FI_INLINE void store_shorts(void* p, vu v) { store_bits(p, __builtin_convertvector(v, shorts)); }

FI_INLINE vf load(const int8_t* p) { return vf{float(p[0]), float(p[1]), float(p[2]), float(p[3])}; }
FI_INLINE vf load(const bf16* p) { return (vf)(load_shorts(p) << 16); }
FI_INLINE void store(bf16* p, vf v) { store_shorts(p, bf16_bits(v)); }

FI_INLINE vf load(const fp16* p) {
  const vu bits = load_shorts(p);
  const vi size = (vi)(bits & 0x7fff);
  const vi normal = (size << 13) + (size >= 0x7c00 ? splat(224 << 23) : splat(112 << 23));  // Moves the exponent.
  const vf magnitude = size < 0x400 ? to_floats(size) * 0x1p-24f : (vf)normal;
  return (vf)((vu)magnitude | (bits & 0x8000) << 16);
}

FI_INLINE void store(fp16* p, vf v) {
  const vu size = (vu)v & 0x7fffffff;
  const vu normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const vu subnormal = (vu)((vf)size + 0.5f) - 0x3f000000;  // Floats near 0.5 are 2^-24 apart, as subnormals are.
  const vu beyond = v == v ? vu{} + 0x7c00 : vu{} + 0x7e00;
  const vu magnitude = (vf)size < 0x1p-14f ? subnormal : (vf)size < 65536.0f ? normal : beyond;
  store_shorts(p, magnitude | (((vu)v >> 16) & 0x8000));
}

FI_INLINE void stream(void* p, vf v) { store_bits(p, v); }
FI_INLINE void finish_streams() {}

FI_INLINE void store_bytes(void* p, vi v) { store_bits(p, __builtin_convertvector(v, bytes)); }

FI_INLINE vf vmax(vf a, vf b) { return a > b ? a : b; }
FI_INLINE vf vmin(vf a, vf b) { return a < b ? a : b; }

template <int D>
FI_INLINE vf swap_lanes(vf v) { return vf{v[0 ^ D], v[1 ^ D], v[2 ^ D], v[3 ^ D]}; }

// Like the x86 instruction, this needs each neighbouring pair of products to sum within 16 bits.
FI_INLINE vi dot4(vi sum, vi u8, vi s8) {
  using wide = int16_t __attribute__((vector_size(4 * kLanes)));
  using unsigned_wide = uint16_t __attribute__((vector_size(4 * kLanes)));
  const wide even = ((wide)u8 & 0xff) * ((wide)((unsigned_wide)s8 << 8) >> 8);
  const vi pairs = (vi)(even + (wide)((unsigned_wide)u8 >> 8) * ((wide)s8 >> 8));
  return sum + (pairs >> 16) + ((vi)((vu)pairs << 16) >> 16);
}

FI_INLINE vi dot8(vi sum, vi a, vi x, vi b, vi y) { return dot4(dot4(sum, a, x), b, y); }
FI_INLINE vi dot16(const vi (&u5)[4], const int32_t* lanes) {
  const vi first = dot8(vi{}, u5[0], splat(lanes[0]), u5[1], splat(lanes[1]));
  return dot8(first, u5[2], splat(lanes[2]), u5[3], splat(lanes[3]));
}

FI_INLINE vi repeat_table(const void* p) { return load_bits<vi>(p); }
FI_INLINE vi look_up(vi table, vi v) {
  using all_bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  all_bytes found;
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = ((all_bytes)table)[((all_bytes)v)[i] & 15];
  return (vi)found;
}

}  // namespace fi

#include "cpu/simd/partial.h"
