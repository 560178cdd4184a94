// A block does one task for one KV head, with a running maximum and sum. Scores are to base 2.
//
// A tile's values arrive while it is scored, and the next tile's keys while it is weighed. The
// block table is read a tile ahead, while the keys are on their way.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/gpu/divisor.h"
#include "backends/gpu/index_flag.h"
#include "ops/paged_attention/gpu_matrix.h"
#include "ops/paged_attention/gpu_results.h"

namespace ferrule::gpu {

template <class Matrix>
class Attend {
  using T = typename Matrix::Element;
  using Scores = typename Matrix::Scores;
  static constexpr int kRows = Matrix::kRows;
  static constexpr int kKeys = Matrix::kKeys;
  static constexpr int kOwnRows = Matrix::kOwnRows;
  static constexpr int kPacks = Matrix::kDim / Partial::kWidth;

  struct Query {
    FERRULE_DEVICE bool Sees(int key) const { return key >= first_key && key < end_key; }

    int64_t head;
    int32_t token;  // Within its sequence.
    int32_t position;
    int32_t first_key;
    int32_t end_key;
    float slope;
  };

  struct Addresses {
    std::byte* keys[kKeys];
    std::byte* values[kKeys];
  };

 public:
  static constexpr int kMostThreads = Matrix::kThreads;
  // Blocks of few rows wait for memory, and need company. The others need their registers.
  static constexpr int kBlocksToFit = Matrix::kKeySquads > 1 && Matrix::kDim <= 128 ? 4 : 2;

  struct Shared {
    struct Tiles {
      typename Matrix::QueryTile queries;
      typename Matrix::KeyTile keys;
      typename Matrix::KeyTile values;
    };
    struct Sums {
      Array<float, Partial::kWidth> values[Matrix::kKeySquads][kRows][kPacks + 1];
    };

    union {
      Tiles tiles;
      Sums sums;
    };
    AttentionTask task;  // Here, as the registers are full.
    int64_t kv_head;
    Denominator denominators[Matrix::kKeySquads][kRows];
    Query queries[kRows];
    std::byte* query_rows[kRows];
    Addresses pages[2];       // Of this tile and the next.
    int32_t tile_not_finite;  // The first key of the last such tile.
    typename Matrix::Shared matrix;
  };

  Attend(const Context& context, const AttentionParams& params, const Schedule& schedule,
         TaskKind kind)
      : params_(params),
        schedule_(schedule),
        count_(&schedule.counts->tasks[kind]),
        tasks_(schedule.tasks[kind]),
        flag_(context),
        kv_heads_(params.keys.heads),
        group_(params.heads / params.keys.heads),
        block_size_(std::max<int64_t>(params.block_size, 1)),
        queries_(params.query.data, params.dtype, params.keys.dim, params.query.stride,
                 {params.query.token_stride, params.query.head_stride}, kPerAccess<T>),
        keys_(FormatOf(params.keys)),
        values_(FormatOf(params.values)) {}

  FERRULE_DEVICE void operator()(int64_t block, Shared& shared) const {
    const Division own = kv_heads_.Divide(block);
    if (own.quotient >= *count_) return;
    Begin(tasks_[own.quotient], own.remainder, shared);
    __syncthreads();
    const AttentionTask& task = shared.task;
    const int64_t& head = shared.kv_head;
    auto& tiles = shared.tiles;
    tiles.queries.template RequestAs<T>(shared.query_rows, queries_);
    tiles.keys.Request(shared.pages[0].keys, keys_);

    const float scale = params_.scale * params_.keys.Scale(head);
    Running running;
    for (int first = task.first_key, turn = 0; first < task.end_key; first += kKeys, turn ^= 1) {
      const int next = first + kKeys;
      LocateKeys(task, head, next, shared.pages[turn ^ 1]);
      tiles.keys.Receive(keys_);
      __syncthreads();
      tiles.values.Request(shared.pages[turn].values, values_);

      Scores scores = {};
      Matrix::Score(tiles.queries, tiles.keys, task.rows, scores);
      const Query& earliest = shared.queries[0];
      const Query& latest = shared.queries[kRows - 1];
      const bool hides = first < latest.first_key || next > earliest.end_key;
      Adjust(scores, scale, first, hides, shared);

      tiles.values.Receive(values_);
      const bool views_differ = hides && earliest.token != latest.token;
      if (views_differ && !tiles.values.OwnAreFinite()) shared.tile_not_finite = first;
      __syncthreads();
      if (next < task.end_key) tiles.keys.Request(shared.pages[turn ^ 1].keys, keys_);

      running.Exponentiate(scores);
      if (views_differ && shared.tile_not_finite == first) MoveAllButFinite(first, shared, running);
      Matrix::Weigh(scores, tiles.values, task.rows, shared.matrix, running.results);
      if constexpr (Matrix::kRoundsWeights && std::is_same_v<T, Half>) {
        // Many small weights' errors average out, but a few large ones' would pass f16's bound.
        if (!running.AnyStandsOut()) continue;
        KeepRoundingErrors(scores);
        Matrix::Weigh(scores, tiles.values, task.rows, shared.matrix, running.results);
      }
    }
    WaitForCopies();  // A task with no keys has not yet.
    __syncthreads();
    running.Publish(params_.values.Scale(head), shared);
    __syncthreads();
    Write(task, shared);
  }

