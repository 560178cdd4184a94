// A tile's rows are all measured before any is written, so that no row waits for its square root.
// They are then written a few at a time, which share each load of the weight and of its gradient.
#include <algorithm>

#include "backends/cpu/kernel.h"
#include "backends/cpu/row_sums.h"
#include "ops/norm/norm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/norm/cpu.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/widen-inl.h"
#include "ops/norm/cpu_statistics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum NormParams::Role;

using FloatPair = VectorPair<Floats>;

HWY_INLINE FloatPair LoadPair(const float* from) {
  return {hn::Load(Floats(), from), hn::Load(Floats(), from + kFloats)};
}

// Prefetches the next tile in the order of its addresses, which memory serves faster than strips.
template <class T>
class Lookahead {
 public:
  Lookahead(const Matrix& tile, int64_t ahead) : next_(tile.Address<T>(0) + ahead * sizeof(T)) {}

  template <class Span>
  HWY_INLINE void Fetch(Span span) {
    PrefetchBytes(next_, 2 * kFloats * sizeof(T));
    next_ += span.size() * sizeof(T);
  }

 private:
  uintptr_t next_;
};

template <class T>
HWY_NOINLINE void AddOutToX(const NormTile tile, const int64_t* ahead) {
  Lookahead<T> next_out(tile.out, ahead[kOut]);
  const auto add = [](auto a, auto b) FERRULE_INLINE { return hn::Add(a, b); };
  for (int64_t row = 0; row < tile.rows; ++row) {
    T* x = tile.x.Row<T>(row);
    ForEachSpan(Floats(), 0, tile.length, [&](auto span) FERRULE_INLINE {
      next_out.Fetch(span);
      span.Store(Both(add, span.Load(tile.out.Row<T>(row)), span.Load(x)), x);
    });
  }
}

// Calls visit(span, first, end) to cover a tile, a few rows at a time.
template <class Visit>
HWY_INLINE void ForEachStrip(const NormTile& tile, const Visit& visit) {
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < tile.rows; first += kRowsAtOnce) {
    const int64_t end = std::min(first + kRowsAtOnce, tile.rows);
    ForEachSpan(Floats(), 0, tile.length,
                [&](auto span) FERRULE_INLINE { visit(span, first, end); });
  }
}

template <bool kShifted, class T, bool kCentres>
HWY_NOINLINE void WriteNormalised(const NormTile tile,
                                  const NormStatistics<T, kCentres, false>& rows, const float* bias,
                                  const int64_t* ahead) {
  Lookahead<T> next_x(tile.x, ahead[kX]);
  ForEachStrip(tile, [&](auto span, int64_t first, int64_t end) FERRULE_INLINE {
    const FloatPair weights = LoadPair(tile.weight + span.begin);
    const FloatPair biases = kCentres ? LoadPair(bias + span.begin) : weights;
    for (int64_t row = first; row < end; ++row) {
      next_x.Fetch(span);
      const auto result = [&](auto x, auto w, auto b) FERRULE_INLINE {
        const auto n = rows.template Normalise<kShifted>(x, row);
        return kCentres ? hn::MulAdd(n, w, b) : hn::Mul(n, w);
      };
      span.Store(Both(result, span.Load(tile.x.Row<T>(row)), weights, biases),
                 tile.out.Row<T>(row));
    }
  });
}

template <bool kShifted, class T, bool kCentres>
HWY_NOINLINE void WriteGradients(const NormTile tile, const NormStatistics<T, kCentres, true>& rows,
                                 float* grad_weight, float* grad_bias, const int64_t* ahead) {
  const Floats d;
  Lookahead<T> next_x(tile.x, ahead[kX]);
  Lookahead<T> next_g(tile.g, ahead[kGradOut]);
  ForEachStrip(tile, [&](auto span, int64_t first, int64_t end) FERRULE_INLINE {
    const FloatPair weights = LoadPair(tile.weight + span.begin);
    FloatPair of_weight = LoadPair(grad_weight + span.begin);
    FloatPair of_bias = kCentres ? LoadPair(grad_bias + span.begin) : of_weight;
    for (int64_t row = first; row < end; ++row) {
      next_x.Fetch(span);
      next_g.Fetch(span);
      const auto dx = [&](auto x, auto g, auto w, auto& dw, auto& db) FERRULE_INLINE {
        const auto n = rows.template Normalise<kShifted>(x, row);
        dw = hn::MulAdd(g, n, dw);
        db = hn::Add(db, g);
        const auto h = kCentres ? hn::MulSub(g, w, hn::Set(d, rows.mean_h[row])) : hn::Mul(g, w);
        const auto v =
            hn::Mul(hn::NegMulAdd(n, hn::Set(d, rows.mean_hn[row]), h), hn::Set(d, rows.gain[row]));
        return kShifted ? hn::Mul(v, hn::Set(d, rows.scale[row])) : v;
      };
      const FloatPair x = span.Load(tile.x.Row<T>(row));
      const FloatPair g = span.Load(tile.g.Row<T>(row));
      span.Store({dx(x.low, g.low, weights.low, of_weight.low, of_bias.low),
                  dx(x.high, g.high, weights.high, of_weight.high, of_bias.high)},
                 tile.out.Row<T>(row));
    }
    StorePair(d, of_weight, grad_weight + span.begin);
    if (kCentres) StorePair(d, of_bias, grad_bias + span.begin);
  });
}

