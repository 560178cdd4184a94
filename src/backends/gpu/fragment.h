// A thread's share of a tensor, and the only way that kernels move it to and from memory.
//
// A fragment is a few packs of a few elements. A pack moves in one access of up to 16 bytes if it
// is whole, dense and aligned, and otherwise an element at a time. Each operand decides for itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/gpu/numbers.h"
#include "core/rows.h"

namespace ferrule::gpu {

inline constexpr int kAccessBytes = 16;

template <class T>
inline constexpr int kPerAccess = kAccessBytes / sizeof(T);

// Which of a fragment's elements exist: a bit each, pack after pack. The rest are never touched.
using Mask = uint32_t;

// The first `count` of `kWidth` elements, for a count of any size or sign.
template <int kWidth, class Integer>
FERRULE_DEVICE Mask FirstOf(Integer count) {
  static_assert(kWidth < 32);
  return (Mask{1} << Clamp<Integer>(count, 0, kWidth)) - 1;
}

// Where a fragment lies, in elements from `data`.
struct Placement {
  std::byte* data;
  int64_t first;
  int64_t pack_stride;
  int64_t stride;  // Within a pack.
};

// Packs `step` elements apart in a row, from its element `first`. The row is at `start`.
FERRULE_DEVICE Placement Along(const Operand& operand, int64_t start, int64_t first, int64_t step) {
  return {operand.data, start + first * operand.stride, step * operand.stride, operand.stride};
}

// Where a fragment lies within one of a token's heads.
struct HeadPart {
  int64_t head;
  int64_t first;
  int64_t pack_step;
  Mask exists;
};

// As it lies in memory. Narrow elements share words, and so registers.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < kAccessBytes ? sizeof(T) * kWidth : kAccessBytes) Pack {
  static constexpr bool kNarrow = sizeof(T) < 4;
  static constexpr int kPerWord = kNarrow ? 4 / sizeof(T) : 1;
  static constexpr int kBits = 8 * sizeof(T);
  using Word = std::conditional_t<kNarrow, uint32_t, T>;

  FERRULE_DEVICE T Get(int i) const {
    if constexpr (kNarrow) {
      return static_cast<T>(words[i / kPerWord] >> (i % kPerWord * kBits) & ((1U << kBits) - 1));
    } else {
      return words[i];
    }
  }

  // Element i must be zero so far.
  FERRULE_DEVICE void Put(int i, T value) {
    if constexpr (kNarrow) {
      words[i / kPerWord] |= static_cast<uint32_t>(value) << (i % kPerWord * kBits);
    } else {
      words[i] = value;
    }
  }

  FERRULE_DEVICE static Pack Of(const Array<T, kWidth>& elements) {
    Pack pack = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pack.Put(i, elements[i]);
    return pack;
  }

  FERRULE_DEVICE void Write(T* address) const {
    if constexpr (sizeof(Pack) == kAccessBytes) {
      uint32_t bits[4];
      __builtin_memcpy(bits, words, sizeof bits);
      Vendor::Store16(address, bits);
    } else {
      *reinterpret_cast<Pack*>(address) = *this;
    }
  }

  // Word by word: a choice between two addresses would put both packs in memory.
  FERRULE_DEVICE static Pack Choose(bool first, const Pack& a, Pack b) {
#pragma unroll
    for (int i = 0; i < kWidth / kPerWord; ++i) {
      const Word word = a.words[i];
      if (first) b.words[i] = word;
    }
    return b;
  }

  Word words[kWidth / kPerWord];
};

template <class T, int kPacks, int kWidth = kPerAccess<T>>
class Fragment {
 public:
  static constexpr int kSize = kPacks * kWidth;
  static_assert(kSize <= 32, "a Mask has 32 bits");

  Fragment() = default;

  // For a fragment of one pack, to and from shared memory.
  FERRULE_DEVICE explicit Fragment(const Pack<T, kWidth>& only) : packs_{only} {}
  FERRULE_DEVICE const Pack<T, kWidth>& pack() const { return packs_[0]; }

