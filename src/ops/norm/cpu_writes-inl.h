// Writes a tile's rows a few at a time, which share each load of the weight and of its gradient.
#if defined(FERRULE_NORM_CPU_WRITES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_NORM_CPU_WRITES_INL_H_
#undef FERRULE_NORM_CPU_WRITES_INL_H_
#else
#define FERRULE_NORM_CPU_WRITES_INL_H_
#endif

#include <algorithm>

#include "ops/norm/cpu_statistics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

using FloatPair = VectorPair<Floats>;

HWY_INLINE FloatPair LoadPair(const float* from) {
  return {hn::Load(Floats(), from), hn::Load(Floats(), from + kFloats)};
}

// Prefetches the next tile. If its rows lie together that is in the order of their addresses, which
// memory serves faster than strips.
template <class T>
class Lookahead {
 public:
  Lookahead(const Matrix& tile, int64_t length, int64_t ahead)
      : next_(tile.Address<T>(0) + ahead * sizeof(T)),
        row_bytes_(tile.row_stride >= 2 * length ? tile.row_stride * sizeof(T) : 0) {}

  template <class Span>
  HWY_INLINE void Fetch(Span span, int64_t row) {
    if (row_bytes_ != 0) return span.template Prefetch<T>(next_ + row * row_bytes_);
    PrefetchBytes(next_, 2 * kFloats * sizeof(T));
    next_ += span.size() * sizeof(T);
  }

 private:
  uintptr_t next_;
  int64_t row_bytes_;
};

template <class T>
HWY_NOINLINE void AddOutToX(const NormTile tile, int64_t ahead) {
  Lookahead<T> next_out(tile.out, tile.length, ahead);
  const auto add = [](auto a, auto b) FERRULE_INLINE { return hn::Add(a, b); };
  for (int64_t row = 0; row < tile.rows; ++row) {
    T* x = tile.x.Row<T>(row);
    ForEachSpan(Floats(), 0, tile.length, [&](auto span) FERRULE_INLINE {
      next_out.Fetch(span, row);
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
HWY_NOINLINE void WriteNormalised(const NormTile tile, const NormFactors& rows, const float* bias,
                                  const int64_t* ahead) {
  Lookahead<T> next_x(tile.x, tile.length, ahead[NormParams::kX]);
  ForEachStrip(tile, [&](auto span, int64_t first, int64_t end) FERRULE_INLINE {
    const FloatPair weights = LoadPair(tile.weight + span.begin);
    const FloatPair biases = kCentres ? LoadPair(bias + span.begin) : weights;
    for (int64_t row = first; row < end; ++row) {
      next_x.Fetch(span, row);
      const auto result = [&](auto x, auto w, auto b) FERRULE_INLINE {
        const auto n = rows.Normalise<kShifted, kCentres>(x, row);
        return kCentres ? hn::MulAdd(n, w, b) : hn::Mul(n, w);
      };
      span.Store(Both(result, span.Load(tile.x.Row<T>(row)), weights, biases),
                 tile.out.Row<T>(row));
    }
  });
}

template <bool kShifted, class T, bool kCentres>
HWY_NOINLINE void WriteGradients(const NormTile tile, const NormFactors& rows, float* grad_weight,
                                 float* grad_bias, const int64_t* ahead) {
  const Floats d;
  Lookahead<T> next_x(tile.x, tile.length, ahead[NormParams::kX]);
  Lookahead<T> next_g(tile.g, tile.length, ahead[NormParams::kGradOut]);
  ForEachStrip(tile, [&](auto span, int64_t first, int64_t end) FERRULE_INLINE {
    const FloatPair weights = LoadPair(tile.weight + span.begin);
    FloatPair of_weight = LoadPair(grad_weight + span.begin);
    FloatPair of_bias = kCentres ? LoadPair(grad_bias + span.begin) : of_weight;
    for (int64_t row = first; row < end; ++row) {
      next_x.Fetch(span, row);
      next_g.Fetch(span, row);
      const auto dx = [&](auto x, auto g, auto w, auto& dw, auto& db) FERRULE_INLINE {
        const auto n = rows.Normalise<kShifted, kCentres>(x, row);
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

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
