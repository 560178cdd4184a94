// Attention for many rows, as in prefill. Lanes are rows: scores and sums are held transposed, so
// softmax never works across lanes, and only the queries and the results are ever transposed.
#if defined(FERRULE_ATTENTION_CPU_MANY_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_ATTENTION_CPU_MANY_ROWS_INL_H_
#undef FERRULE_ATTENTION_CPU_MANY_ROWS_INL_H_
#else
#define FERRULE_ATTENTION_CPU_MANY_ROWS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/exp-inl.h"
#include "backends/cpu/matrix-inl.h"
#include "ops/paged_attention/cpu_results-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

template <class T>
class ManyRowAttention {
 public:
  static constexpr int64_t kKeys = 96;

  ManyRowAttention(const AttentionParams& params, int64_t most_rows)
      : params_(params),
        scoring_(params),
        key_pitch_(WordPitch<T>(params.keys.dim)),
        padded_dim_(RoundUp(params.values.dim, 2 * kFloats)),
        value_pitch_(padded_dim_ + kCacheLine / sizeof(float)) {
    if (most_rows == 0) return;
    const int64_t panels = CeilDiv(most_rows, kPanelWidth);
    states_ = layout_.Add<State>(panels);
    queries_ = layout_.Add<float>(panels * key_pitch_ * kPanelWidth);
    sums_ = layout_.Add<float>(panels * padded_dim_ * kPanelWidth);
    scores_ = layout_.Add<float>(kKeys * kPanelWidth);
    keys_ = layout_.Add<float>(kKeys * key_pitch_);
    values_ = layout_.Add<float>(kKeys * value_pitch_);
    staging_ = layout_.Add<T>(kKeys * Dense::Pitch(std::max(params.keys.dim, params.values.dim)));
  }

  int64_t bytes() const { return layout_.bytes(); }

  HWY_NOINLINE void Run(const AttentionTask& task, std::byte* scratch, Results<T>& results) const {
    const int64_t head = task.heads.begin;
    const int64_t panels = CeilDiv(task.rows.size(), kPanelWidth);
    for (int64_t index = 0; index < panels; ++index)
      Start(task, PanelAt(task, index, scratch), scratch);
    Dense dense(params_, staging_.In(scratch));
    ForEachTile<kKeys>(
        params_, task, kKeys, [&](const auto& tile, const auto& next) FERRULE_INLINE {
          const int64_t count = tile.keys.size();
          StageKeys(dense.Of(params_.keys, tile.Keys(params_, head), count), count,
                    keys_.In(scratch));
          StageValues(dense.Of(params_.values, tile.Values(params_, head), count), count,
                      values_.In(scratch));
          const int64_t size = SizeOf(params_.cache_dtype);
          Upcoming upcoming[] = {
              Upcoming::Of(next.Keys(params_, head), next.keys.size(), params_.keys.dim * size),
              Upcoming::Of(next.Values(params_, head), next.keys.size(),
                           params_.values.dim * size)};
          for (int64_t index = 0; index < panels; ++index)
            Attend(task, PanelAt(task, index, scratch), tile.keys, upcoming, scratch);
        });
    for (int64_t index = 0; index < panels; ++index)
      Finish(head, PanelAt(task, index, scratch), results, scratch);
  }

 private:
  using Dense = DenseRows<T, kKeys>;
  static constexpr int kKeysAtOnce = 4;

  // A lane for each row of a panel.
  struct State {
    HWY_ALIGN float largest[kPanelWidth], weight[kPanelWidth], kept[kPanelWidth],
        slope[kPanelWidth];
    HWY_ALIGN int32_t position[kPanelWidth];
    Interval seen;
    bool has_sums;
  };

  struct Panel {
    Interval rows;
    State& state;
    float* queries;  // [key dim][row]
    float* sums;     // [value dim][row]
  };

  Panel PanelAt(const AttentionTask& task, int64_t index, std::byte* scratch) const {
    const int64_t first = task.rows.begin + index * kPanelWidth;
    return {task.rows.Within({first, first + kPanelWidth}), states_.In(scratch)[index],
            queries_.In(scratch) + index * key_pitch_ * kPanelWidth,
            sums_.In(scratch) + index * padded_dim_ * kPanelWidth};
  }

