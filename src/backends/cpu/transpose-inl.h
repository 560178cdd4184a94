// Transposes in registers.
#if defined(FERRULE_CPU_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_TRANSPOSE_INL_H_
#undef FERRULE_CPU_TRANSPOSE_INL_H_
#else
#define FERRULE_CPU_TRANSPOSE_INL_H_
#endif

#include "backends/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Stores line i of the transposed square of load(0), load(1)... at to + i * pitch. Each round
// interleaves the square's top and bottom halves.
template <class D, class Load>
HWY_INLINE void TransposeSquare(D d, const Load& load, hn::TFromD<D>* to, int64_t pitch) {
  constexpr int kSide = kLanes<D>;
  hn::Vec<D> lines[kSide];
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) lines[i] = load(i);
  HWY_UNROLL(4)
  for (int round = 1; round < kSide; round *= 2) {
    hn::Vec<D> mixed[kSide];
    HWY_UNROLL(16)
    for (int i = 0; i < kSide; i += 2) {
      mixed[i] = hn::InterleaveWholeLower(d, lines[i / 2], lines[(i + kSide) / 2]);
      mixed[i + 1] = hn::InterleaveWholeUpper(d, lines[i / 2], lines[(i + kSide) / 2]);
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) hn::StoreU(lines[i], d, to + i * pitch);
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
