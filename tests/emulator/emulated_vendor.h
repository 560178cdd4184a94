// Takes the place of a header in src/backends/gpu/vendors.
#pragma once

#include <cmath>
#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "backends/gpu/vendors/cublas_like.h"
#include "fibers.h"
#include "halves.h"
#include "hardware.h"
#include "streams.h"
#include "tensor_cores.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the language's own names.
#define __host__
#define __device__
#define __forceinline__ inline
#define __syncthreads emulator::BlockBarrier
#define threadIdx emulator::thread_index
#define FERRULE_GPU_API(name) emulator::name

inline float __fmul_rn(float a, float b) { return a * b; }
inline int __clz(int bits) { return __builtin_clz(bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
// NOLINTEND(bugprone-reserved-identifier)

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

namespace ferrule::gpu {

using Status = emulator::Error_t;
using Stream = emulator::Stream_t;

struct Vendor {
  static constexpr int kLanes = emulator::kHardware.lanes;
  static constexpr int64_t kMostBlocks = emulator::kMostBlocks;
  static constexpr bool kHasClusters = emulator::kHardware.most_cluster_blocks > 1;
  static constexpr bool kHasTensorCores = emulator::kHardware.has_ptx;
  static constexpr bool kCopiesInBackground = emulator::kHardware.has_ptx;
  static constexpr bool kConvertsFp8 = false;
  static constexpr size_t kBlasWorkspaceBytes = 16 << 10;

  // The double is in this module.
  static CublasLike OpenBlas() { return {FERRULE_EMULATED_MODULE, "ferrule_blas", ""}; }

  static Status AllocatePinned(void** memory, size_t bytes) {
    return emulator::MallocHost(memory, bytes);
  }

  template <class Kernel>
  static int MostClusterBlocks() {
    return emulator::MostClusterBlocks();
  }

  template <class Kernel>
  static Status Launch(Stream stream, const Grid& grid, const Kernel& kernel, int64_t first_block) {
    static_assert(std::is_trivially_copyable_v<Kernel>);
    using Shared = typename Kernel::Shared;
    const auto run = [kernel, first_block](int64_t block, void* shared) {
      kernel(first_block + block, *static_cast<Shared*>(shared));
    };
    return emulator::Enqueue(stream,
                             {grid.blocks, grid.threads, grid.cluster_blocks, sizeof(Shared), run},
                             Kernel::kMostThreads, sizeof run);
  }

  static void ClusterBarrier(int line = __builtin_LINE()) { emulator::ClusterBarrier(line); }

  template <class T>
  static const T* InClusterBlock(const T* shared, int block) {
    return static_cast<const T*>(emulator::InClusterBlock(shared, block));
  }

  template <class T>
  static T ShuffleXor(T value, int lanes) {
    struct Offer {
      T value;
      int lanes;
    } own = {value, lanes};
    emulator::WithWarp(
        [](void* const* offers) {
          const int distance = static_cast<Offer*>(offers[0])->lanes;
          if (distance >= kLanes) emulator::Fault("a shuffle names a lane that does not exist");
          for (int lane = 0; lane < kLanes; ++lane) {
            auto& offer = *static_cast<Offer*>(offers[lane]);
            if (offer.lanes != distance) emulator::Fault("a warp's lanes diverge at a shuffle");
            if (lane < (lane ^ distance))
              std::swap(offer.value, static_cast<Offer*>(offers[lane ^ distance])->value);
          }
        },
        &own);
    return own.value;
  }

  static void Store16(void* address, const uint32_t (&words)[4]) {
    struct alignas(16) Vector {
      uint32_t words[4];
    };
    *static_cast<Vector*>(address) = {{words[0], words[1], words[2], words[3]}};
  }

  // As the hardware does it, a subnormal result is flushed.
  static float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
  static float Reciprocal(float x) { return std::abs(x) > 0x1p126F ? 0 : 1 / x; }

  static float WidenHalf(uint16_t bits) { return emulator::Widen(bits, true); }

  static uint32_t RoundToHalves(float low, float high) {
    return emulator::Round(low, true) | uint32_t{emulator::Round(high, true)} << 16;
  }

  static uint32_t RoundToBFloats(float low, float high) {
    return emulator::Round(low, false) | uint32_t{emulator::Round(high, false)} << 16;
  }

  template <class T>
  static void CopyInBackground(T* to, const T* from, int index, bool present) {
    emulator::CopyInBackground(to, present ? from + index : nullptr, sizeof(T));
  }

  static void WaitForCopies() { emulator::WaitForCopies(); }

  template <bool kTransposed>
  static void LoadMatrices(const void* row, uint32_t (&words)[4]) {
    emulator::LoadMatrices(row, kTransposed, words);
  }

  template <bool kHalf>
  static void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0, uint32_t b1, float& c0, float& c1,
                          float& c2, float& c3) {
    emulator::MatrixOperands own = {{a[0], a[1], a[2], a[3]}, {b0, b1}, {c0, c1, c2, c3}};
    emulator::MultiplyAdd(own, kHalf);
    std::tie(c0, c1, c2, c3) = std::tie(own.c[0], own.c[1], own.c[2], own.c[3]);
  }
};

}  // namespace ferrule::gpu
