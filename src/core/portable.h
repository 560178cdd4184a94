// For headers that kernels of every back end share. Those stay within C++17 and use no library.
#pragma once

#ifdef __CUDACC__
#define FERRULE_HOST_DEVICE __host__ __device__
#else
#define FERRULE_HOST_DEVICE
#endif

namespace ferrule {

template <class T>
FERRULE_HOST_DEVICE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FERRULE_HOST_DEVICE constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace ferrule
