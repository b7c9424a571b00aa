// Reading queries and the KV cache.
#pragma once

#include "cpu/lanes.h"
#include "cpu/team.h"
#include "params/attention.h"

namespace fi {

constexpr float kLowest = -3e38f;  // The start of a running maximum. It is finite since -inf - -inf is NaN.

inline const float* query_of(const AttentionParams& p, int64_t t, int64_t head) {
  return p.qkv + (t * p.qkv_heads + head) * p.head_size;
}

// A view of successive keys or values in the cache. Each one's real value is its elements times its scale.
template <class T>
struct Slots {
  const T* data;
  int64_t size;

  FI_INLINE int64_t stride() const { return slot_size<T>(size); }
  FI_INLINE const T* operator[](int64_t j) const { return data + j * stride(); }
  FI_INLINE Slots from(int64_t j) const { return {(*this)[j], size}; }
  FI_INLINE float scale(int64_t j) const { return sizeof(T) == 1 ? load_bits<float>((*this)[j] + size) : 1; }
};

}  // namespace fi
