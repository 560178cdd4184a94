#include <algorithm>
#include <span>
#include <utility>

#include "backends/cpu/copy.h"
#include "backends/cpu/kernel.h"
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
constexpr int64_t kStagingBytes = kTileElements * sizeof(float);

struct Tile {
  Matrix operands[kRoles];
  int64_t rows;
  int64_t length;
  int64_t gate_ahead = 2048;  // How many bytes on to prefetch.
  int64_t up_ahead = 2048;
};

// For dense rows.
template <Function kFunction, class T, bool kGated>
HWY_NOINLINE void ActivateTile(const Tile& tile, Streamer& earlier) {
  constexpr int kSpans = kHas32Registers ? 3 : 2;
  const auto one = hn::Set(Floats(), 1);
  const int64_t length = tile.length;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T* gates = tile.operands[kGate].Row<T>(row);
    const T* ups = tile.operands[kUp].Row<T>(row);
    const uintptr_t next_gates = reinterpret_cast<uintptr_t>(gates) + tile.gate_ahead;
    const uintptr_t next_ups = reinterpret_cast<uintptr_t>(ups) + tile.up_ahead;
    T* out = tile.operands[kOut].Row<T>(row);
    const auto activate = [&](auto... spans) FERRULE_INLINE {
      FloatVector x[2 * sizeof...(spans)];
      FloatVector up[2 * sizeof...(spans)];
      int i = 0;
      const auto load = [&](auto span) FERRULE_INLINE {
        span.template Prefetch<T>(next_gates);
        if (kGated) span.template Prefetch<T>(next_ups);
        const auto gate = span.LoadInAnyOrder(gates);
        const auto other = kGated ? span.LoadInAnyOrder(ups) : VectorPair<Floats>{one, one};
        x[i] = gate.low;
        up[i++] = other.low;
        x[i] = gate.high;
        up[i++] = other.high;
      };
      (load(spans), ...);
      Activate<kFunction, T, kGated>(x, up);
      i = 0;
      ((spans.StoreInThatOrder({x[i], x[i + 1]}, out), i += 2), ...);
    };
    // Several spans at once, since each is one long chain of steps.
    using Whole = Span<Floats, true>;
    int64_t begin = 0;
    for (; begin + 2 * kSpans * kFloats <= length; begin += 2 * kSpans * kFloats) {
      [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) FERRULE_INLINE {
        activate(Whole{begin + 2 * kIndex * kFloats, length}...);
      }(std::make_integer_sequence<int, kSpans>());
      if (earlier.is_busy()) earlier.Step(2 * kSpans * kFloats * sizeof(T));
    }
    ForEachSpan(Floats(), begin, length, activate);
  }
}

using Kernel = void (*)(const Tile&, Streamer&);

template <class T>
Kernel KernelFor(Function function, bool gated) {
  using enum Function;
  if (function == kSilu) return ActivateTile<kSilu, T, true>;
  if (function == kGelu)
    return gated ? ActivateTile<kGelu, T, true> : ActivateTile<kGelu, T, false>;
  return gated ? ActivateTile<kGeluTanh, T, true> : ActivateTile<kGeluTanh, T, false>;
}

// For rows, of any layout, that would leave most lanes idle.
void ActivatePacked(Kernel kernel, const Tile& rows, std::byte* staging) {
  Tile packed = rows;
  packed.length *= std::exchange(packed.rows, 1);
  for (const int role : {kOut, kGate, kUp}) {
    const Matrix& given = rows.operands[role];
    Matrix& own = packed.operands[role];
    const bool is_packed = given.has_dense_rows() && given.row_stride == rows.length;
    own = {is_packed ? given.data : staging + role * kStagingBytes, given.dtype, rows.length, 1};
    const bool is_read = role == kGate || (role == kUp && given.data != rows.operands[kGate].data);
    if (role == kUp && !is_read) own = packed.operands[kGate];
    if (is_read && !is_packed) cpu::CopyMatrix(given, own, rows.rows, rows.length);
  }
  // The next block's rows, if they too lie together, are the two halves of one stretch.
  const Matrix& gate = rows.operands[kGate];
  const int64_t size = SizeOf(gate.dtype);
  const uintptr_t next = gate.Address<std::byte>(rows.rows * size);
  packed.gate_ahead = static_cast<int64_t>(next - packed.operands[kGate].Address<std::byte>(0));
  packed.up_ahead = static_cast<int64_t>(next + packed.length * size -
                                         packed.operands[kUp].Address<std::byte>(0));
  Streamer idle;
  kernel(packed, idle);
  if (const Matrix& out = rows.operands[kOut]; out.data != packed.operands[kOut].data) {
    cpu::CopyMatrix(packed.operands[kOut], out, rows.rows, rows.length);
  }
}

