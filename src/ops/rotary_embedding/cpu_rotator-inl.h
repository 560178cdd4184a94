// Takes tokens from their positions to their rotated heads.
#if defined(FERRULE_ROTARY_CPU_ROTATOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ROTARY_CPU_ROTATOR_INL_H_
#undef FERRULE_ROTARY_CPU_ROTATOR_INL_H_
#else
#define FERRULE_ROTARY_CPU_ROTATOR_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/row_blocks.h"
#include "core/error.h"
#include "ops/rotary_embedding/cpu_heads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Takes a few tokens at a time, and visits their heads in the order of memory.
class Rotator {
  using enum RotaryParams::Role;

 public:
  explicit Rotator(const RotaryParams& params)
      : params_(params),
        pitch_(RoundUp<int64_t>(std::max<int64_t>(params.width, 1), kFloatPair)),
        token_elements_((params.heads[kQuery].count + params.heads[kKey].count + 1) * params.width +
                        1),
        groups_(params.tokens, params.tokens.count == 1 ? 1 : TokensAtOnce()),
        cosines_(scratch_.Add<float>(groups_.most_rows() * pitch_)),
        sines_(scratch_.Add<float>(groups_.most_rows() * pitch_)),
        staging_(scratch_.Add<std::byte>(kRowsStaged * pitch_ * sizeof(float))) {}

  Job job() const {
    return {.items = groups_.count(),
            .item_cost = groups_.most_rows() * token_elements_ / 3,
            .worker_bytes = scratch_.bytes()};
  }

  using Group = RowBlocks<kRoles>::Block;

  Group group(int64_t item) const { return groups_[item]; }

  void RotateGroup(const Group& group, std::byte* scratch) const {
    if (params_.width == 0) return;
    const int64_t* token_strides = params_.tokens.inner().strides;
    for (int64_t token = 0; token < group.rows; ++token) {
      const int64_t at = group.offsets[kPositions] + token * token_strides[kPositions];
      Prepare(LoadIndex(params_.positions, params_.positions_dtype, at), token, scratch);
    }
    for (const auto role : {kQuery, kKey}) {
      const RotaryParams::Heads& heads = params_.heads[role];
      if (heads.count == 0) continue;
      const auto rows_from = [&](int64_t offset, int64_t row_stride) {
        return Matrix{heads.data + (group.offsets[role] + offset) * SizeOf(params_.dtype),
                      params_.dtype, row_stride, heads.stride};
      };
      if (group.rows > 1 && HasTokensInnermost(role)) {
        for (int64_t head = 0; head < heads.count; ++head) {
          Rotate(rows_from(head * heads.head_stride, token_strides[role]), group.rows,
                 AnglesOf(0, scratch), pitch_, scratch);
        }
      } else {
        for (int64_t token = 0; token < group.rows; ++token) {
          Rotate(rows_from(token * token_strides[role], heads.head_stride), heads.count,
                 AnglesOf(token, scratch), 0, scratch);
        }
      }
    }
  }

 private:
  static constexpr int64_t kRowsStaged = 32;

  bool HasTokensInnermost(RotaryParams::Role role) const {
    return params_.heads[role].count == 1 || std::abs(params_.heads[role].head_stride) >
                                                 std::abs(params_.tokens.inner().strides[role]);
  }

  // As many as keep their angles in the first-level cache, or fewer, to share among threads.
  int64_t TokensAtOnce() const {
    const int64_t wanted = HasTokensInnermost(kQuery) ? 2048 / pitch_ : 16384 / token_elements_;
    return std::clamp<int64_t>(wanted, 1, kRowsStaged);
  }

  Angles AnglesOf(int64_t token, std::byte* scratch) const {
    return {cosines_.In(scratch) + token * pitch_, sines_.In(scratch) + token * pitch_};
  }

  void Prepare(int64_t position, int64_t token, std::byte* scratch) const {
    const RotaryParams::Table& table = params_.table;
    const Matrix whole = {table.data, table.dtype, table.row_stride, table.stride};
    const Matrix row = Gather(whole.At(position, 0), 1, params_.width, staging_.In(scratch));
    WithFloatingType(table.dtype, [&]<class T>(T) FERRULE_INLINE {
      ReadAngles(params_, row.Row<const T>(0), AnglesOf(token, scratch));
    });
  }

  // Rows with angles of their own are never more than are staged at once.
  void Rotate(const Matrix& rows, int64_t count, Angles angles, int64_t angle_step,
              std::byte* scratch) const {
    const int64_t at_once = rows.has_dense_rows() ? count : kRowsStaged;
    for (int64_t first = 0; first < count; first += at_once) {
      const int64_t part = std::min(at_once, count - first);
      const Matrix dense = Gather(rows.At(first, 0), part, params_.width, staging_.In(scratch));
      WithDataType(rows.dtype, [&]<class T>(T) FERRULE_INLINE {
        const auto rotate = params_.is_neox ? RotateRows<true, T> : RotateRows<false, T>;
        rotate(dense, part, params_.width, angles, angle_step);
      });
      Scatter(dense, rows.At(first, 0), part, params_.width);
    }
  }

  const RotaryParams& params_;
  int64_t pitch_;
  int64_t token_elements_;  // Its angles count as one more head.
  RowBlocks<kRoles> groups_;
  ScratchLayout scratch_;
  ScratchLayout::Array<float> cosines_;
  ScratchLayout::Array<float> sines_;
  ScratchLayout::Array<std::byte> staging_;
};

inline void CheckPositions(const RotaryParams& params) {
  using enum RotaryParams::Role;
  const auto& run = params.tokens.inner();
  for (int64_t first = 0; first < params.tokens.count; first += run.length) {
    int64_t offsets[kRoles];
    params.tokens.Locate(first, offsets);
    for (int64_t i = 0; i < run.length; ++i) {
      const int64_t position = LoadIndex(params.positions, params.positions_dtype,
                                         offsets[kPositions] + i * run.strides[kPositions]);
      if (position < 0 || position >= params.table.rows) {
        Refuse(FERRULE_INVALID_INDEX, "positions has ", position, " for token ", first + i,
               ", expected one of cos_sin_cache's ", params.table.rows, " rows");
      }
    }
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
