// Which elements a team holds: one row, or a few neighbouring columns. Either is a tile of lines,
// and a long one is cut into segments, a team each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "backends/gpu/dropout.h"
#include "backends/gpu/fragment.h"
#include "backends/gpu/team.h"
#include "ops/softmax/softmax.h"

namespace ferrule::gpu {

// The calling thread's place.
struct Seat {
  int64_t tile;
  int64_t first_step;  // Its first pack's number along the line.
  int step;            // From one of its packs to the next.
  int across;
  bool taken;  // False for the teams that only fill the last block.
};

template <class T, int kPackCount>
struct TileBase {
  using Element = T;
  using Number = Arithmetic<T>;
  static constexpr int kPacks = kPackCount;
  static constexpr int kWidth = kPerAccess<T>;
  static constexpr int kSize = kPacks * kWidth;
  using Values = Array<Number, kSize>;
};

// Packs start where the output is aligned, which may be before the row does, so that an odd length
// costs only the two packs at its ends. With dropout they start where Philox's draws do, which for
// a dense tensor is the same place.
template <class T, int kPackCount, int kBlockLimit>
class RowTile : public TileBase<T, kPackCount> {
  using Base = TileBase<T, kPackCount>;

 public:
  using Base::kPacks;
  using Base::kWidth;
  static constexpr int kLines = 1;
  static constexpr int kMostAcross = 1;
  static constexpr int kMostThreads = kBlockLimit;

  struct Plan {
    explicit Plan(const SoftmaxParams& params)
        : tiles(params.rows.count), queries(std::max<int64_t>(params.queries, 1)) {
      const Operand& out = params.operands[SoftmaxParams::kOut];
      out_size_shift = CeilLog2(SizeOf(out.dtype));
      if (params.dropout.active) {
        starts_early = params.length % kWidth != 0;
      } else if (out.stride == 1) {
        uint64_t starts = reinterpret_cast<uintptr_t>(out.data) >> out_size_shift;
        for (int axis = 0; axis < params.rows.rank; ++axis) {
          starts |= params.rows.axes[axis].strides[SoftmaxParams::kOut];
        }
        starts_early = starts % kWidth != 0;
      }
      steps = CeilDiv<int64_t>(params.length + (starts_early ? kWidth - 1 : 0), kWidth);
    }

    int64_t tiles;
    int64_t steps = 0;  // Packs along a line.
    int across = 1;
    Divisor queries;
    int out_size_shift = 0;
    bool starts_early = false;
  };

  FERRULE_DEVICE RowTile(const SoftmaxParams& params, const RowFinder<SoftmaxParams::kRoles>& rows,
                         const Plan& plan, const Seat& seat)
      : params_(params), step_(seat.step * kWidth), row_index_(seat.tile * params.length) {
    rows.Locate(params.rows, seat.tile, starts_);
    const auto out = reinterpret_cast<uintptr_t>(params.operands[SoftmaxParams::kOut].data);
    const uint64_t start = params.dropout.active
                               ? row_index_
                               : (out >> plan.out_size_shift) + starts_[SoftmaxParams::kOut];
    first_ = seat.first_step * kWidth - static_cast<int>(plan.starts_early ? start % kWidth : 0);
    exists_ = visible_ = ColumnsBelow(seat.taken ? params.length : 0);
    if (params.queries != 0) {
      visible_ &= ColumnsBelow(params.VisibleColumns(plan.queries.Divide(seat.tile).remainder));
    }
  }

  FERRULE_DEVICE Mask exists() const { return exists_; }
  FERRULE_DEVICE Mask visible() const { return visible_; }  // All, unless causal.

  FERRULE_DEVICE Mask Kept() const {
    return KeptElements<kPacks, kWidth>(params_.dropout, row_index_ + first_, step_);
  }

  FERRULE_DEVICE Placement Place(SoftmaxParams::Role role) const {
    const int64_t stride = params_.operands[role].stride;
    return {params_.operands[role].data, starts_[role] + first_ * stride, step_ * stride, stride};
  }

 private:
  FERRULE_DEVICE Mask ColumnsBelow(int64_t end) const {
    const auto room = static_cast<int>(Clamp<int64_t>(end - first_, 0, kPacks * step_));
    Mask mask = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      mask |= FirstOf<kWidth>(room - pack * step_) << (pack * kWidth);
    }
    return first_ < 0 ? mask & ~Mask{0} << -first_ : mask;
  }

  const SoftmaxParams& params_;
  int step_;
  int64_t row_index_;  // The row-major index of the row's first element.
  int64_t starts_[SoftmaxParams::kRoles];
  int64_t first_;  // The thread's first column.
  Mask exists_;
  Mask visible_;
};

