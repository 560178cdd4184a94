// Brings rows of queries, keys or values to shared memory: dense, padded with zeros, and of type T.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "backends/gpu/fp8.h"
#include "backends/gpu/fragment.h"

namespace ferrule::gpu {

// What a tensor's rows have in common.
struct RowFormat {
  RowFormat(const std::byte* data, DType type, int64_t length, int64_t step,
            std::initializer_list<int64_t> outer_strides, int pack_width)
      : dtype(type), dim(static_cast<int>(length)), stride(step) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    whole_packs = step == 1 && (address / SizeOf(type) | length) % pack_width == 0;
    for (const int64_t outer : outer_strides) whole_packs &= outer % pack_width == 0;
  }

  FERRULE_DEVICE bool IsFp8() const {
    return dtype == FERRULE_FP8_E4M3 || dtype == FERRULE_FP8_E5M2;
  }

  DType dtype;
  int dim;
  int64_t stride;
  bool whole_packs;  // Whether every pack is dense and aligned.
};

template <class Hardware = Vendor>
FERRULE_DEVICE void WaitForCopies() {
  if constexpr (Hardware::kCopiesInBackground) Hardware::WaitForCopies();
}

// The whole block calls each function. A thread touches only its own packs.
template <class T, int kRows, int kDim, int kThreads>
class SharedTile {
 public:
  static constexpr int kWidth = kPerAccess<T>;
  static constexpr int kPacks = kDim / kWidth;
  using Stored = Pack<T, kWidth>;

  // Starts to copy. A null row gives zeros. fp8 waits in the first bytes of its pack.
  FERRULE_DEVICE void Request(std::byte* const* rows, const RowFormat& format) {
    format.IsFp8() ? RequestAs<uint8_t>(rows, format) : RequestAs<T>(rows, format);
  }

  template <class Element, class Hardware = Vendor>
  FERRULE_DEVICE void RequestAs(std::byte* const* rows, const RowFormat& format) {
    using Raw = Pack<Element, kWidth>;
    const int pack = threadIdx.x % kPacks;
    const int left = format.dim - pack * kWidth;
    const auto own = [&](int i) { return reinterpret_cast<Raw*>(&Own(i)); };
    const auto row_of = [&](int i) { return reinterpret_cast<const Raw*>(rows[OwnRow(i)]); };
    if (!format.whole_packs) {
#pragma unroll 1
      for (int i = 0; i < kOwnPacks; ++i) {
        std::byte* row = rows[OwnRow(i)];
        Raw loaded = {};
        if (row != nullptr && left > 0) {
          const Placement from = {row, pack * kWidth * format.stride, 0, format.stride};
          loaded = Fragment<Element, 1, kWidth>::Load(from, FirstOf<kWidth>(left)).pack();
        }
        *own(i) = loaded;
      }
    } else if constexpr (Hardware::kCopiesInBackground) {
      // Some addresses first: a copy that follows a read of shared memory has to wait for it.
      constexpr int kAtOnce = kOwnPacks < 4 ? kOwnPacks : 4;
#pragma unroll
      for (int first = 0; first < kOwnPacks; first += kAtOnce) {
        const Raw* from[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) from[i] = row_of(first + i);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          Hardware::CopyInBackground(own(first + i), from[i], pack, from[i] != nullptr && left > 0);
      }
    } else {
      Raw loaded[kOwnPacks];  // So that all are in flight at once.
#pragma unroll
      for (int i = 0; i < kOwnPacks; ++i) {
        const Raw* row = row_of(i);
        // Word by word, which keeps the packs in registers.
#pragma unroll
        for (int word = 0; word < kWidth / Raw::kPerWord; ++word) loaded[i].words[word] = 0;
        if (row != nullptr && left > 0) loaded[i] = Raw::Choose(true, row[pack], loaded[i]);
      }
#pragma unroll
      for (int i = 0; i < kOwnPacks; ++i) *own(i) = loaded[i];
    }
  }

  // After this and a barrier, the tile is ready.
  FERRULE_DEVICE void Receive(const RowFormat& format) {
    WaitForCopies();
    if (format.dtype == FERRULE_FP8_E4M3) Decode<true>();
    if (format.dtype == FERRULE_FP8_E5M2) Decode<false>();
  }

  FERRULE_DEVICE bool OwnAreFinite() {
    float zero = 0;
#pragma unroll 1
    for (int i = 0; i < kOwnPacks; ++i) {
      const auto values = Widened(Own(i));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) zero += values[j] * 0;
    }
    return zero == 0;
  }

  FERRULE_DEVICE void ZeroAllButFinite() {
#pragma unroll 1
    for (int i = 0; i < kOwnPacks; ++i) {
      auto values = Widened(Own(i));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) values[j] = IsFinite(values[j]) ? values[j] : 0;
      Own(i) = Packed(values);
    }
  }

  // Any thread may read, once the tile is ready.
  FERRULE_DEVICE const Stored& PackAt(int row, int pack) const { return packs_[row][pack]; }
  FERRULE_DEVICE Array<float, kWidth> ValuesAt(int row, int pack) const {
    return Widened(packs_[row][pack]);
  }
  FERRULE_DEVICE float ValueAt(int row, int column) const {
    return Widen<float>(reinterpret_cast<const T*>(packs_[row])[column]);
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / kPacks;
  static constexpr int kOwnPacks = kRows / kRowsAtOnce;
  static_assert(kOwnPacks * kThreads == kRows * kPacks);

  FERRULE_DEVICE static int OwnRow(int i) { return threadIdx.x / kPacks + i * kRowsAtOnce; }
  FERRULE_DEVICE Stored& Own(int i) { return packs_[OwnRow(i)][threadIdx.x % kPacks]; }

  FERRULE_DEVICE static Array<float, kWidth> Widened(const Stored& pack) {
    return Fragment<T, 1>(pack).template As<float>();
  }
  FERRULE_DEVICE static Stored Packed(const Array<float, kWidth>& values) {
    return Fragment<T, 1>::From(values).pack();
  }

  template <bool kIsE4M3>
  FERRULE_DEVICE void Decode() {
#pragma unroll
    for (int i = 0; i < kOwnPacks; ++i)
      Own(i) = Packed(DecodeFp8<kIsE4M3>(*reinterpret_cast<Pack<uint8_t, kWidth>*>(&Own(i))));
  }

  Stored packs_[kRows][kPacks + 1];  // The spare one puts a column's packs in different banks.
};

}  // namespace ferrule::gpu