  // Elements that do not exist become `absent`.
  FERRULE_DEVICE static Fragment Load(const Placement& from, Mask exists, T absent = {}) {
    Fragment result;
    const T* first = reinterpret_cast<const T*>(from.data) + from.first;
    const Mask aligned = IsAligned(first, from) ? exists : 0;
    Mask rest = exists & kEverything;
    // Whole packs go first and alone, so that all of them are in flight at once.
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      result.packs_[pack] = Stored::Of(Array<T, kWidth>::Filled(absent));
      if ((~aligned & MaskOf(pack)) != 0) continue;
      result.packs_[pack] = *reinterpret_cast<const Stored*>(first + pack * from.pack_stride);
      rest &= ~MaskOf(pack);
    }
    ForEachPack(rest, [&](int pack, Mask elements) {
      const Stored loaded =
          LoadElements(first + pack * from.pack_stride, from.stride, elements, absent);
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        result.packs_[i] = Stored::Choose(i == pack, loaded, result.packs_[i]);
    });
    return result;
  }

  FERRULE_DEVICE void Store(const Placement& to, Mask exists) const {
    T* first = reinterpret_cast<T*>(to.data) + to.first;
    const Mask aligned = IsAligned(first, to) ? exists : 0;
    Mask rest = exists & kEverything;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if ((~aligned & MaskOf(pack)) != 0) continue;
      packs_[pack].Write(first + pack * to.pack_stride);
      rest &= ~MaskOf(pack);
    }
    ForEachPack(rest, [&](int pack, Mask elements) {
      Stored stored = packs_[0];
#pragma unroll
      for (int i = 1; i < kPacks; ++i) stored = Stored::Choose(i == pack, packs_[i], stored);
      T* address = first + pack * to.pack_stride;
#pragma unroll
      for (int i = 0; i < kWidth; ++i, address += to.stride) {
        if (elements >> i & 1) *address = stored.Get(i);
      }
    });
  }

  // Rounds to nearest even.
  template <class Number>
  FERRULE_DEVICE static Fragment From(const Array<Number, kSize>& values) {
    Fragment result = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      Stored& pack = result.packs_[i / kWidth];
      if constexpr (!std::is_enum_v<T>) {
        pack.Put(i % kWidth, static_cast<T>(values[i]));
      } else if (i % 2 == 0) {
        pack.words[i % kWidth / 2] =
            RoundPair<T>(static_cast<float>(values[i]), static_cast<float>(values[i + 1]));
      }
    }
    return result;
  }

  template <class Number>
  FERRULE_DEVICE Array<Number, kSize> As() const {
    Array<Number, kSize> result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) result[i] = Widen<Number>(packs_[i / kWidth].Get(i % kWidth));
    return result;
  }

 private:
  using Stored = Pack<T, kWidth>;
  static constexpr Mask kEverything = ~Mask{0} >> (32 - kSize);

  FERRULE_DEVICE static Mask MaskOf(int pack) {
    return ((Mask{1} << kWidth) - 1) << (pack * kWidth);
  }

  // A true loop: unrolled, it would hold every pack's address in registers. This way, too, lanes at
  // the two ends of a row do their packs together.
  template <class Body>
  FERRULE_DEVICE static void ForEachPack(Mask elements, const Body& body) {
#pragma unroll 1
    while (elements != 0) {
      const int pack = kPacks == 1 ? 0 : (31U - __clz(static_cast<int>(elements))) / kWidth;
      body(pack, elements >> (pack * kWidth));
      elements &= ~MaskOf(pack);
    }
  }

  FERRULE_DEVICE static bool IsAligned(const T* first, const Placement& place) {
    const uint64_t step = kPacks > 1 ? place.pack_stride * sizeof(T) : 0;
    return place.stride == 1 && (reinterpret_cast<uintptr_t>(first) | step) % alignof(Stored) == 0;
  }

  FERRULE_DEVICE static Stored LoadElements(const T* address, int64_t stride, Mask exists,
                                            T absent) {
    auto elements = Array<T, kWidth>::Filled(absent);
#pragma unroll
    for (int i = 0; i < kWidth; ++i, address += stride) {
      if (exists >> i & 1) elements[i] = *address;
    }
    return Stored::Of(elements);
  }

  Stored packs_[kPacks];
};

template <class Number, int kSize>
FERRULE_DEVICE void ZeroAllBut(Mask kept, Array<Number, kSize>& values) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = (kept >> i & 1) ? values[i] : 0;
}

template <class T>
FERRULE_DEVICE T MinusInfinity() {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(std::is_same_v<T, Half> ? 0xFC00 : 0xFF80);
  } else {
    return -INFINITY;
  }
}

// Calls `body` with a value of the C++ type for a floating `dtype`. Only a kernel's main type is a
// template parameter, and other operands take this branch, which keeps builds short.
template <class Body>
FERRULE_DEVICE auto WithFloatingType(DType dtype, const Body& body) {
  if (dtype == FERRULE_BF16) return body(BFloat{});
  if (dtype == FERRULE_F16) return body(Half{});
  if (dtype == FERRULE_F32) return body(float{});
  return body(double{});
}

// Calls use(i, value) for a fragment shaped like one of T, but of any floating type. A wider type
// comes in parts, so that it needs no more registers than T does.
template <class T, int kPacks, class Use>
FERRULE_DEVICE void ForEachOfAnyType(DType dtype, Placement from, Mask exists, const Use& use) {
  WithFloatingType(dtype, [&](auto type) {
    constexpr int kAtOnce = Clamp<int>(kPacks * sizeof(T) / sizeof type, 1, kPacks);
    using Part = Fragment<decltype(type), kAtOnce, kPerAccess<T>>;
#pragma unroll
    for (int first = 0; first < kPacks * kPerAccess<T>; first += Part::kSize) {
      const auto values = Part::Load(from, exists >> first).template As<Arithmetic<T>>();
#pragma unroll
      for (int i = 0; i < Part::kSize; ++i) use(first + i, values[i]);
      from.first += kAtOnce * from.pack_stride;
    }
  });
}

}  // namespace ferrule::gpu