// For an axis that is not the innermost in memory. A pack holds one element each of several lines.
template <class T, int kPackCount>
class ColumnTile : public TileBase<T, kPackCount> {
  using Base = TileBase<T, kPackCount>;

 public:
  using Base::kPacks;
  using Base::kWidth;
  static constexpr int kLines = kWidth;
  static constexpr int kMostAcross = 8;  // A cache line.
  static constexpr int kMostThreads = 512;

  struct Plan {
    explicit Plan(const SoftmaxParams& params) : steps(params.length) {
      const int64_t lines = params.rows.inner().length;
      // Half a cache line, where that keeps a column in fewer blocks.
      const bool is_long = CeilDiv<int64_t>(steps, kPacks) * kMostAcross > kMostThreads;
      across = 1 << std::min(CeilLog2(CeilDiv<int64_t>(lines, kWidth)),
                             CeilLog2(is_long ? kMostAcross / 2 : kMostAcross));
      tiles_abreast = Divisor(CeilDiv<int64_t>(lines, across * kWidth));
      tiles = tiles_abreast.value() * (params.rows.count / lines);
      // Where packs cannot move whole, neighbouring threads take neighbouring lines.
      interleaved = !HasAlignedPacks(params, SoftmaxParams::kOut) &&
                    !HasAlignedPacks(params, SoftmaxParams::kInput);
    }

    int64_t tiles = 0;
    int64_t steps;
    int across = 1;
    Divisor tiles_abreast;
    bool interleaved = false;
  };

  FERRULE_DEVICE ColumnTile(const SoftmaxParams& params,
                            const RowFinder<SoftmaxParams::kRoles>& rows, const Plan& plan,
                            const Seat& seat)
      : params_(params),
        first_step_(seat.first_step),
        step_(seat.step),
        line_step_(plan.interleaved ? plan.across : 1) {
    const int64_t lines = params.rows.inner().length;
    const Division tile = plan.tiles_abreast.Divide(seat.tile);
    const int64_t first_line =
        tile.remainder * plan.across * kWidth + seat.across * (plan.interleaved ? 1 : kWidth);
    rows.Locate(params.rows, tile.quotient * lines + first_line, starts_);

    const auto room = static_cast<int>(Clamp<int64_t>(lines - first_line, 0, kWidth * line_step_));
    Mask of_pack = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) of_pack |= Mask{i * line_step_ < room} << i;
    const int64_t steps_left = seat.taken ? params.length - first_step_ : 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (pack * step_ < steps_left) exists_ |= of_pack << (pack * kWidth);
    }
  }

  FERRULE_DEVICE Mask exists() const { return exists_; }
  FERRULE_DEVICE Mask visible() const { return exists_; }

  FERRULE_DEVICE Placement Place(SoftmaxParams::Role role) const {
    const int64_t stride = params_.operands[role].stride;
    return {params_.operands[role].data, starts_[role] + first_step_ * stride, step_ * stride,
            line_step_ * params_.rows.inner().strides[role]};
  }

 private:
  static bool HasAlignedPacks(const SoftmaxParams& params, SoftmaxParams::Role role) {
    const Operand& operand = params.operands[role];
    uint64_t starts =
        reinterpret_cast<uintptr_t>(operand.data) / SizeOf(operand.dtype) | operand.stride;
    for (int axis = 1; axis < params.rows.rank; ++axis)
      starts |= params.rows.axes[axis].strides[role];
    return params.rows.inner().strides[role] == 1 && starts % kWidth == 0;
  }

  const SoftmaxParams& params_;
  int64_t first_step_;
  int step_;
  int line_step_;
  int64_t starts_[SoftmaxParams::kRoles];
  Mask exists_ = 0;
};

// By the operand that is written, as scattered stores cost more than scattered loads.
inline bool LinesAreColumns(const SoftmaxParams& params, SoftmaxParams::Role written) {
  return params.plain && params.rows.count > 1 &&
         std::abs(params.rows.inner().strides[written]) < std::abs(params.operands[written].stride);
}

template <class T>
inline constexpr int kPacksIn32Registers = 128 / sizeof(Arithmetic<T>) / kPerAccess<T>;

// A thread holds many packs, which spreads the cost of finding them, unless one thread would then
// hold a whole row: neighbouring lanes would touch different sectors, with most of their packs
// idle.
inline constexpr int kPacksInNarrowRows = 2;

template <class T>
bool IsNarrow(const SoftmaxParams& params, int many_packs) {
  return params.length <= many_packs * kPerAccess<T>;
}

}  // namespace ferrule::gpu