// No element depends on another, so rows may run along whichever axis is dense in the output.
ActivationParams AlongDenseAxis(ActivationParams params) {
  for (auto& axis : std::span(params.rows.axes, params.rows.rank)) {
    if (axis.strides[kOut] != 1 || axis.length < kFloats) continue;
    params.rows.count = params.rows.count / axis.length * params.length;
    std::swap(params.length, axis.length);
    for (int role = 0; role < kRoles; ++role)
      std::swap(params.operands[role].stride, axis.strides[role]);
    break;
  }
  return params;
}

void ActivateRows(const Context& context, const ActivationParams& params) {
  const bool gated = params.operands[kUp].data != nullptr;
  Kernel kernel = nullptr;
  WithDataType(params.operands[kOut].dtype,
               [&]<class T>(T) HWY_ATTR { kernel = KernelFor<T>(params.function, gated); });
  const bool dense = params.operands[kOut].stride == 1 && params.operands[kGate].stride == 1;
  const bool packs = params.length < 2 * kFloats && params.rows.count > 1;  // Into one row.
  const Rows<kRoles> rows = InCacheOrder(params.rows, params.operands, params.length);
  // Strided tiles are tall, in case their columns are what is dense.
  const int64_t pieces = CeilDiv(
      params.length, kTileElements / (dense ? 1 : std::min<int64_t>(rows.inner().length, 32)) /
                         kCacheLine * kCacheLine);
  const int64_t width =
      pieces == 1 ? params.length : RoundUp<int64_t>(CeilDiv(params.length, pieces), kCacheLine);
  const RowBlocks<kRoles> blocks(rows, kTileElements / width);
  const int64_t size = SizeOf(params.operands[kOut].dtype);
  const bool streams =
      dense && !packs && blocks.most_rows() == 1 &&
      params.operands[kOut].data != params.operands[kGate].data &&
      params.rows.count * params.length * size * (gated ? 3 : 2) >= 2 * kStreamingBytes;
  Team team(context, {.items = blocks.count() * pieces,
                      .item_cost = blocks.most_rows() * (width + (packs ? 4 : 16)),
                      .worker_bytes = dense && !streams && !packs ? 0 : kRoles * kStagingBytes});
  team.Run([&](Worker& worker) HWY_ATTR {
    Streamer streamer;
    int turn = 0;
    worker.ForEachItem([&](int64_t item) HWY_ATTR {
      const auto block = blocks[item / pieces];
      const int64_t begin = item % pieces * width;
      const int64_t length = std::min(width, params.length - begin);
      if (length <= 0) return;
      const auto part = [&](int role) {
        return RowOf(params.operands[role], block.offsets[role], rows.inner().strides[role])
            .At(0, begin);
      };
      if (packs)
        return ActivatePacked(
            kernel, {{part(kOut), part(kGate), part(gated ? kUp : kGate)}, block.rows, length},
            worker.scratch());
      const auto gather = [&](int role) {
        return Gather(part(role), block.rows, length, worker.scratch() + role * kStagingBytes);
      };
      const Matrix gate = gather(kGate);
      Tile tile = {
          {DenseStandIn(part(kOut), length, worker.scratch()), gate, gated ? gather(kUp) : gate},
          block.rows,
          length};
      // A streamed tile waits in scratch, and leaves while the next is made.
      if (streams) tile.operands[kOut].data = worker.scratch() + (turn ^= 1) * kStagingBytes;
      kernel(tile, streamer);
      if (!streams) return Scatter(tile.operands[kOut], part(kOut), block.rows, length);
      streamer.Finish();
      streamer.Start(tile.operands[kOut].data, part(kOut).data, length * size);
    });
    streamer.Finish();
    if (streams) hwy::FlushStream();
  });
}

void Activation(const Context& context, const ActivationParams& params) {
  if (params.operands[kOut].stride == 1) return ActivateRows(context, params);
  ActivateRows(context, AlongDenseAxis(params));
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(Activation, ActivationParams)
#endif