  // Spare lanes repeat the last row.
  void Start(const AttentionTask& task, const Panel& panel, std::byte* scratch) const {
    State& state = panel.state;
    state.seen = task.sequence.KeysOf(params_, panel.rows);
    state.has_sums = false;
    std::fill_n(state.largest, kPanelWidth, kHidden);
    std::fill_n(state.weight, kPanelWidth, 0);
    for (int64_t first = 0; first < panel.rows.size(); first += kFloats) {
      const std::byte* starts[kFloats];
      for (int64_t i = 0; i < kFloats; ++i) {
        const int64_t row = std::min(panel.rows.begin + first + i, panel.rows.end - 1);
        state.position[first + i] = static_cast<int32_t>(task.sequence.PositionOf(row));
        state.slope[first + i] = scoring_.SlopeOf(task.sequence, task.heads.begin, row);
        auto* staging = reinterpret_cast<std::byte*>(staging_.In(scratch) + i * params_.keys.dim);
        starts[i] =
            Gather(HeadOf(params_.query, params_.dtype, task.sequence, task.heads.begin, row), 1,
                   params_.keys.dim, staging)
                .data;
      }
      PackColumns<T>({starts, 0}, params_.keys.dim, panel.queries + first);
    }
  }

  void StageKeys(RowList rows, int64_t count, float* words) const {
    const int64_t pitch = key_pitch_;
    for (int64_t key = 0; key < count; ++key, words += pitch) {
      const T* row = rows.Row<T>(key);
      for (int64_t i = 0; i < pitch; i += kFloats)
        hn::Store(LoadWords(row + i * kPerWord<T>), Floats(), words + i);
    }
  }

  void StageValues(RowList rows, int64_t count, float* words) const {
    const int64_t dim = padded_dim_;
    for (int64_t key = 0; key < count; key += kPerWord<T>, words += value_pitch_) {
      const T* some[] = {rows.Row<T>(key), rows.Row<T>(key + kPerWord<T> - 1)};
      for (int64_t i = 0; i < dim; i += 2 * kFloats)
        StorePair(Floats(), LoadColumnWords(some, i), words + i);
    }
  }

  HWY_NOINLINE void Attend(const AttentionTask& task, const Panel& panel, Interval tile,
                           Upcoming (&upcoming)[2], std::byte* scratch) const {
    Interval keys = tile.Within(panel.state.seen);
    if (keys.size() == 0) return;
    keys.begin -= (keys.begin - tile.begin) % kPerWord<T>;
    const int64_t skipped = keys.begin - tile.begin;
    const int64_t rows = panel.rows.size();
    float* scores = scores_.In(scratch);
    Multiply<Factor<T>>({.words = keys_.In(scratch) + skipped * key_pitch_,
                         .row_stride = key_pitch_,
                         .depth_stride = 1,
                         .panel = panel.queries,
                         .depth = CeilDiv(params_.keys.dim, kPerWord<T>),
                         .sums = scores,
                         .sums_pitch = kPanelWidth},
                        keys.size(), rows, upcoming[0]);
    const float scale = params_.scale * params_.keys.Scale(task.heads.begin);
    for (int64_t lane = 0; lane < rows; lane += kFloats)
      Weigh(keys, scale, panel.state, lane, scores + lane);
    Multiply<Factor<T>>({.words = values_.In(scratch) + skipped / kPerWord<T> * value_pitch_,
                         .row_stride = 1,
                         .depth_stride = value_pitch_,
                         .panel = scores,
                         .depth = CeilDiv(keys.size(), kPerWord<T>),
                         .sums = panel.sums,
                         .sums_pitch = kPanelWidth,
                         .kept = panel.state.has_sums ? panel.state.kept : nullptr},
                        params_.values.dim, rows, upcoming[1]);
    panel.state.has_sums = true;
  }

