#include "backends/cpu/row_sums.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/row_sums.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

template <class Lane>
HWY_INLINE void Flush(Lane* recent, double* totals, int64_t count) {
  const hn::ScalableTag<double> d;
  const hn::Rebind<Lane, decltype(d)> lanes;
  for (int64_t i = 0; i < count; i += kLanes<decltype(d)>) {
    hn::StoreU(hn::Add(hn::LoadU(d, totals + i), LoadWide(d, recent + i)), d, totals + i);
    hn::StoreU(hn::Zero(lanes), lanes, recent + i);
  }
}

void FlushFloats(float* recent, double* totals, int64_t count) { Flush(recent, totals, count); }
void FlushDoubles(double* recent, double* totals, int64_t count) { Flush(recent, totals, count); }

template <class Number, class T>
HWY_NOINLINE void RoundRow(const Number* from, int64_t count, const Matrix& to) {
  constexpr int64_t kAtOnce = 256;
  const hn::ScalableTag<std::conditional_t<sizeof(T) == 8, double, Number>> lanes;
  T staging[kAtOnce];
  for (int64_t first = 0; first < count; first += kAtOnce) {
    const int64_t part = std::min(kAtOnce, count - first);
    const Matrix dense = DenseStandIn(to.At(0, first), part, reinterpret_cast<std::byte*>(staging));
    ForEachSpan(lanes, 0, part, [&](auto span) FERRULE_INLINE {
      span.Store({LoadWide(lanes, from + first + span.begin),
                  LoadWide(lanes, from + first + span.begin + span.kN)},
                 dense.Row<T>(0));
    });
    Scatter(dense, to.At(0, first), 1, part);
  }
}

void StoreRounded(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns) {
  WithFloatingType(to.dtype, [&]<class T>(T) FERRULE_INLINE {
    for (int64_t row = 0; row < rows; ++row) {
      from.dtype == FERRULE_F32
          ? RoundRow<float, T>(from.Row<float>(row), columns, to.At(row, 0))
          : RoundRow<double, T>(from.Row<double>(row), columns, to.At(row, 0));
    }
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(FlushFloats);
HWY_EXPORT(FlushDoubles);
HWY_EXPORT(StoreRounded);

void Flush(float* recent, double* totals, int64_t count) {
  HWY_DYNAMIC_DISPATCH(FlushFloats)(recent, totals, count);
}

void Flush(double* recent, double* totals, int64_t count) {
  HWY_DYNAMIC_DISPATCH(FlushDoubles)(recent, totals, count);
}

void StoreRounded(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(StoreRounded)(from, to, rows, columns);
}

}  // namespace ferrule::cpu
#endif
