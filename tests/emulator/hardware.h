// The limits that the emulator enforces, from each vendor's documents and not from Ferrule's
// source.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Hardware {
  int lanes;
  int most_threads;
  size_t most_shared_bytes;  // On the smallest GPU that is built for.
  size_t most_parameter_bytes;
  int most_cluster_blocks;  // On device 0. Device 1 has no clusters, like an A100.
  bool has_ptx;  // Its matrix instructions and background copies.
};

inline constexpr Hardware kNvidia = {32, 1024, 99 << 10, 4096, 8, true};
inline constexpr Hardware kMetax = {64, 1024, 64 << 10, 4096, 1, false};
inline constexpr Hardware kHardware = FERRULE_EMULATED_VENDOR;

// Far below any vendor's limit, so that cases of ordinary size go past it.
inline constexpr int64_t kMostBlocks = 500;

}  // namespace emulator
