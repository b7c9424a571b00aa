// Loads and stores of part of a vector, for instruction sets that cannot mask them.
#pragma once

namespace fi {

template <class T>
FI_INLINE vf load(const T* p, int n) {
  if (n == kLanes) return load(p);
  T part[kLanes] = {};
  std::memcpy(part, p, n * sizeof(T));
  return load(part);
}

template <class T>
FI_INLINE void store(T* p, vf v, int n) {
  if (n == kLanes) return store(p, v);
  T part[kLanes];
  store(part, v);
  std::memcpy(p, part, n * sizeof(T));
}

}  // namespace fi
