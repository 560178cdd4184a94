// The dropout mask of core/dropout.h, many Philox blocks at a time.
#if defined(FERRULE_CPU_DROPOUT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_DROPOUT_INL_H_
#undef FERRULE_CPU_DROPOUT_INL_H_
#else
#define FERRULE_CPU_DROPOUT_INL_H_
#endif

#include "backends/cpu/vectors-inl.h"
#include "core/dropout.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

class KeepMask {
 public:
  // Each element is all ones if kept, and otherwise zero.
  struct Lines {
    int16_t* first;
    int64_t pitch;
  };

  // How many elements of scratch DrawLines needs.
  static int64_t Room(int64_t step, int64_t lines, int64_t width) {
    return lines * width + (step == width ? 1 : lines) * 2 * kMargin;
  }

  explicit KeepMask(const Dropout& dropout) : dropout_(dropout), offset_(dropout.offset.Read()) {
    const uint64_t seed = dropout.seed.Read();
    for (int round = 0; round < philox::kRounds; ++round) {
      keys_[round][0] = hn::Set(Words(), philox::RoundKey(seed, round).low);
      keys_[round][1] = hn::Set(Words(), philox::RoundKey(seed, round).high);
    }
  }

  // The mask of `lines` stretches of `width` elements, the first at index `first`, `step` apart.
  Lines DrawLines(int64_t first, int64_t step, int64_t lines, int64_t width, int16_t* room) const {
    int16_t* keep = room + kMargin;
    if (step == width) {
      Draw(first, lines * width, keep);
      return {keep, width};
    }
    const int64_t pitch = Room(step, 1, width);
    for (int64_t line = 0; line < lines; ++line)
      Draw(first + line * step, width, keep + line * pitch);
    return {keep, pitch};
  }

 private:
  // A word fills the low half of a 64-bit lane, where the widening multiply wants it. The high half
  // is never read, so a round needs no masks or shuffles.
  using Words = hn::ScalableTag<uint64_t>;
  using Halves = hn::ScalableTag<uint32_t>;
  using Draws = hn::ScalableTag<int16_t>;
  using Word = hn::Vec<Words>;
  struct Blocks {
    Word words[4];
  };

  // Independent sets of blocks hide the multiplier's latency.
  static constexpr int kSets = 3;
  static constexpr int64_t kDrawsPerSet = kLanes<Words> * Dropout::kDrawsPerBlock;
  // Draw may write this many elements before and after its range.
  static constexpr int64_t kMargin = kSets * kDrawsPerSet;

  HWY_NOINLINE void Draw(int64_t first, int64_t count, int16_t* keep) const {
    const int64_t skipped = first % Dropout::kDrawsPerBlock;
    first -= skipped;
    keep -= skipped;
    for (int64_t i = 0; i < count + skipped; i += kSets * kDrawsPerSet) {
      Blocks sets[kSets];
      Generate((first + i) / Dropout::kDrawsPerBlock, sets);
      HWY_UNROLL(4)
      for (int set = 0; set < kSets; ++set) {
        Decide(sets[set], first + i + set * kDrawsPerSet, keep + i + set * kDrawsPerSet);
      }
    }
  }

  static HWY_INLINE Word Multiply(Word word, uint32_t multiplier) {
    return hn::MulEven(hn::BitCast(Halves(), word), hn::Set(Halves(), multiplier));
  }

  HWY_INLINE void Generate(uint64_t first_block, Blocks (&sets)[kSets]) const {
    HWY_UNROLL(4)
    for (int set = 0; set < kSets; ++set) {
      const Word index =
          hn::Add(hn::Set(Words(), first_block), hn::Iota(Words(), set * kLanes<Words>));
      sets[set] = {{index, hn::ShiftRight<32>(index), hn::Set(Words(), offset_),
                    hn::Set(Words(), offset_ >> 32)}};
    }
    HWY_UNROLL(10)
    for (const auto& key : keys_) {
      HWY_UNROLL(4)
      for (Blocks& set : sets) {
        const Word product0 = Multiply(set.words[0], philox::kMultiplier0);
        const Word product1 = Multiply(set.words[2], philox::kMultiplier1);
        set = {{hn::Xor3(hn::ShiftRight<32>(product1), set.words[1], key[0]), product1,
                hn::Xor3(hn::ShiftRight<32>(product0), set.words[3], key[1]), product0}};
      }
    }
  }

  HWY_INLINE void Decide(const Blocks& set, int64_t first, int16_t* keep) const {
    const auto join = [](Word low, Word high) FERRULE_INLINE {
      return hn::BitCast(Words(), hn::InterleaveEven(Halves(), hn::BitCast(Halves(), low),
                                                     hn::BitCast(Halves(), high)));
    };
    const Word front = join(set.words[0], set.words[1]);
    const Word back = join(set.words[2], set.words[3]);
    DecideVector(hn::InterleaveWholeLower(Words(), front, back), first, keep);
    DecideVector(hn::InterleaveWholeUpper(Words(), front, back), first + kLanes<Draws>,
                 keep + kLanes<Draws>);
  }

  HWY_INLINE void DecideVector(Word words, int64_t first, int16_t* keep) const {
    const hn::RebindToUnsigned<Draws> d;
    const auto draws = hn::BitCast(d, words);
    const auto threshold = hn::Set(d, static_cast<uint16_t>(dropout_.ShortThreshold()));
    const bool tied = !hn::AllFalse(d, hn::Eq(draws, threshold));
    const auto result = HWY_UNLIKELY(tied) ? draws : hn::VecFromMask(d, hn::Gt(draws, threshold));
    hn::StoreU(hn::BitCast(Draws(), result), Draws(), keep);
    if (HWY_UNLIKELY(tied)) DecideOneByOne(first, keep);
  }

  HWY_NOINLINE void DecideOneByOne(int64_t first, int16_t* draws) const {
    for (int64_t i = 0; i < kLanes<Draws>; ++i) {
      draws[i] = dropout_.Keeps(first + i, static_cast<uint16_t>(draws[i])) ? -1 : 0;
    }
  }

  Word keys_[philox::kRounds][2];
  Dropout dropout_;
  uint64_t offset_;
};

// Zeroes the lanes of `v` that are not kept.
template <class D>
HWY_INLINE hn::Vec<D> ApplyKeepMask(D d, hn::Vec<D> v, const int16_t* keep) {
  const auto narrow = hn::LoadU(hn::Rebind<int16_t, D>(), keep);
  return hn::And(v, hn::BitCast(d, hn::PromoteTo(hn::RebindToSigned<D>(), narrow)));
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
