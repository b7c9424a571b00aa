// The kernel registry. Each back end's sources register their kernels here, and bindings.cpp exposes them to Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

// Lists every field of a struct, so that Python can fill it by name, or check its own copy of the layout.
#define FI_FIELDS(...)                                \
  static constexpr const char* kNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

// An enum whose names Python can read, to check its own copy (runtime/abi.py).
#define FI_ENUM(Name, ...)              \
  enum Name : int64_t { __VA_ARGS__ }; \
  constexpr const char* k##Name##Names = #__VA_ARGS__

// Marks a function that the CPU and the CUDA kernels share.
#if defined(__CUDACC__)
#define FI_SHARED __host__ __device__ __forceinline__
#else
#define FI_SHARED inline __attribute__((always_inline))
#endif

namespace fi {

// Defined by each back end. On the CPU it identifies a thread within its team; on CUDA it holds the stream.
struct Context;

struct Field {
  enum Kind { kPointer, kInteger, kFloat } kind;
  size_t offset;
};

struct Kernel {
  std::string name;
  const char* field_names;
  std::vector<Field> fields;
  size_t params_size;
  void (*run)(const void* params, Context& context);
};

// A kernel bound to its params.
struct Call {
  const Kernel* kernel;
  std::vector<uint64_t> params;
};

// Defined by each back end: runs the calls in order. Throws std::exception on failure.
// `concurrency` counts threads on the CPU. On CUDA it counts kernels: with 2, one may start while the previous one is
// still finishing.
void replay(const std::vector<Call>& calls, int concurrency, uintptr_t stream);

inline std::vector<Kernel>& registry() {
  static std::vector<Kernel> kernels;
  return kernels;
}

template <class T>
constexpr Field::Kind field_kind() {
  static_assert(std::is_pointer_v<T> || std::is_same_v<T, int64_t> || std::is_same_v<T, float>,
                "params hold pointers, int64_t and float");
  return std::is_pointer_v<T> ? Field::kPointer : std::is_same_v<T, float> ? Field::kFloat : Field::kInteger;
}

template <class Params, void (*Run)(const Params&, Context&)>
bool add_kernel(const char* name) {
  Params params{};
  const auto describe = [&](auto&... field) {
    return std::vector<Field>{{field_kind<std::remove_reference_t<decltype(field)>>(),
                               size_t(reinterpret_cast<char*>(&field) - reinterpret_cast<char*>(&params))}...};
  };
  registry().push_back({name, Params::kNames, std::apply(describe, params.fields()), sizeof(Params),
                        [](const void* bound, Context& context) { Run(*static_cast<const Params*>(bound), context); }});
  return true;
}

}  // namespace fi

#define FI_KERNEL(name, Params, ...) \
  [[maybe_unused]] const bool name##_registered = ::fi::add_kernel<Params, __VA_ARGS__>(#name)

// Registers op_fp32, op_fp16 and op_bf16 from a template over the back end's float, fp16 and bf16 types.
#define FI_FLOAT_KERNELS(op, Params, function)  \
  FI_KERNEL(op##_fp32, Params, function<float>); \
  FI_KERNEL(op##_fp16, Params, function<fp16>);  \
  FI_KERNEL(op##_bf16, Params, function<bf16>)

// Like FI_FLOAT_KERNELS, plus op_int8: one kernel for each dtype of the KV cache.
#define FI_CACHE_KERNELS(op, Params, function) \
  FI_FLOAT_KERNELS(op, Params, function);      \
  FI_KERNEL(op##_int8, Params, function<int8_t>)
