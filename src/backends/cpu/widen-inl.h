// One row of any floating type and stride, to and from dense f32.
#if defined(FERRULE_CPU_WIDEN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_WIDEN_INL_H_
#undef FERRULE_CPU_WIDEN_INL_H_
#else
#define FERRULE_CPU_WIDEN_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

inline constexpr int64_t kStagedElements = 256;

// Pads `to` with zeros to a multiple of two vectors.
inline HWY_NOINLINE void WidenRow(const Matrix& row, int64_t length, float* to) {
  HWY_ALIGN std::byte staging[kStagedElements * sizeof(double)];
  const int64_t most = row.has_dense_rows() ? length : kStagedElements;
  for (int64_t begin = 0; begin < length; begin += most) {
    const int64_t count = std::min(most, length - begin);
    const Matrix dense = Gather(row.At(0, begin), 1, count, staging);
    WithFloatingType(row.dtype, [&]<class T>(T) FERRULE_INLINE {
      ForEachSpan(Floats(), 0, count, [&](auto span) FERRULE_INLINE {
        StorePair(Floats(), span.Load(dense.Row<const T>(0)), to + begin + span.begin);
      });
    });
  }
}

// For at most kStagedElements. make(i) is the vector from element i on, and is asked for in pairs.
template <class T, class Make>
HWY_INLINE void NarrowRow(const Matrix& row, int64_t length, const Make& make) {
  HWY_ALIGN T staging[kStagedElements];
  const Matrix dense = DenseStandIn(row, length, reinterpret_cast<std::byte*>(staging));
  ForEachSpan(Floats(), 0, length, [&](auto span) FERRULE_INLINE {
    span.Store({make(span.begin), make(span.begin + kFloats)}, dense.Row<T>(0));
  });
  Scatter(dense, row, 1, length);
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
