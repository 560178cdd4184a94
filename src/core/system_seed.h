#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace ferrule {

inline uint64_t SystemSeed() {
  uint64_t seed = 0;
  if (getentropy(&seed, sizeof seed) != 0) throw std::system_error(errno, std::system_category());
  return seed;
}

}  // namespace ferrule