  // Replaces the dot products of one vector of rows with the words of their weights.
  HWY_INLINE void Weigh(Interval keys, float gain, State& state, int64_t lane,
                        float* scores) const {
    const Floats d;
    const int64_t count = keys.size();
    auto scale = hn::Set(d, gain);
    const auto scaled = [&](int64_t key) FERRULE_INLINE {
      return hn::Mul(hn::Load(d, scores + key * kPanelWidth), scale);
    };
    if (count % kKeysAtOnce != 0 ||
        scoring_.Changes(keys, state.position[lane], state.position[lane + kFloats - 1])) {
      auto distances = hn::Sub(hn::Set(Distances(), static_cast<int32_t>(keys.begin)),
                               hn::Load(Distances(), state.position + lane));
      for (int64_t key = 0; key < count;
           ++key, distances = hn::Add(distances, hn::Set(Distances(), 1))) {
        hn::Store(scoring_.Adjust(scaled(key), distances, hn::Load(d, state.slope + lane)), d,
                  scores + key * kPanelWidth);
      }
      for (int64_t key = count; key % kKeysAtOnce != 0; ++key)
        hn::Store(hn::Set(d, kHidden), d, scores + key * kPanelWidth);
      scale = hn::Set(d, 1);
    }

    const auto before = hn::Load(d, state.largest + lane);
    auto largest = before;
    for (int64_t key = 0; key < count; key += kKeysAtOnce) {
      largest = hn::Max(
          hn::Max(hn::Max(scaled(key), scaled(key + 1)), hn::Max(scaled(key + 2), scaled(key + 3))),
          largest);
    }
    const auto base = Scoring::Base(largest);
    auto weight = hn::Zero(d);
    for (int64_t key = 0; key < count; key += kKeysAtOnce) {
      FloatVector x[kKeysAtOnce];
      for (int i = 0; i < kKeysAtOnce; ++i) x[i] = hn::Sub(scaled(key + i), base);
      ExpOfNonPositive<ExpForF32>(d, x);
      weight = hn::Add(weight, hn::Add(hn::Add(x[0], x[1]), hn::Add(x[2], x[3])));
      for (int i = 0; i < kKeysAtOnce; i += kPerWord<T>) {
        hn::Store(AsWords<T>(x + i), d, scores + (key + i) / kPerWord<T> * kPanelWidth);
      }
    }
    const auto kept = ExpOfNonPositive<ExpForF32>(d, hn::Sub(before, base));
    hn::Store(kept, d, state.kept + lane);
    hn::Store(largest, d, state.largest + lane);
    hn::Store(hn::MulAdd(hn::Load(d, state.weight + lane), kept, weight), d, state.weight + lane);
  }

  void Finish(int64_t head, const Panel& panel, Results<T>& results, std::byte* scratch) const {
    const int64_t dim = padded_dim_;
    const int64_t summed = panel.state.has_sums ? params_.values.dim : 0;
    std::fill(panel.sums + summed * kPanelWidth, panel.sums + dim * kPanelWidth, 0);
    float* rows = values_.In(scratch);
    for (int64_t first = 0; first < panel.rows.size(); first += kFloats) {
      for (int64_t i = 0; i < dim; i += kFloats) {
        const float* square = panel.sums + i * kPanelWidth + first;
        TransposeSquare(
            Floats(),
            [&](int line)
                FERRULE_INLINE { return hn::Load(Floats(), square + line * kPanelWidth); },
            rows + i, dim);
      }
      for (int64_t lane = first; lane < std::min(first + kFloats, panel.rows.size()); ++lane) {
        results.Take(
            head, panel.rows.begin + lane,
            {rows + (lane - first) * dim, panel.state.largest[lane], panel.state.weight[lane]});
      }
    }
  }

  const AttentionParams& params_;
  Scoring scoring_;
  int64_t key_pitch_;
  int64_t padded_dim_;   // Of the values.
  int64_t value_pitch_;  // A line more, so that a column of words does not crowd a few cache sets.
  ScratchLayout layout_;
  ScratchLayout::Array<State> states_;
  ScratchLayout::Array<float> queries_;
  ScratchLayout::Array<float> sums_;
  ScratchLayout::Array<float> scores_;
  ScratchLayout::Array<float> keys_;
  ScratchLayout::Array<float> values_;
  ScratchLayout::Array<T> staging_;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
