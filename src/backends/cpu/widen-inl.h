// One row of any floating type and stride, to and from dense f32.
#if defined(FERRULE_CPU_WIDEN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_WIDEN_INL_H_
#undef FERRULE_CPU_WIDEN_INL_H_
#else
#define FERRULE_CPU_WIDEN_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Calls visit(dense, begin, count) for stretches of a row. A strided row's are stand-ins.
template <class Visit>
HWY_INLINE void ForEachStretch(const Matrix& row, int64_t length, const Visit& visit) {
  constexpr int64_t kStaged = 256;
  HWY_ALIGN std::byte staging[kStaged * sizeof(double)];
  const int64_t most = row.has_dense_rows() ? length : kStaged;
  for (int64_t begin = 0; begin < length; begin += most) {
    const int64_t count = std::min(most, length - begin);
    visit(DenseStandIn(row.At(0, begin), count, staging), begin, count);
  }
}

// Pads `to` with zeros to a multiple of two vectors.
inline HWY_NOINLINE void WidenRow(const Matrix& row, int64_t length, float* to) {
  ForEachStretch(row, length, [&](Matrix dense, int64_t begin, int64_t count) FERRULE_INLINE {
    Gather(row.At(0, begin), 1, count, dense.data);
    WithFloatingType(row.dtype, [&]<class T>(T) FERRULE_INLINE {
      ForEachSpan(Floats(), 0, count, [&](auto span) FERRULE_INLINE {
        StorePair(Floats(), span.Load(dense.Row<const T>(0)), to + begin + span.begin);
      });
    });
  });
}

// make(i) is the vector from element i on. It is asked for a multiple of two vectors.
template <class T, class Make>
HWY_INLINE void NarrowRow(const Matrix& row, int64_t length, const Make& make) {
  ForEachStretch(row, length, [&](Matrix dense, int64_t begin, int64_t count) FERRULE_INLINE {
    ForEachSpan(Floats(), 0, count, [&](auto span) FERRULE_INLINE {
      span.Store({make(begin + span.begin), make(begin + span.begin + kFloats)}, dense.Row<T>(0));
    });
    Scatter(dense, row.At(0, begin), 1, count);
  });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