 private:
  template <class Op>
  FERRULE_DEVICE static float OverQuarters(float value) {
    value = Op::Combine(value, Vendor::ShuffleXor(value, 1));
    return Op::Combine(value, Vendor::ShuffleXor(value, 2));
  }

  // The calling thread's quarter of its rows.
  struct Running {
    // Turns scores into weights.
    FERRULE_DEVICE void Exponentiate(Scores& scores) {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) {
        const float before = largest[row];
        const float of_tile = OverQuarters<Maximum>(Fold<Maximum, 1>(scores[row])[0]);
        largest[row] = Max(before, of_tile);
        const float base = BaseOf(largest[row]);
        heaviest[row] = Vendor::Exp2(of_tile - base);
        const float factor = Vendor::Exp2(before - base);
#pragma unroll
        for (int i = 0; i < Matrix::kOwnKeys; ++i)
          scores[row][i] = Vendor::Exp2(scores[row][i] - base);
        sums[row] = sums[row] * factor + Fold<Sum, 1>(scores[row])[0];
#pragma unroll
        for (int i = 0; i < Matrix::kOwnColumns; ++i) results[row][i] *= factor;
      }
    }

    // Whether any of the warp's last weights is a sixteenth of its row's so far.
    FERRULE_DEVICE bool AnyStandsOut() const {
      float excess = 0;
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row)
        excess = Max(excess, 16 * heaviest[row] - OverQuarters<Sum>(sums[row]));
#pragma unroll
      for (int distance = 4; distance < kLanes; distance *= 2)
        excess = Max(excess, Vendor::ShuffleXor(excess, distance));
      return excess > 0;
    }