// A worker's scratch, and the way between a tile's operands and its dense rows.
class NormTiles {
 public:
  NormTiles(const NormParams& params, int64_t fewest_rows)
      : params_(params),
        pitch_(RoundUp(params.length, kSumsMultiple)),
        most_rows_(std::min(std::clamp(kTileElements / pitch_, fewest_rows, kMostNormRows),
                            std::max<int64_t>(params.rows.count, 1))),
        columns_(layout_.Add<float>(2 * pitch_)) {
    for (int role = 0; role < kRoles; ++role) {
      const bool strided =
          params.operands[role].data != nullptr && params.operands[role].stride != 1;
      staging_[role] = layout_.Add<std::byte>(strided ? most_rows_ * pitch_ * sizeof(float) : 0);
    }
  }

  ScratchLayout& layout() { return layout_; }
  int64_t most_rows() const { return most_rows_; }

  // Once for each worker.
  void HoldWeightAndBias(std::byte* scratch) const {
    HoldColumns(params_.weight, 1, columns_.In(scratch));
    if (params_.centres) HoldColumns(params_.bias, 0, columns_.In(scratch) + pitch_);
  }

  // For the gradient, `sums` has the weight's and then the bias's.
  template <class T, bool kCentres, bool kBackward>
  HWY_NOINLINE void Run(const RowTile& place, float* sums, std::byte* scratch) const {
    const int64_t length = params_.length;
    const auto rows_of = [&](int role) { return place.Of(params_.operands, role); };
    const auto gather = [&](int role) {
      return Gather(rows_of(role), place.rows, length, staging_[role].In(scratch));
    };
    const NormTile tile = {.x = gather(kX),
                           .g = kBackward ? gather(kGradOut) : Matrix{.dtype = FERRULE_F32},
                           .out = DenseStandIn(rows_of(kOut), length, staging_[kOut].In(scratch)),
                           .weight = columns_.In(scratch),
                           .rows = place.rows,
                           .length = length};
    if (!kCentres && !kBackward && params_.adds) {
      gather(kOut);
      AddOutToX<T>(tile, place.ahead);
      Scatter(tile.x, rows_of(kX), place.rows, length);
    }
    const NormStatistics<T, kCentres, kBackward> rows(params_, tile);
    if constexpr (kBackward) {
      const auto write =
          rows.shifted ? WriteGradients<true, T, kCentres> : WriteGradients<false, T, kCentres>;
      write(tile, rows, sums, sums + pitch_, place.ahead);
    } else {
      const auto write =
          rows.shifted ? WriteNormalised<true, T, kCentres> : WriteNormalised<false, T, kCentres>;
      write(tile, rows, tile.weight + pitch_, place.ahead);
    }
    Scatter(tile.out, rows_of(kOut), place.rows, length);
  }

  template <bool kBackward>
  auto Kernel() const {
    decltype(&NormTiles::Run<float, true, true>) kernel = nullptr;
    WithDataType(params_.operands[kX].dtype, [&]<class T>(T) HWY_ATTR {
      kernel = params_.centres ? &NormTiles::Run<T, true, kBackward>
                               : &NormTiles::Run<T, false, kBackward>;
    });
    return kernel;
  }

 private:
  static constexpr int64_t kTileElements = 4096;

  void HoldColumns(const Operand& operand, float if_absent, float* to) const {
    if (operand.data == nullptr) return void(std::fill_n(to, pitch_, if_absent));
    WidenRow(RowOf(operand, 0), params_.length, to);
  }

  const NormParams& params_;
  int64_t pitch_;
  int64_t most_rows_;
  ScratchLayout layout_;
  ScratchLayout::Array<float> columns_;  // The weight, and then the bias.
  ScratchLayout::Array<std::byte> staging_[kRoles];
};

void Norm(const Context& context, const NormParams& params) {
  NormTiles tiles(params, /*fewest_rows=*/1);
  const RowBlocks<kRoles> blocks(params.rows, tiles.most_rows());
  const int64_t* row_strides = params.rows.inner().strides;
  Team team(context, {.items = blocks.count(),
                      .item_cost = blocks.most_rows() * (params.length / 3 + 8),
                      .worker_bytes = tiles.layout().bytes()});
  const auto kernel = tiles.Kernel<false>();
  team.Run([&](Worker& worker) HWY_ATTR {
    tiles.HoldWeightAndBias(worker.scratch());
    worker.ForEachItem([&](int64_t index) HWY_ATTR {
      const auto block = blocks[index];
      const int64_t ahead[kRoles] = {block.rows * row_strides[kX], block.rows * row_strides[kOut]};
      (tiles.*kernel)({block.rows, block.offsets, row_strides, ahead}, nullptr, worker.scratch());
    });
  });
}

void NormBackward(const Context& context, const NormBackwardParams& params) {
  NormTiles tiles(params.norm, /*fewest_rows=*/4);  // They share each update of the sums.
  // The kernel makes these sums whether or not they are wanted, as they cost little.
  const NormBackwardParams::Sums* targets[] = {&params.grad_weight, &params.grad_bias};
  RowSums<kRoles, float> sums(params.grad_weight, {targets, params.norm.centres ? 2U : 1U}, kX,
                              tiles.most_rows());
  Team team(context, sums.Plan(tiles.layout(), params.norm.length * 2 / 3 + 16));
  const auto kernel = tiles.Kernel<true>();
  team.Run([&](Worker& worker) HWY_ATTR {
    tiles.HoldWeightAndBias(worker.scratch());
    const auto visit = [&](const RowTile& tile, float* into, int64_t /*pitch*/)
                           HWY_ATTR { (tiles.*kernel)(tile, into, worker.scratch()); };
    worker.ForEachItem([&](int64_t job)
                           HWY_ATTR { sums.RunJob(job, team, worker.scratch(), visit); });
  });
  sums.Merge(team);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(Norm, NormParams)
FERRULE_CPU_KERNEL(NormBackward, NormBackwardParams)
#endif
