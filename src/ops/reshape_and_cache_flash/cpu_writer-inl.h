// Takes tokens to their slots.
#if defined(FERRULE_CACHE_CPU_WRITER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CACHE_CPU_WRITER_INL_H_
#undef FERRULE_CACHE_CPU_WRITER_INL_H_
#else
#define FERRULE_CACHE_CPU_WRITER_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/copy.h"
#include "backends/cpu/fp8-inl.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/streamer-inl.h"
#include "core/error.h"
#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
HWY_NOINLINE void QuantizeHeads(const Matrix& from, const Matrix& to, const PagedCache& side,
                                const Fp8Format format) {
  const hn::ScalableTag<float> floats;
  constexpr int64_t kN = kLanes<decltype(floats)>;
  const int64_t dim = side.dim;
  for (int64_t head = 0; head < side.heads; ++head) {
    const float scale = side.Scale(head);
    const T* values = from.Row<T>(head);
    auto* codes = to.Row<uint8_t>(head);
    const auto encode = [&](auto d, int64_t i) FERRULE_INLINE {
      return EncodeFp8(d, hn::Div(LoadWide(d, values + i), hn::Set(d, scale)), format);
    };
    int64_t i = 0;
    for (; i + 2 * kN <= dim; i += 2 * kN) {
      const hn::Repartition<int16_t, decltype(floats)> halves;
      const hn::Rebind<uint8_t, decltype(halves)> bytes;
      const auto both = hn::OrderedDemote2To(halves, encode(floats, i), encode(floats, i + kN));
      hn::StoreU(hn::DemoteTo(bytes, both), bytes, codes + i);
    }
    ForEachVector(floats, i, dim, [&](auto d, int64_t j) FERRULE_INLINE {
      const hn::Rebind<uint8_t, decltype(d)> bytes;
      hn::StoreU(hn::DemoteTo(bytes, encode(d, j)), bytes, codes + j);
    });
  }
}

// Writes the keys or the values.
class SideWriter {
  using Side = CacheWriteParams::Side;

 public:
  SideWriter(const CacheWriteParams& params, const Side& side)
      : params_(params),
        side_(side),
        cache_type_(params.quantize ? FERRULE_U8 : params.dtype),
        copies_bytes_(!params.quantize && side.source_stride == 1 && side.cache_stride == 1) {
    const bool one_piece =
        side.source_head_stride == side.dim && side.cache_head_stride == side.dim;
    pieces_ = one_piece ? 1 : side.heads;
    piece_bytes_ = (one_piece ? side.heads : 1) * side.dim * SizeOf(cache_type_);
    streams_ = piece_bytes_ >= kShortestStream &&
               2 * params.tokens * pieces_ * piece_bytes_ >= kStreamingBytes;
  }

  // Strided tokens are quantized by way of this much scratch: the source, then the codes.
  int64_t StagingBytes() const {
    return params_.quantize ? side_.heads * side_.dim * (int64_t{sizeof(float)} + 1) : 0;
  }

  bool streams() const { return streams_; }

  // Of `count` tokens from `first`. Those with no slot have a negative block.
  HWY_INLINE void Write(int64_t first, const PagedCache::Place* places, int64_t count,
                        std::byte* staging) const {
    if (pieces_ * piece_bytes_ == 0) return;
    const auto for_each = [&](const auto& write) FERRULE_INLINE {
      const Side side = side_;  // A copy, which the stores cannot be thought to change.
      const DType source_type = params_.dtype;
      const DType cache_type = cache_type_;
      for (int64_t i = 0; i < count; ++i) {
        if (places[i].block < 0) continue;
        write(Matrix{side.source + (first + i) * side.token_stride * SizeOf(source_type),
                     source_type, side.source_head_stride, side.source_stride},
              Matrix{side.cache + side.Offset(places[i]) * SizeOf(cache_type), cache_type,
                     side.cache_head_stride, side.cache_stride});
      }
    };
    const auto in_pieces = [&](const auto& copy) FERRULE_INLINE {
      for_each([&, pieces = pieces_, bytes = piece_bytes_](const Matrix& from, const Matrix& to)
                   FERRULE_INLINE {
                     for (int64_t piece = 0; piece < pieces; ++piece)
                       copy(from.At(piece, 0).data, to.At(piece, 0).data, bytes);
                   });
    };
    if (copies_bytes_) return streams_ ? in_pieces(StreamBytes) : in_pieces(CopyBytes);
    for_each([&](const Matrix& from, const Matrix& to) FERRULE_INLINE {
      params_.quantize ? Quantize(from, to, staging)
                       : cpu::CopyMatrix(from, to, side_.heads, side_.dim);
    });
  }

 private:
  // In anything shorter, too many cache lines may be only partly written.
  static constexpr int64_t kShortestStream = 256;

  void Quantize(const Matrix& from, const Matrix& to, std::byte* staging) const {
    const Matrix values = Gather(from, side_.heads, side_.dim, staging);
    const Matrix codes =
        DenseStandIn(to, side_.dim, staging + side_.heads * side_.dim * sizeof(float));
    WithDataType(params_.dtype, [&]<class T>(T) FERRULE_INLINE {
      QuantizeHeads<T>(values, codes, side_, params_.format);
    });
    Scatter(codes, to, side_.heads, side_.dim);
  }

  const CacheWriteParams& params_;
  const Side& side_;
  DType cache_type_;
  bool copies_bytes_;
  bool streams_;
  int64_t pieces_;  // The dense stretches that a token is copied in.
  int64_t piece_bytes_;
};

class CacheWriter {
 public:
  explicit CacheWriter(const CacheWriteParams& params)
      : params_(params), keys_(params, params.sides[0]), values_(params, params.sides[1]) {}

  // An item is a token.
  Job job() const {
    const int64_t elements = params_.sides[0].heads * (params_.sides[0].dim + params_.sides[1].dim);
    return {.items = params_.tokens,
            .item_cost = 32 + (params_.quantize ? elements : elements * SizeOf(params_.dtype) / 16),
            .worker_bytes = std::max(keys_.StagingBytes(), values_.StagingBytes())};
  }

  HWY_INLINE void Write(int64_t begin, int64_t end, std::byte* scratch) const {
    constexpr int64_t kAtOnce = 16;
    for (int64_t first = begin; first < end; first += kAtOnce) {
      const int64_t count = std::min(kAtOnce, end - first);
      PagedCache::Place places[kAtOnce];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t slot = params_.Slot(first + i);
        places[i] = slot < 0 ? PagedCache::Place{-1, 0} : params_.PlaceOf(slot);
      }
      for (const SideWriter* side : {&keys_, &values_}) side->Write(first, places, count, scratch);
    }
  }

  // Once for each worker.
  void Finish() const {
    if (keys_.streams() || values_.streams()) hwy::FlushStream();
  }

 private:
  const CacheWriteParams& params_;
  SideWriter keys_;
  SideWriter values_;
};

inline void CheckSlots(const CacheWriteParams& params) {
  const int64_t capacity = params.blocks * params.block_size;
  for (int64_t token = 0; token < params.tokens; ++token) {
    if (params.Slot(token) >= capacity) {
      Refuse(FERRULE_INVALID_INDEX, "slot_mapping has ", params.Slot(token), " for token ", token,
             ", expected less than ", capacity, " (", params.blocks, " blocks of ",
             params.block_size, ")");
    }
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
