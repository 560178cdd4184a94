// Finds tiles of a sequence in the paged caches, and brings any cache to dense rows of one type.
#if defined(FERRULE_ATTENTION_CPU_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ATTENTION_CPU_TILES_INL_H_
#undef FERRULE_ATTENTION_CPU_TILES_INL_H_
#else
#define FERRULE_ATTENTION_CPU_TILES_INL_H_
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/fp8-inl.h"
#include "backends/cpu/scratch.h"
#include "backends/cpu/words-inl.h"
#include "ops/paged_attention/cpu_plan.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Where the first head of each key and value starts. Past `count` the last one repeats, so nothing
// that the sequence does not see is ever read.
template <int64_t kKeys>
struct CacheTile {
  void Locate(const AttentionParams& params, int64_t sequence, Interval wanted, int64_t most) {
    keys = wanted.Within({wanted.begin, (wanted.begin / most + 1) * most});
    const int64_t size = SizeOf(params.cache_dtype);
    const int64_t key_step = params.keys.slot_stride * size;
    const int64_t value_step = params.values.slot_stride * size;
    const int64_t count = keys.size();
    int64_t page = keys.begin / params.block_size;
    int64_t offset = keys.begin - page * params.block_size;
    for (int64_t i = 0; i < count; ++page, offset = 0) {
      const PagedCache::Place place = {params.block_table.At(sequence, page), offset};
      const std::byte* key = params.keys.cache + params.keys.Offset(place) * size;
      const std::byte* value = params.values.cache + params.values.Offset(place) * size;
      const int64_t run = std::min(count - i, params.block_size - offset);
      for (int64_t j = 0; j < run; ++j) {
        key_starts[i + j] = key + j * key_step;
        value_starts[i + j] = value + j * value_step;
      }
      i += run;
    }
    std::fill(key_starts + count, key_starts + kKeys, key_starts[count - 1]);
    std::fill(value_starts + count, value_starts + kKeys, value_starts[count - 1]);
  }

  RowList Keys(const AttentionParams& params, int64_t head) const {
    return {key_starts, head * params.keys.cache_head_stride * SizeOf(params.cache_dtype)};
  }
  RowList Values(const AttentionParams& params, int64_t head) const {
    return {value_starts, head * params.values.cache_head_stride * SizeOf(params.cache_dtype)};
  }

  Interval keys;
  const std::byte* key_starts[kKeys];
  const std::byte* value_starts[kKeys];
};

// Calls visit(tile, next) for the tiles of a task. The next may belong to the following task; at
// the end of the sequence it is the same tile.
template <int64_t kKeys, class Visit>
HWY_INLINE void ForEachTile(const AttentionParams& params, const AttentionTask& task,
                            int64_t keys_at_once, const Visit& visit) {
  if (task.keys.size() == 0) return;
  const int64_t end = task.sequence.KeysOf(params, task.rows).end;
  CacheTile<kKeys> tiles[2];
  tiles[0].Locate(params, task.sequence.index, task.keys, keys_at_once);
  for (int turn = 0;; turn ^= 1) {
    const int64_t next = tiles[turn].keys.end;
    const bool is_last = next == task.keys.end;
    if (next < end)
      tiles[turn ^ 1].Locate(params, task.sequence.index, {next, is_last ? end : task.keys.end},
                             keys_at_once);
    visit(tiles[turn], tiles[next < end ? turn ^ 1 : turn]);
    if (is_last) return;
  }
}

// Every fp8 value is exact in each of the queries' types.
template <class T, int64_t kKeys>
class DenseRows {
 public:
  static int64_t Pitch(int64_t dim) { return RoundUp(dim, 2 * kFloats); }

  DenseRows(const AttentionParams& params, T* staging)
      : dtype_(params.cache_dtype), staging_(staging) {}

  // kKeys rows, which are zero from `dim` to the pitch. They last until the next call.
  HWY_INLINE RowList Of(const PagedCache& cache, RowList rows, int64_t count) {
    if (SizeOf(dtype_) > 1 && cache.cache_stride == 1 && cache.dim == Pitch(cache.dim)) return rows;
    return Stage(cache, rows, count);
  }

  // Likewise, but they may end at `dim`.
  HWY_INLINE RowList Unpadded(const PagedCache& cache, RowList rows, int64_t count) {
    if (kMasksAreFree && SizeOf(dtype_) > 1 && cache.cache_stride == 1) return rows;
    return Of(cache, rows, count);
  }

 private:
  HWY_NOINLINE RowList Stage(const PagedCache& cache, RowList rows, int64_t count) {
    const int64_t dim = cache.dim;
    const int64_t pitch = Pitch(dim);
    const bool is_whole = cache.cache_stride == 1 && dim == pitch;
    HWY_ALIGN std::byte codes[AttentionParams::kMostHeadSize];
    for (int64_t row = 0; row < count; ++row) {
      T* to = staging_ + row * pitch;
      const Matrix from = {const_cast<std::byte*>(rows.Row<std::byte>(row)), dtype_, 0,
                           cache.cache_stride};
      if (SizeOf(dtype_) > 1) {
        CopyPadded(from, dim, reinterpret_cast<std::byte*>(to));
        continue;
      }
      if (!is_whole) CopyPadded(from, dim, codes);
      const auto* bytes = reinterpret_cast<const uint8_t*>(is_whole ? from.data : codes);
      for (int64_t i = 0; i < pitch; i += 2 * kFloats) {
        const auto pair = dtype_ == FERRULE_FP8_E4M3 ? DecodeFp8<true>(Floats(), bytes + i)
                                                     : DecodeFp8<false>(Floats(), bytes + i);
        StorePair(Floats(), pair, to + i);
      }
    }
    for (int64_t row = 0; row < kKeys; ++row) {
      starts_[row] =
          reinterpret_cast<const std::byte*>(staging_ + std::min(row, count - 1) * pitch);
    }
    return {starts_, 0};
  }

  static HWY_INLINE void CopyPadded(const Matrix& from, int64_t dim, std::byte* to) {
    const int64_t size = SizeOf(from.dtype);
    const auto clear_last = [&]<class Element>(Element) FERRULE_INLINE {
      std::memset(to + (Pitch(dim) - 2 * kFloats) * sizeof(Element), 0,
                  2 * kFloats * sizeof(Element));
    };
    size == 1 ? clear_last(uint8_t()) : clear_last(T());
    if (from.has_dense_rows()) return CopyBytes(from.data, to, dim * size);
    Gather(from, 1, dim, to);
  }

  DType dtype_;
  T* staging_;
  const std::byte* starts_[kKeys];
};

inline Matrix HeadOf(const AttentionParams::Heads& heads, DType dtype, const Sequence& sequence,
                     int64_t kv_head, int64_t row) {
  const int64_t token = row / sequence.group;
  const int64_t head = kv_head * sequence.group + (row - token * sequence.group);
  return RowOf({heads.data, dtype, heads.stride},
               (sequence.first_token + token) * heads.token_stride + head * heads.head_stride);
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
