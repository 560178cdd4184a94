// A small kernel that sums a block's numbers, with the fault that the command line names, or
// "none". It exits with 0 only if the emulator let it run and the sums are right.
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "backends/gpu/runtime.h"

namespace ferrule::gpu {
namespace {

enum class Fault : uint8_t {
  kNone,
  kMissingBarrier,
  kUnwrittenShared,
  kUnfinishedCopy,
  kMatrixNotShared,
  kAssumes32Lanes,
  kMisalignedAccess,
  kDivergentBarrier,
  kDivergentShuffle,
  kTooManyThreads,
  kTooManyBlocks,
  kTooMuchShared,
};

constexpr int kThreads = 256;
constexpr int kBlocks = 3;

template <size_t kSharedBytes>
struct BlockSum : KernelDefaults {
  struct alignas(16) Four {
    float values[4];
  };
  struct Shared {
    float of_warp[kSharedBytes / sizeof(float)];
    Four copies[kThreads];
  };

  void operator()(int64_t block, Shared& shared) const {
    const float* first = numbers + 4 * ThreadInGrid(block) + (fault == Fault::kMisalignedAccess);
    Four four = *reinterpret_cast<const Four*>(first);
    if (fault == Fault::kNone || fault == Fault::kUnfinishedCopy) {
      Vendor::CopyInBackground(&shared.copies[threadIdx.x], reinterpret_cast<const Four*>(first), 0,
                               true);
      if (fault == Fault::kNone) Vendor::WaitForCopies();
      four = shared.copies[threadIdx.x];
      Vendor::WaitForCopies();
    }
    uint32_t words[4];
    if (fault == Fault::kMatrixNotShared) Vendor::LoadMatrices<false>(first, words);
    float sum = four.values[0] + four.values[1] + four.values[2] + four.values[3];
    if (fault == Fault::kDivergentShuffle && threadIdx.x == 5) return;
    const int lanes = fault == Fault::kAssumes32Lanes ? 32 : kLanes;
    for (int distance = 1; distance < lanes; distance *= 2)
      sum += Vendor::ShuffleXor(sum, distance);

    if (threadIdx.x % kLanes == 0) shared.of_warp[threadIdx.x / kLanes] = sum;
    if (fault == Fault::kDivergentBarrier && threadIdx.x < kLanes) return;
    if (fault != Fault::kMissingBarrier) __syncthreads();
    // The last thread reads, so that threads in their natural order would need no barrier.
    if (threadIdx.x != kThreads - 1) return;
    const int warps = kThreads / kLanes + (fault == Fault::kUnwrittenShared);
    for (int warp = 0; warp < warps; ++warp) sums[block] += shared.of_warp[warp];
  }

  Fault fault;
  const float* numbers;
  float* sums;
};

template <size_t kSharedBytes>
int SumWith(Fault fault) {
  const std::vector<float> ones(4 * kThreads * kBlocks + 1, 1);
  std::vector<float> sums(kBlocks);
  Grid grid = {kBlocks, kThreads};
  if (fault == Fault::kTooManyThreads) grid.threads += kLanes;
  if (fault == Fault::kTooManyBlocks) grid.blocks = Vendor::kMostBlocks + 1;
  const BlockSum<kSharedBytes> kernel = {{}, fault, ones.data(), sums.data()};
  if (const Status status = Vendor::Launch(nullptr, grid, kernel, 0)) {
    std::fprintf(stderr, "%s\n", emulator::GetErrorString(status));
    return 1;
  }
  emulator::DeviceSynchronize();
  if (sums == std::vector<float>(kBlocks, 4 * kThreads)) return 0;
  std::fputs("wrong sums\n", stderr);
  return 1;
}

}  // namespace
}  // namespace ferrule::gpu

int main(int /*argc*/, char** argv) {  // NOLINT(bugprone-exception-escape): a failure either way.
  using ferrule::gpu::Fault;
  using ferrule::gpu::SumWith;
  const std::map<std::string, Fault> faults = {{"none", Fault::kNone},
                                               {"missing_barrier", Fault::kMissingBarrier},
                                               {"unwritten_shared", Fault::kUnwrittenShared},
                                               {"unfinished_copy", Fault::kUnfinishedCopy},
                                               {"matrix_not_shared", Fault::kMatrixNotShared},
                                               {"assumes_32_lanes", Fault::kAssumes32Lanes},
                                               {"misaligned_access", Fault::kMisalignedAccess},
                                               {"divergent_barrier", Fault::kDivergentBarrier},
                                               {"divergent_shuffle", Fault::kDivergentShuffle},
                                               {"too_many_threads", Fault::kTooManyThreads},
                                               {"too_many_blocks", Fault::kTooManyBlocks},
                                               {"80_kib_shared", Fault::kTooMuchShared}};
  const Fault fault = faults.at(argv[1]);
  return fault == Fault::kTooMuchShared ? SumWith<80 << 10>(fault) : SumWith<64>(fault);
}
