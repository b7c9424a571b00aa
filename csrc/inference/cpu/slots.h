// What decode and prefill attention share: reading the KV cache, and the output gate.
#pragma once

#include "cpu/lanes.h"
#include "cpu/team.h"
#include "params/attention.h"

namespace fi {

constexpr float kLowest = -3e38f;  // The start of a running maximum. It is finite since -inf - -inf is NaN.

// Multiplies a finished result by its gate, while it is still in L1. Query q is head q % heads of token q / heads.
inline void apply_gate(const AttentionParams& p, int64_t query) {
  const float* gate = gate_of(p, query / p.heads, query % p.heads);
  const vf of_head = sigmoid(splat(*gate));
  float* out = p.out + query * p.head_size;
  for_vectors(p.head_size, [&](int64_t i, int n) {
    store(out + i, load(out + i, n) * (p.gate_size == 1 ? of_head : sigmoid(load(gate + i, n))), n);
  });
}

// A view of successive keys or values in the cache. Each one's real value is its elements times its scale.
template <class T>
struct Slots {
  const T* data;
  int64_t size, stride = slot_size<T>(size);

  FI_INLINE const T* operator[](int64_t j) const { return data + j * stride; }
  FI_INLINE Slots from(int64_t j) const { return {(*this)[j], size, stride}; }
  FI_INLINE float scale(int64_t j) const { return sizeof(T) == 1 ? load_bits<float>((*this)[j] + size) : 1; }
};

}  // namespace fi
