// GPUs have no integer division. These multiply by a reciprocal that the host works out.
#pragma once

#include <cstdint>

#include "backends/gpu/vendor.h"
#include "core/rows.h"

namespace ferrule::gpu {

// The smallest n for which 2^n >= value.
constexpr int CeilLog2(int64_t value) { return value <= 1 ? 0 : 64 - __builtin_clzll(value - 1); }

struct Division {
  int64_t quotient;
  int64_t remainder;
};

// Exact for every dividend from 0 to 2^63 - 1 (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value), shift_(CeilLog2(value)) {
    const __uint128_t excess = (uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  FERRULE_HOST_DEVICE int64_t value() const { return value_; }

  FERRULE_DEVICE Division Divide(int64_t dividend) const {
    const auto n = static_cast<uint64_t>(dividend);
    const auto quotient = static_cast<int64_t>((HighHalfOfProduct(n, multiplier_) + n) >> shift_);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int64_t value_ = 1;
  int shift_ = 0;
  uint64_t multiplier_ = 1;
};

// Rows::Locate without divisions.
template <int kOperands>
class RowFinder {
 public:
  explicit RowFinder(const Rows<kOperands>& rows) {
    for (int axis = 0; axis + 1 < rows.rank; ++axis)
      lengths_[axis] = Divisor(rows.axes[axis].length);
  }

  FERRULE_DEVICE void Locate(const Rows<kOperands>& rows, int64_t row,
                             int64_t (&offsets)[kOperands]) const {
    rows.Locate(row, offsets, *this);
  }

  FERRULE_DEVICE int64_t operator()(int64_t row, int axis) const {
    return lengths_[axis].Divide(row).quotient;
  }

 private:
  Divisor lengths_[FERRULE_MAX_RANK - 1];
};

}  // namespace ferrule::gpu
