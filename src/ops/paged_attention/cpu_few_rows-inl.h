// Attention for a few rows, as in decoding. Lanes are keys. Each tile is read once, from the cache
// itself: all its keys while its values are prefetched, and then those while the next keys are.
#if defined(FERRULE_ATTENTION_CPU_FEW_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ATTENTION_CPU_FEW_ROWS_INL_H_
#undef FERRULE_ATTENTION_CPU_FEW_ROWS_INL_H_
#else
#define FERRULE_ATTENTION_CPU_FEW_ROWS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/dots-inl.h"
#include "backends/cpu/exp-inl.h"
#include "backends/cpu/matrix-inl.h"
#include "ops/paged_attention/cpu_results-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
class FewRowAttention {
 public:
  static constexpr int64_t kKeys = 64;

  FewRowAttention(const AttentionParams& params, int64_t most_rows)
      : params_(params),
        scoring_(params),
        query_pitch_(WordPitch<T>(params.keys.dim)),
        value_pitch_(RoundUp(params.values.dim, 2 * kFloats)),
        queries_(layout_.Add<float>(most_rows * query_pitch_)),
        states_(layout_.Add<State>(most_rows)),
        scores_(layout_.Add<float>(most_rows * kKeys)),
        sums_(layout_.Add<float>(most_rows * value_pitch_)),
        staging_(
            layout_.Add<T>(kKeys * Dense::Pitch(std::max(params.keys.dim, params.values.dim)))) {}

  int64_t bytes() const { return layout_.bytes(); }

