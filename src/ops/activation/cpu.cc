#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/row_blocks.h"
#include "ops/activation/activation.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/activation/cpu.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/streamer-inl.h"
#include "ops/activation/cpu_functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using enum ActivationParams::Role;
using Function = ActivationParams::Function;

constexpr int64_t kTileElements = 4096;

// Dense rows.
struct Tile {
  Matrix operands[kRoles];
  int64_t rows;
  int64_t length;
};

template <Function kFunction, class T, bool kGated>
HWY_NOINLINE void ActivateTile(const Tile& tile) {
  constexpr int64_t kAhead = 2048;
  const auto one = hn::Set(Floats(), 1);
  const int64_t length = tile.length;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T* gates = tile.operands[kGate].Row<T>(row);
    const T* ups = tile.operands[kUp].Row<T>(row);
    T* out = tile.operands[kOut].Row<T>(row);
    ForEachSpan(Floats(), 0, length, [&](auto span) FERRULE_INLINE {
      span.template Prefetch<T>(reinterpret_cast<uintptr_t>(gates) + kAhead);
      if (kGated) span.template Prefetch<T>(reinterpret_cast<uintptr_t>(ups) + kAhead);
      const auto gate = span.Load(gates);
      const auto up = kGated ? span.Load(ups) : VectorPair<Floats>{one, one};
      FloatVector x[] = {gate.low, gate.high};
      Activate<kFunction, T>(x, {up.low, up.high});
      span.Store({x[0], x[1]}, out);
    });
  }
}

template <class T>
auto KernelFor(Function function, bool gated) {
  using enum Function;
  if (function == kSilu) return ActivateTile<kSilu, T, true>;
  if (function == kGelu)
    return gated ? ActivateTile<kGelu, T, true> : ActivateTile<kGelu, T, false>;
  return gated ? ActivateTile<kGeluTanh, T, true> : ActivateTile<kGeluTanh, T, false>;
}

void Activation(const Context& context, const ActivationParams& params) {
  const bool gated = params.operands[kUp].data != nullptr;
  void (*kernel)(const Tile&) = nullptr;
  WithDataType(params.operands[kOut].dtype,
               [&]<class T>(T) HWY_ATTR { kernel = KernelFor<T>(params.function, gated); });
  const bool dense = params.operands[kOut].stride == 1 && params.operands[kGate].stride == 1;
  // Strided tiles are tall, in case their columns are what is dense.
  const int64_t pieces =
      CeilDiv(params.length, dense || params.rows.count == 1 ? kTileElements : kTileElements / 32);
  const int64_t width =
      pieces == 1 ? params.length : RoundUp<int64_t>(CeilDiv(params.length, pieces), kCacheLine);
  const RowBlocks<kRoles> blocks(params.rows, kTileElements / width);
  constexpr int64_t kStagingBytes = kTileElements * sizeof(float);
  Team team(context, {.items = blocks.count() * pieces,
                      .item_cost = blocks.most_rows() * (width + 16),
                      .worker_bytes = dense ? 0 : kRoles * kStagingBytes});
  team.Run([&](Worker& worker) HWY_ATTR {
    worker.ForEachItem([&](int64_t item) HWY_ATTR {
      const auto block = blocks[item / pieces];
      const int64_t begin = item % pieces * width;
      const int64_t length = std::min(width, params.length - begin);
      if (length <= 0) return;
      const auto part = [&](int role) {
        return RowOf(params.operands[role], block.offsets[role], params.rows.inner().strides[role])
            .At(0, begin);
      };
      const auto gather = [&](int role) {
        return Gather(part(role), block.rows, length, worker.scratch() + role * kStagingBytes);
      };
      const Matrix gate = gather(kGate);
      const Tile tile = {
          {DenseStandIn(part(kOut), length, worker.scratch()), gate, gated ? gather(kUp) : gate},
          block.rows,
          length};
      kernel(tile);
      Scatter(tile.operands[kOut], part(kOut), block.rows, length);
    });
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(Activation);

void Activation(const Context& context, const ActivationParams& params) {
  HWY_DYNAMIC_DISPATCH(Activation)(context, params);
}

}  // namespace ferrule::cpu
#endif
