// Queues a plan's kernels on the caller's stream. Nothing here waits for the device, so a graph can capture it.
#include <stdexcept>

#include "cuda/platform.cuh"
#include "kernel.h"

namespace fi {

#if defined(__CUDACC__)

namespace {
__global__ void probe() {}
}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears an error that the device survives.
  throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
}

// This module's static runtime sees the device that torch's runtime has made current, since both ask the driver.
Context open_context(uintptr_t stream) {
  thread_local int cached_device = -1;
  thread_local Context context{};
  int device;
  check(cudaGetDevice(&device), "Finding the GPU");
  if (device != cached_device) {
    cached_device = -1;
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, probe), "Loading the kernels (does TORCH_CUDA_ARCH_LIST name this GPU?)");
    int driver;
    check(cudaDriverGetVersion(&driver), "A query");
    context.architecture = code.ptxVersion;
    context.can_overlap = code.ptxVersion >= 90 && driver >= 12030;  // Before 12.3, a graph cannot hold such launches.
    check(cudaDeviceGetAttribute(&context.multiprocessors, cudaDevAttrMultiProcessorCount, device), "A query");
    check(cudaDeviceGetAttribute(&context.shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "A query");
    cached_device = device;
  }
  context.stream = stream;
  return context;
}

#endif

void replay(const std::vector<Call>& calls, int concurrency, uintptr_t stream) {
  Context context = open_context(stream);
  context.can_overlap &= concurrency > 1;
  for (const Call& call : calls) {
    try {
      call.kernel->run(call.params.data(), context);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(call.kernel->name + ": " + error.what());
    }
  }
}

}  // namespace fi