    FERRULE_DEVICE void Publish(float scale, Shared& shared) const {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) {
        const Denominator whole = {largest[row], OverQuarters<Sum>(sums[row])};
        if (Matrix::Quarter() == 0)
          shared.denominators[Matrix::KeySquad()][Matrix::Row(row)] = whole;
        auto* packs = shared.sums.values[Matrix::KeySquad()][Matrix::Row(row)];
#pragma unroll
        for (int i = 0; i < Matrix::kOwnColumns; ++i) {
          const unsigned column = Matrix::Column(i);
          packs[column / Partial::kWidth][column % Partial::kWidth] = results[row][i] * scale;
        }
      }
    }

    Array<float, kOwnRows> largest = Array<float, kOwnRows>::Filled(-INFINITY);
    Array<float, kOwnRows> sums = {};
    Array<float, kOwnRows> heaviest;  // Of the last tile's weights.
    typename Matrix::Results results = {};
  };

  RowFormat FormatOf(const PagedCache& cache) const {
    return {cache.cache,
            params_.cache_dtype,
            cache.dim,
            cache.dim == 1 ? 1 : cache.cache_stride,
            {cache.block_stride, cache.slot_stride, cache.cache_head_stride},
            kPerAccess<T>};
  }

  FERRULE_DEVICE void Begin(const AttentionTask task, int64_t kv_head, Shared& shared) const {
    if (threadIdx.x == 0) {
      shared.task = task;
      shared.kv_head = kv_head;
      shared.tile_not_finite = -1;
    }
    DescribeQueries(task, kv_head, shared);
    LocateKeys(task, kv_head, task.first_key, shared.pages[0]);
  }

  // Rows past the task's are zeros, and see what its last does.
  FERRULE_DEVICE void DescribeQueries(const AttentionTask& task, int64_t kv_head,
                                      Shared& shared) const {
    const int row = threadIdx.x;
    if (row >= kRows) return;
    const Division place = group_.Divide(task.first_row + Min(row, task.rows - 1));
    const auto token = static_cast<int32_t>(place.quotient);
    const int32_t position = task.first_position + token;
    const int64_t head = kv_head * group_.value() + place.remainder;
    const auto end = Min<int64_t>(params_.EndKey(position, task.end_key), task.end_key);
    shared.queries[row] = {
        head,
        token,
        position,
        static_cast<int32_t>(params_.FirstKey(position)),
        static_cast<int32_t>(end),
        params_.slopes == nullptr ? 0 : params_.slopes[head * params_.slope_stride] * kLog2E};
    const int64_t offset = params_.query.Offset(task.first_token + token, head);
    shared.query_rows[row] =
        row < task.rows ? params_.query.data + offset * SizeOf(params_.dtype) : nullptr;
  }

  // Thread i looks up key first + i.
  FERRULE_DEVICE void LocateKeys(const AttentionTask& task, int64_t head, int first,
                                 Addresses& addresses) const {
    if (threadIdx.x >= kKeys) return;
    const int key = first + threadIdx.x;
    const bool wanted = key < task.end_key;
    const Division page = block_size_.Divide(key);
    const int64_t block = wanted ? params_.block_table.At(task.sequence, page.quotient) : 0;
    const bool exists = block >= 0 && block < params_.blocks;
    if (wanted && !exists) flag_.Raise(IndexFlag::kBlock, block);
    const PagedCache::Place place = {block, page.remainder};
    const int64_t bytes = keys_.IsFp8() ? 1 : sizeof(T);
    const auto locate = [&](const PagedCache& cache) -> std::byte* {
      if (!wanted || !exists) return nullptr;
      return cache.cache + (cache.Offset(place) + head * cache.cache_head_stride) * bytes;
    };
    addresses.keys[threadIdx.x] = locate(params_.keys);
    addresses.values[threadIdx.x] = locate(params_.values);
  }

  // From dot products to the scores that softmax takes.
  FERRULE_DEVICE void Adjust(Scores& scores, float scale, int first, bool hides,
                             const Shared& shared) const {
    const auto each = [&](const auto& adjust) {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) {
        const Query query = shared.queries[Matrix::Row(row)];
#pragma unroll
        for (int i = 0; i < Matrix::kOwnKeys; ++i)
          scores[row][i] = adjust(scores[row][i], query, first + Matrix::Key(i));
      }
    };
    float gain = scale * kLog2E;
    if (params_.softcap != 0) {
      const float inner = scale / params_.softcap;
      each([&](float score, const Query&, int) { return tanhf(score * inner); });
      gain = params_.softcap * kLog2E;
    }
    // Fused with subtracting the largest, a huge score would leave its rounding error behind.
    each([&](float score, const Query&, int) { return __fmul_rn(score, gain); });
    if (params_.slopes != nullptr) {
      each([](float score, const Query& query, int key) {
        return score + query.slope * static_cast<float>(key - query.position);
      });
    }
    if (hides) {
      each([](float score, const Query& query, int key) {
        return query.Sees(key) ? score : -INFINITY;
      });
    }
  }

  FERRULE_DEVICE static void KeepRoundingErrors(Scores& weights) {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const auto rounded =
          Fragment<T, 1, Matrix::kOwnKeys>::From(weights[row]).template As<float>();
#pragma unroll
      for (int i = 0; i < Matrix::kOwnKeys; ++i) weights[row][i] -= rounded[i];
    }
  }

  // A weight of 0 would not hide NaN or infinity, so those go straight to the rows that see them.
  FERRULE_DEVICE static void MoveAllButFinite(int first, Shared& shared, Running& running) {
#pragma unroll 1
    for (int key = Matrix::FirstKey(); key < Matrix::FirstKey() + Matrix::kSquadKeys; ++key) {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) {
        if (!shared.queries[Matrix::Row(row)].Sees(first + key)) continue;
#pragma unroll
        for (int i = 0; i < Matrix::kOwnColumns; ++i) {
          const float value = shared.tiles.values.ValueAt(key, Matrix::Column(i));
          if (!IsFinite(value)) running.results[row][i] += value;
        }
      }
    }
    __syncthreads();
    shared.tiles.values.ZeroAllButFinite();
    __syncthreads();
  }

  FERRULE_DEVICE void Write(const AttentionTask task, const Shared& shared) const {
    const int pack = threadIdx.x % kPacks;
    if (pack >= schedule_.packs) return;
    const auto of_squad = [&](int squad, int row) {
      const auto* packs = reinterpret_cast<const Partial::Values*>(shared.sums.values[squad][row]);
      return Partial{shared.denominators[squad][row], packs[pack]};
    };
#pragma unroll 1
    for (int row = threadIdx.x / kPacks; row < task.rows; row += kMostThreads / kPacks) {
      Partial partial = of_squad(0, row);
#pragma unroll
      for (int squad = 1; squad < Matrix::kKeySquads; ++squad) partial.Add(of_squad(squad, row));
      const Query& query = shared.queries[row];
      if (task.parts == 1) {
        partial.Finish<T>(params_, task.first_token + query.token, query.head, pack);
      } else {
        const int64_t index = task.first_partial + int64_t{query.token} * task.parts;
        partial.Store(schedule_, index * params_.heads + query.head, pack);
      }
    }
  }

  AttentionParams params_;
  Schedule schedule_;
  const int64_t* count_;
  const AttentionTask* tasks_;
  IndexFlag flag_;
  Divisor kv_heads_;
  Divisor group_;
  Divisor block_size_;
  RowFormat queries_;
  RowFormat keys_;
  RowFormat values_;
};

}  // namespace ferrule::gpu
