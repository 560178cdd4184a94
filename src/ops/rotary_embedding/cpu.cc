#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "core/error.h"
#include "ops/rotary_embedding/rotary_embedding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rotary_embedding/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/rotary_embedding/cpu_heads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum RotaryParams::Role;

// Takes a few tokens at a time, and visits their heads in the order of memory.
class Rotator {
 public:
  explicit Rotator(const RotaryParams& params)
      : params_(params),
        run_(params.tokens.inner().length),
        pitch_(RoundUp(params.width, 2 * kLanes<Floats>)),
        group_(std::min(run_, std::clamp<int64_t>(kAngleElements / pitch_, 1, kMostTokens))),
        groups_per_run_(CeilDiv(run_, group_)) {
    cosines_ = scratch_.Add<float>(group_ * pitch_);
    sines_ = scratch_.Add<float>(group_ * pitch_);
    staging_ = scratch_.Add<std::byte>(std::max(group_, kRowsStaged) * pitch_ * sizeof(double));
  }

  Job job() const {
    const int64_t heads = params_.heads[kQuery].count + params_.heads[kKey].count;
    return {.items = params_.tokens.count / run_ * groups_per_run_,
            .item_cost = group_ * (heads + 1) * params_.width / 3,
            .worker_bytes = scratch_.bytes()};
  }

  void RotateGroup(int64_t index, std::byte* scratch) const {
    const int64_t start = index % groups_per_run_ * group_;
    const int64_t tokens = std::min(group_, run_ - start);
    int64_t offsets[kRoles];
    params_.tokens.Locate(index / groups_per_run_ * run_ + start, offsets);
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t at = offsets[kPositions] + token * params_.tokens.inner().strides[kPositions];
      Prepare(LoadIndex(params_.positions, params_.positions_dtype, at), token, scratch);
    }
    for (const auto role : {kQuery, kKey}) {
      const RotaryParams::Heads& heads = params_.heads[role];
      if (heads.count == 0) continue;
      std::byte* data = heads.data + offsets[role] * SizeOf(params_.dtype);
      const Matrix by_token = {data, params_.dtype, params_.tokens.inner().strides[role],
                               heads.stride};
      const Matrix by_head = {data, params_.dtype, heads.head_stride, heads.stride};
      const bool heads_outside =
          heads.count == 1 ||
          (tokens > 1 && std::abs(by_head.row_stride) > std::abs(by_token.row_stride));
      for (int64_t i = 0; i < (heads_outside ? heads.count : tokens); ++i) {
        Matrix rows = heads_outside ? by_token : by_head;
        rows.data = (heads_outside ? by_head : by_token).At(i, 0).data;
        if (heads_outside) {
          Rotate(rows, tokens, AnglesOf(0, scratch), pitch_, scratch);
        } else {
          Rotate(rows, heads.count, AnglesOf(i, scratch), 0, scratch);
        }
      }
    }
  }

 private:
  static constexpr int64_t kAngleElements = 2048;
  static constexpr int64_t kMostTokens = 16;
  static constexpr int64_t kRowsStaged = kMostTokens;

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
        if (params_.is_neox)
          return RotateRows<true, T>(dense, part, params_.width, angles, angle_step);
        RotateRows<false, T>(dense, part, params_.width, angles, angle_step);
      });
      Scatter(dense, rows.At(first, 0), part, params_.width);
    }
  }

  const RotaryParams& params_;
  int64_t run_;
  int64_t pitch_;
  int64_t group_;
  int64_t groups_per_run_;
  ScratchLayout scratch_;
  ScratchLayout::Array<float> cosines_;
  ScratchLayout::Array<float> sines_;
  ScratchLayout::Array<std::byte> staging_;
};

void CheckPositions(const RotaryParams& params) {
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

}  // namespace

void RotaryEmbedding(const Context& context, const RotaryParams& params) {
  CheckPositions(params);
  if (params.width == 0) return;
  const Rotator rotator(params);
  Team(context, rotator.job()).Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem([&](int64_t index)
                           HWY_ATTR { rotator.RotateGroup(index, worker.scratch()); });
  });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(RotaryEmbedding);

void RotaryEmbedding(const Context& context, const RotaryParams& params) {
  HWY_DYNAMIC_DISPATCH(RotaryEmbedding)(context, params);
}

}  // namespace ferrule::cpu
#endif
