#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "core/error.h"
#include "ops/rotary_embedding/rotary_embedding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rotary_embedding/cpu.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum RotaryParams::Role;
using Floats = hn::ScalableTag<float>;

// One token's angles in f32, laid out as its heads want them, so all heads share the conversion.
// NeoX has a cosine and a sine for each pair. The interleaved style has them for each element, the
// sine carrying the sign with which the element's partner is added.
struct Angles {
  float* cosines;
  float* sines;
};

template <class T>
void ReadAngles(const RotaryParams& params, const T* row, Angles angles) {
  const Floats d;
  const int64_t pairs = params.width / 2;
  const auto direction = hn::Set(d, params.inverse ? -1.0F : 1.0F);
  const auto put = [&](auto first, auto second, float* to, int64_t i) FERRULE_INLINE {
    if (params.is_neox) return hn::Store(second, d, to + i);
    hn::StoreInterleaved2(first, second, d, to + 2 * i);
  };
  ReadRow(d, row, pairs, hn::Zero(d),
          [&](int64_t i, auto cosine) FERRULE_INLINE { put(cosine, cosine, angles.cosines, i); });
  ReadRow(d, row + pairs, pairs, hn::Zero(d), [&](int64_t i, auto v) FERRULE_INLINE {
    const auto sine = hn::Mul(v, direction);
    put(hn::Neg(sine), sine, angles.sines, i);
  });
}

template <class T>
HWY_INLINE void RotateHalves(T* head, int64_t width, const Angles angles) {
  const int64_t pairs = width / 2;
  T* second_half = head + pairs;
  const auto rotate = [&](auto d, int64_t i) FERRULE_INLINE {
    const auto x = LoadWide(d, head + i);
    const auto y = LoadWide(d, second_half + i);
    const auto cosine = hn::LoadU(d, angles.cosines + i);
    const auto sine = hn::LoadU(d, angles.sines + i);
    struct {
      hn::Vec<decltype(d)> x, y;
    } turned = {hn::NegMulAdd(y, sine, hn::Mul(x, cosine)),
                hn::MulAdd(x, sine, hn::Mul(y, cosine))};
    return turned;
  };
  int64_t i = 0;
  for (; i + 2 * kLanes<Floats> <= pairs; i += 2 * kLanes<Floats>) {
    const auto first = rotate(Floats(), i);
    const auto second = rotate(Floats(), i + kLanes<Floats>);
    StorePair(Floats(), {first.x, second.x}, head + i);
    StorePair(Floats(), {first.y, second.y}, second_half + i);
  }
  ForEachVector(Floats(), i, pairs, [&](auto d, int64_t j) FERRULE_INLINE {
    const auto turned = rotate(d, j);
    StoreNarrow(d, turned.x, head + j);
    StoreNarrow(d, turned.y, second_half + j);
  });
}

template <class T>
HWY_INLINE void RotateNeighbours(T* head, int64_t width, const Angles angles) {
  const auto rotate = [&](auto d, int64_t i) FERRULE_INLINE {
    const auto x = LoadWide(d, head + i);
    return hn::MulAdd(hn::Reverse2(d, x), hn::LoadU(d, angles.sines + i),
                      hn::Mul(x, hn::LoadU(d, angles.cosines + i)));
  };
  int64_t i = 0;
  for (; i + 2 * kLanes<Floats> <= width; i += 2 * kLanes<Floats>) {
    StorePair(Floats(), {rotate(Floats(), i), rotate(Floats(), i + kLanes<Floats>)}, head + i);
  }
  ForEachVector<2>(Floats(), i, width,
                   [&](auto d, int64_t j) FERRULE_INLINE { StoreNarrow(d, rotate(d, j), head + j); });
}

// Rotates each row of `heads`. The angles advance by `angle_step` from one row to the next.
template <class T>
HWY_NOINLINE void RotateRows(const Matrix heads, int64_t rows, int64_t width, bool is_neox,
                             Angles angles, int64_t angle_step) {
  for (int64_t row = 0; row < rows; ++row) {
    if (is_neox) {
      RotateHalves(heads.Row<T>(row), width, angles);
    } else {
      RotateNeighbours(heads.Row<T>(row), width, angles);
    }
    angles = {angles.cosines + angle_step, angles.sines + angle_step};
  }
}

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
        RotateRows<T>(dense, part, params_.width, params_.is_neox, angles, angle_step);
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
    worker.ForEachItem([&](int64_t index) HWY_ATTR { rotator.RotateGroup(index, worker.scratch()); });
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