  HWY_NOINLINE void Run(const AttentionTask& task, std::byte* scratch, Results<T>& results) const {
    const auto for_each_head = [&](const auto& visit) FERRULE_INLINE {
      for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
        const int64_t first = (head - task.heads.begin) * task.rows.size();
        visit(Group{head, task.rows.size(), queries_.In(scratch) + first * query_pitch_,
                    states_.In(scratch) + first, scores_.In(scratch) + first * kKeys,
                    sums_.In(scratch) + first * value_pitch_});
      }
    };
    for_each_head([&](const Group& group) FERRULE_INLINE { Start(task, group); });
    Reader reader = {{params_, staging_.In(scratch)},
                     {params_, params_.keys, task},
                     {params_, params_.values, task}};
    const auto attend = [&](const Tile& tile, const Tile& next) FERRULE_INLINE {
      for_each_head([&](const Group& group) FERRULE_INLINE { ReadKeys(reader, tile, group); });
      for_each_head([&](const Group& group)
                        FERRULE_INLINE { ReadValues(reader, tile, next, group); });
    };
    ForEachTile<kKeys>(params_, task, KeysInTile(), attend);
    for_each_head([&](const Group& group) FERRULE_INLINE {
      for (int64_t i = 0; i < group.rows; ++i) {
        const float weight = hn::ReduceSum(Floats(), hn::Load(Floats(), group.states[i].weights));
        results.Take(group.head, task.rows.begin + i,
                     {group.sums + i * value_pitch_, group.states[i].largest, weight});
      }
    });
  }

 private:
  using Dense = DenseRows<T, kKeys>;
  using Tile = CacheTile<kKeys>;

  static constexpr int64_t kRun = 16;  // Keys that are taken to share a page, for prefetching.

  // What to prefetch for a head. If a run of keys is one piece of memory for all heads, each head
  // fetches its share of that piece, whichever heads' rows those are.
  class PageOrder {
   public:
    PageOrder(const AttentionParams& params, const PagedCache& cache, const AttentionTask& task)
        : size_(SizeOf(params.cache_dtype)), heads_(task.heads) {
      is_one_piece_ = cache.cache_head_stride == cache.dim &&
                      cache.slot_stride == task.heads.size() * cache.dim;
      head_stride_ = (is_one_piece_ ? kRun * cache.dim : cache.cache_head_stride) * size_;
      row_stride_ = (is_one_piece_ ? cache.dim : cache.slot_stride) * size_;
      is_gapless_ = row_stride_ == cache.dim * size_;
    }

    // Whether the next head's rows come next. If not, Wrapped(head)'s do, in the other cache.
    bool Follows(int64_t head) const { return !is_one_piece_ && head + 1 < heads_.end; }
    int64_t Wrapped(int64_t head) const { return is_one_piece_ ? head : heads_.begin; }

    RowsAhead At(const std::byte* const* starts, int64_t head, int64_t key) const {
      const auto run = reinterpret_cast<uintptr_t>(starts[key & -kRun]);
      return {run + head * head_stride_ + (key & (kRun - 1)) * row_stride_, row_stride_, size_,
              is_gapless_};
    }

   private:
    int64_t size_;
    int64_t head_stride_;
    int64_t row_stride_;
    bool is_gapless_;
    bool is_one_piece_;
    Interval heads_;
  };

  struct State {
    HWY_ALIGN float weights[kFloats] = {};
    float largest = kHidden;
    float scale;
    float slope;
    int64_t position;
  };

  // The rows of one KV head.
  struct Group {
    int64_t head;
    int64_t rows;
    float* queries;
    State* states;
    float* scores;
    float* sums;
  };

  struct Reader {
    Dense dense;
    PageOrder keys;
    PageOrder values;
  };

  HWY_INLINE void Start(const AttentionTask& task, const Group& group) const {
    for (int64_t i = 0; i < group.rows; ++i) {
      const int64_t row = task.rows.begin + i;
      const Matrix query = HeadOf(params_.query, params_.dtype, task.sequence, group.head, row);
      StageWords<T>(query, params_.keys.dim, group.queries + i * query_pitch_);
      group.states[i] = {.scale = params_.scale * params_.keys.Scale(group.head),
                         .slope = scoring_.SlopeOf(task.sequence, group.head, row),
                         .position = task.sequence.PositionOf(row)};
    }
    std::fill_n(group.sums, group.rows * value_pitch_, 0);
  }

  HWY_INLINE void ReadKeys(Reader& reader, const Tile& tile, const Group& group) const {
    const int64_t count = tile.keys.size();
    const RowList keys = reader.dense.Unpadded(params_.keys, tile.Keys(params_, group.head), count);
    for (int64_t key = 0; key < count; key += kFloats) {
      const RowsAhead ahead =
          reader.keys.Follows(group.head)
              ? reader.keys.At(tile.key_starts, group.head + 1, key)
              : reader.values.At(tile.value_starts, reader.keys.Wrapped(group.head), key);
      TakeDots<T>({.words = group.queries,
                   .pitch = query_pitch_,
                   .rows = group.rows,
                   .depth = kMasksAreFree ? params_.keys.dim : query_pitch_ * kPerWord<T>,
                   .many = keys.From(key),
                   .ahead = ahead,
                   .sums = group.scores + key,
                   .sums_pitch = kKeys});
    }
    constexpr int64_t kHalf = kKeys / 2;
    const bool adjusts =
        count % kHalf != 0 || scoring_.Changes(tile.keys, group.states[0].position,
                                               group.states[group.rows - 1].position);
    WithCount<2>(CeilDiv(count, kHalf), [&](auto halves) FERRULE_INLINE {
      for (int64_t i = 0; i < group.rows; ++i) {
        Weigh<halves * kHalf / kFloats>(tile.keys, adjusts, group.states[i],
                                        group.scores + i * kKeys, group.sums + i * value_pitch_);
      }
    });
  }

  HWY_INLINE void ReadValues(Reader& reader, const Tile& tile, const Tile& next,
                             const Group& group) const {
    const int64_t count = tile.keys.size();
    const RowList values =
        reader.dense.Unpadded(params_.values, tile.Values(params_, group.head), count);
    RowsAhead ahead[kKeys / kRun];
    for (int64_t key = 0; key < kKeys; key += kRun) {
      ahead[key / kRun] =
          reader.values.Follows(group.head)
              ? reader.values.At(tile.value_starts, group.head + 1, key)
              : reader.keys.At(next.key_starts, reader.values.Wrapped(group.head), key);
    }
    const auto add = [&](int64_t first, auto rows, int64_t, int64_t) FERRULE_INLINE {
      AddValues<rows>(group.scores + first * kKeys, values, ahead, count,
                      group.sums + first * value_pitch_);
    };
    InEvenPasses<kTileRows>(group.rows, add);
  }

  // Fewer where tokens are large, so that what is prefetched is still in the cache when it is read.
  int64_t KeysInTile() const {
    const int64_t token_bytes = params_.keys.heads * params_.keys.dim * SizeOf(params_.cache_dtype);
    if (token_bytes <= 1024) return kKeys;
    return token_bytes <= 2048 ? kKeys / 2 : kRun;
  }

  // Replaces a row's dot products with the words of their weights.
  template <int kVectors>
  HWY_INLINE void Weigh(Interval keys, bool adjusts, State& state, float* scores,
                        float* sums) const {
    const Floats d;
    FloatVector x[kVectors];
    auto largest = hn::Set(d, kHidden);
    for (int v = 0; v < kVectors; ++v) {
      x[v] = hn::Mul(hn::Load(d, scores + v * kFloats), hn::Set(d, state.scale));
      if (adjusts) {
        const auto distances =
            hn::Iota(Distances(), static_cast<int32_t>(keys.begin + v * kFloats - state.position));
        x[v] = hn::IfThenElse(hn::FirstN(d, std::max<int64_t>(keys.size() - v * kFloats, 0)),
                              scoring_.Adjust(x[v], distances, hn::Set(d, state.slope)),
                              hn::Set(d, kHidden));
      }
      largest = hn::Max(largest, x[v]);
    }
    if (HWY_UNLIKELY(!hn::AllFalse(d, hn::Gt(largest, hn::Set(d, state.largest)))))
      Rescale(hn::ReduceMax(d, largest), state, sums);
    const auto base = Scoring::Base(hn::Set(d, state.largest));
    for (auto& v : x) v = hn::Sub(v, base);
    ExpOfNonPositive<ExpForF32>(d, x);
    auto weights = hn::Zero(d);
    for (int v = 0; v < kVectors; v += 2) {
      weights = hn::Add(weights, hn::Add(x[v], x[v + 1]));
      StorePair(d, {x[v], x[v + 1]}, reinterpret_cast<Factor<T>*>(scores) + v * kFloats);
    }
    hn::Store(hn::Add(hn::Load(d, state.weights), weights), d, state.weights);
  }

  HWY_INLINE void Rescale(float largest, State& state, float* sums) const {
    const Floats d;
    const auto kept = ExpOfNonPositive<ExpForF32>(d, hn::Set(d, state.largest - largest));
    state.largest = largest;
    hn::Store(hn::Mul(hn::Load(d, state.weights), kept), d, state.weights);
    for (int64_t i = 0; i < value_pitch_; i += kFloats)
      hn::Store(hn::Mul(hn::Load(d, sums + i), kept), d, sums + i);
  }

  template <int kRows>
  HWY_NOINLINE void AddValues(const float* weights, RowList values,
                              const RowsAhead (&ahead)[kKeys / kRun], int64_t count,
                              float* sums) const {
    int64_t column = 0;
    for (; column + kPanelWidth <= (kMasksAreFree ? params_.values.dim : value_pitch_);
         column += kPanelWidth)
      AddColumns<kRows, kPanelVectors>(weights, values, ahead, count, column, sums);
    for (; kPanelVectors > 2 && column < value_pitch_; column += 2 * kFloats)
      AddColumns<kRows, 2>(weights, values, ahead, count, column, sums);
  }

  template <int kRows, int kVectors>
  HWY_INLINE void AddColumns(const float* weights, RowList values,
                             const RowsAhead (&ahead)[kKeys / kRun], int64_t count, int64_t column,
                             float* sums) const {
    const Floats d;
    RegisterTile<T, kRows, kVectors> tile;
    const int64_t size = ahead[0].element_size;
    const int64_t fetch_step =
        ahead[0].is_gapless ? kVectors * kFloats * size : ahead[0].row_stride;
    const int64_t fetch_start = column * size * (ahead[0].is_gapless ? kRun : 1);
    const int64_t width = std::min(params_.values.dim - column, 2 * kFloats);
    uintptr_t fetch = 0;
    for (int64_t key = 0; key < count; key += kPerWord<T>, ++weights) {
      if ((key & (kRun - 1)) == 0) fetch = ahead[key / kRun].address + fetch_start;
      const T* rows[kPerWord<T>];
      for (int i = 0; i < kPerWord<T>; ++i, fetch += fetch_step) {
        rows[i] = values.Row<T>(key + i) + column;
        PrefetchBytes(fetch, kVectors * kFloats * sizeof(T));
      }
      FloatVector columns[kVectors];
      for (int v = 0; v < kVectors; v += 2) {
        const auto pair = kMasksAreFree && kVectors == 2 ? LoadFirstColumnWords(rows, width)
                                                         : LoadColumnWords(rows, v * kFloats);
        columns[v] = pair.low;
        columns[v + 1] = pair.high;
      }
      tile.Add(weights, kKeys, columns);
    }
    const int64_t pitch = value_pitch_;
    tile.ForEach([&](int row, int v) FERRULE_INLINE {
      float* sum = sums + row * pitch + column + v * kFloats;
      hn::Store(hn::Add(hn::Load(d, sum), tile.sums[row][v]), d, sum);
    });
  }

  const AttentionParams& params_;
  Scoring scoring_;
  int64_t query_pitch_;
  int64_t value_pitch_;
  ScratchLayout layout_;
  ScratchLayout::Array<float> queries_;
  ScratchLayout::Array<State> states_;
  ScratchLayout::Array<float> scores_;
  ScratchLayout::Array<float> sums_;
  ScratchLayout::Array<T> staging_;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
