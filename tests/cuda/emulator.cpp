// The scheduler behind emulator.h. It refuses what a GPU would, and threads that part ways at a barrier or a shuffle.
#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/platform.cuh"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

// Saves the callee-saved registers on this stack, and resumes another. swapcontext would add a system call.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .text
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace fi {
namespace {

constexpr int kLanes = 32, kMaxThreads = 1024;
constexpr size_t kStack = 32 * 1024 + 320;  // Not a power of two, or the tops of the stacks would share cache sets.
constexpr int kMultiprocessors = 4;  // emulator.py has the same number.
constexpr int kSharedLimit = 64 * 1024;  // A T4's, the least of any GPU that CUDA 13 compiles for.
enum Order { kForward, kReverse, kShuffled };
enum Stop { kDone = -1, kShuffle = -2 };  // Or the line of a barrier.

struct Fiber {
  void* stack;
  int stop;
  bool awaited;
};

std::mutex turn;
Fiber fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStack];
void* scheduler;
const std::function<void()>* body;
float4* shared_memory;
uint64_t offered[2][kLanes];  // A lane may offer its next value before a later lane has taken this one.
int round_parity, lane_step, last_lane;
Order order = kForward;
std::mt19937 generator;
std::string dropped_file;
int dropped_line = 0;
int architecture = 90;
std::set<uintptr_t> launched;
const char* fault;  // A fiber cannot throw.

// Where a lane's nth value lies in an operand of the tensor cores: its lane % 4, its lane / 4 and each bit of n have a
// stride. The numbers are those of NVIDIA's own description, in CuTe's MMA_Traits and Copy_Traits, so that a kernel's
// misreading of the PTX manual shows here.
struct Layout {
  int quad, group, bits[3];

  int operator()(int lane, int n) const {
    return lane % 4 * quad + lane / 4 * group + (n & 1) * bits[0] + (n >> 1 & 1) * bits[1] + (n >> 2) * bits[2];
  }
};
constexpr Layout kA{32, 1, {16, 8, 128}}, kB{16, 1, {8, 64}}, kC{32, 1, {16, 8}};  // Column-major; b is 8 x 16.
constexpr Layout kLoaded{2, 8, {1, 64, 128}}, kTransposed{16, 1, {8, 64, 128}};    // Among the rows, end to end.
float operand_a[2][16 * 16], operand_b[2][8 * 16];
uint16_t matrices[2][kLanes * 8];

float widened(const uint32_t* words, int n, bool in_bf16) {
  static const std::vector<float> halves = [] {
    std::vector<float> all(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) all[bits] = __half2float(__ushort_as_half(bits));
    return all;
  }();
  const uint32_t bits = words[n / 2] >> n % 2 * 16 & 0xffff;
  return in_bf16 ? __uint_as_float(bits << 16) : halves[bits];
}

// Hands over to the warp's next lane, or after the last one to the scheduler.
inline void pause(int stop) {
  Fiber& self = fibers[threadIdx.x];
  self.stop = stop;
  if (int(threadIdx.x % kLanes) == last_lane) return switch_stack(&self.stack, scheduler);
  threadIdx.x += lane_step;
  switch_stack(&self.stack, fibers[threadIdx.x].stack);
}

void enter() {
  (*body)();
  pause(kDone);
}

// Runs a warp to its next barrier or its end, and returns which.
int run_warp(int warp) {
  const Fiber* lanes = fibers + warp * kLanes;
  do {
    threadIdx.x = warp * kLanes + (kLanes - 1 - last_lane);
    round_parity ^= 1;
    switch_stack(&scheduler, fibers[threadIdx.x].stack);
    for (int lane = 1; lane < kLanes; ++lane)
      if (lanes[lane].stop != lanes[0].stop)
        throw std::runtime_error("the lanes of a warp diverge at a shuffle or barrier");
  } while (lanes[0].stop == kShuffle);
  return lanes[0].stop;
}

template <class T>
void arrange(std::vector<T>& items) {
  std::iota(items.begin(), items.end(), 0);
  if (order == kReverse) std::reverse(items.begin(), items.end());
  if (order == kShuffled) std::shuffle(items.begin(), items.end(), generator);
}

void run_block(int threads, std::vector<int>& warps) {
  for (int thread = 0; thread < threads; ++thread) {
    void** top = reinterpret_cast<void**>(stacks[thread] + kStack);
    top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(enter);
    fibers[thread] = {top - 8, 0, false};
  }
  for (int stop = 0; stop != kDone;) {
    arrange(warps);
    stop = run_warp(warps[0]);
    for (size_t i = 1; i < warps.size(); ++i)
      if (run_warp(warps[i]) != stop) throw std::runtime_error("the warps of a block diverge at a barrier");
  }
  for (int thread = 0; thread < threads; ++thread)
    if (!fibers[thread].awaited) throw std::runtime_error("a thread returned without await_inputs");
}

}  // namespace

Context open_context(uintptr_t stream) { return {stream, kMultiprocessors, kSharedLimit, architecture, false, 0}; }

void await_inputs() { fibers[threadIdx.x].awaited = true; }

float4* dynamic_shared() { return shared_memory; }

void barrier(const char* file, int line) {
  if (line != dropped_line || !std::strstr(file, dropped_file.c_str())) pause(line);
}

uint64_t shuffle(uint64_t value, int lane) {
  uint64_t* values = offered[round_parity];
  values[threadIdx.x % kLanes] = value;
  pause(kShuffle);
  return values[lane % kLanes];
}

void multiply(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool in_bf16) {
  if (architecture < (in_bf16 ? 80 : 75)) fault = "this architecture has no such mma";
  const int lane = threadIdx.x % kLanes;
  float *left = operand_a[round_parity], *right = operand_b[round_parity];
  for (int n = 0; n < 8; ++n) left[kA(lane, n)] = widened(a, n, in_bf16);
  for (int n = 0; n < 4; ++n) right[kB(lane, n)] = widened(b, n, in_bf16);
  pause(kShuffle);
  for (int n = 0; n < 4; ++n) {
    const int row = kC(lane, n) % 16, column = kC(lane, n) / 16;
    float sum = 0;
    for (int k = 0; k < 16; ++k) sum += left[row + 16 * k] * right[column + 8 * k];
    c[n] += sum;
  }
}

void load_matrices(uint32_t (&m)[4], const void* row, bool transposed) {
  if (architecture < 75 || uintptr_t(row) % 16) fault = "ldmatrix needs sm_75 and aligned rows";
  const int lane = threadIdx.x % kLanes;
  uint16_t* rows = matrices[round_parity];
  std::memcpy(rows + 8 * lane, row, 16);
  pause(kShuffle);
  const Layout& layout = transposed ? kTransposed : kLoaded;
  for (int i = 0; i < 4; ++i) m[i] = rows[layout(lane, 2 * i)] | uint32_t(rows[layout(lane, 2 * i + 1)]) << 16;
}

void emulate(void* kernel, const std::function<void()>& thread, dim3 grid, int threads, size_t shared) {
  if (threads <= 0 || threads > kMaxThreads || threads % kLanes || shared + kStaticShared > kSharedLimit)
    throw std::runtime_error("the launch asks for too much, or for part of a warp");
  const std::lock_guard<std::mutex> lock(turn);
  Dl_info library;
  dladdr(kernel, &library);
  launched.insert(uintptr_t(kernel) - uintptr_t(library.dli_fbase));
  fault = nullptr;
  std::vector<float4> memory(shared / sizeof(float4));
  std::vector<int> warps(threads / kLanes);
  std::vector<uint64_t> blocks(uint64_t(grid.x) * grid.y * grid.z);
  body = &thread, shared_memory = memory.data(), gridDim = grid, blockDim = dim3(threads);
  lane_step = order == kReverse ? -1 : 1, last_lane = order == kReverse ? 0 : kLanes - 1;
  arrange(blocks);
  for (const uint64_t block : blocks) {
    blockIdx = {unsigned(block % grid.x), unsigned(block / grid.x % grid.y), unsigned(block / grid.x / grid.y)};
    std::fill(memory.begin(), memory.end(), float4{NAN, NAN, NAN, NAN});
    run_block(threads, warps);
    if (fault) throw std::runtime_error(fault);
  }
}

}  // namespace fi

#define FI_EXPORT extern "C" __attribute__((visibility("default")))

// Sets the order of blocks, warps and lanes, and takes out the barrier at a line of a file (line 0 for none).
FI_EXPORT void configure(int order, const char* file, int line, int architecture) {
  fi::order = fi::Order(order), fi::dropped_file = file, fi::dropped_line = line, fi::architecture = architecture;
  fi::generator.seed(0);
  fi::launched.clear();
}

// Whether the kernel at this place in the library has run since then.
FI_EXPORT int was_launched(uintptr_t place) { return fi::launched.count(place); }
