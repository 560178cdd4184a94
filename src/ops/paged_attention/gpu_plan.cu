#include "ops/paged_attention/gpu_plan.h"

#include <algorithm>

#include "backends/gpu/index_flag.h"
#include "backends/gpu/scan.h"

namespace ferrule::gpu {
namespace {

TaskBounds BoundsOf(const AttentionParams& params, TaskKind kind, TileSize tile, int few_rows) {
  const int64_t group = params.heads / params.keys.heads;
  const int64_t rows = params.tokens * group;
  const bool one_token_each = params.starts.data == nullptr;
  int64_t tiles = 0;
  if (kind == kFewRows && group <= few_rows) tiles = std::min(params.sequences, params.tokens);
  if (kind == kManyRows && (one_token_each ? group : rows) > few_rows)
    tiles = rows / tile.rows + std::min(params.sequences, rows / few_rows);

  // Few rows wait for memory, so several waves of short tasks keep the last from mattering.
  const auto wanted = CeilDiv<int64_t>(kind == kFewRows ? 2048 : 256, params.keys.heads);
  const int64_t fewest_keys = kind == kFewRows ? 128 : 512;
  const int64_t parts = std::max<int64_t>(params.MostLength() / fewest_keys, 1);
  const int64_t split_tokens = one_token_each ? wanted : CeilDiv(wanted * tile.rows, group);
  return {tile, wanted, fewest_keys, std::min(tiles + wanted, tiles * parts),
          tiles == 0 || parts == 1 ? 0 : std::min(params.tokens * parts, split_tokens)};
}

// One block. Each thread reads a sequence, and then all share the writing of what those need.
struct Planner : KernelDefaults {
  // What is counted: each kind of task, and these.
  enum Line : uint8_t { kSplitTokens = kTaskKinds, kPartials, kLines };
  using Counting = Scan<int64_t, kLines>;
  using Lines = Counting::Lines;

  struct Sequence {
    int64_t first_token;
    int64_t tokens;
    int64_t length;
    int64_t keys;  // That any of its queries sees.
    int64_t tiles;
    int64_t parts;
    bool few;
  };

  struct Shared {
    Lines of_warp[kMostThreads / kLanes];
    Sequence sequences[kMostThreads];
    Lines before[kMostThreads];
  };

  __device__ void operator()(int64_t /*block*/, Shared& shared) const {
    constexpr int kBadStarts = kTaskKinds;
    Lines own = {};
    for (int64_t index = threadIdx.x; index <= params.sequences; index += kMostThreads) {
      if (!StartsAreInOrder(index)) {
        own[kBadStarts] = 1;
        continue;
      }
      const Sequence sequence = Read(index);
      own[kFewRows] += sequence.few ? sequence.keys : 0;
      own[kManyRows] += sequence.few ? 0 : sequence.tiles * sequence.keys;
    }
    const Lines work = Counting::OfBlock(own, kMostThreads, shared.of_warp).total;

    Lines planned = {};
    for (int64_t first = 0; first <= params.sequences; first += kMostThreads) {
      __syncthreads();
      const int64_t index = first + threadIdx.x;
      Sequence sequence = {};
      if (work[kBadStarts] == 0 && index <= params.sequences) sequence = Read(index);
      if (work[kBadStarts] != 0 && index == 0) sequence.tokens = params.tokens;
      const Lines needs = Split(sequence, work);
      Counting scan = Counting::OfBlock(needs, kMostThreads, shared.of_warp);
      scan.before += planned;
      shared.sequences[threadIdx.x] = sequence;
      shared.before[threadIdx.x] = scan.before;
      __syncthreads();
#pragma unroll
      for (int line = 0; line < kPartials; ++line) {
        for (int64_t item = threadIdx.x; item < scan.total[line]; item += kMostThreads)
          Write(shared, first, line, planned[line] + item);
      }
      planned += scan.total;
    }
    if (threadIdx.x == 0)
      *schedule.counts = {{planned[kFewRows], planned[kManyRows]}, planned[kSplitTokens]};
  }

  // The tokens after the last sequence count as one more, with no keys.
  FERRULE_DEVICE int64_t End(int64_t index) const {
    return index == params.sequences ? params.tokens : params.Start(index + 1);
  }

  FERRULE_DEVICE bool StartsAreInOrder(int64_t index) const {
    const int64_t start = params.Start(index);
    const int64_t end = End(index);
    const bool start_fits = start >= 0 && start <= (index == 0 ? 0 : params.tokens);
    if (start_fits && end >= start && end <= params.tokens) return true;
    flag.Raise(IndexFlag::kStart, start_fits ? end : start);
    return false;
  }

  FERRULE_DEVICE Sequence Read(int64_t index) const {
    Sequence sequence = {params.Start(index), End(index) - params.Start(index)};
    if (index == params.sequences) return sequence;
    const int64_t length = params.lengths.At(index);
    if (sequence.tokens == 0) return sequence;
    if (length < 0 || length > most_length) {
      flag.Raise(IndexFlag::kLength, length);
      return sequence;
    }
    sequence.length = length;
    sequence.keys = length - params.FirstKey(length - sequence.tokens);
    sequence.few = sequence.tokens * group <= few.tile.rows;
    sequence.tiles = sequence.few ? 1 : CeilDiv<int64_t>(sequence.tokens * group, many.tile.rows);
    return sequence;
  }

  // Decides its parts. They round down, so split sequences have no more tasks than are wanted.
  FERRULE_DEVICE Lines Split(Sequence& sequence, const Lines& work) const {
    const auto parts = [&](const TaskBounds& bounds, int64_t all_keys) {
      const int64_t each = Max(CeilDiv(all_keys, bounds.tasks_wanted), bounds.fewest_keys);
      return Max<int64_t>(sequence.keys / each, 1);
    };
    if (sequence.keys > 0)
      sequence.parts = sequence.few ? parts(few, work[kFewRows]) : parts(many, work[kManyRows]);
    const int64_t tasks = sequence.tiles * sequence.parts;
    const int64_t split_tokens = sequence.parts == 1 ? 0 : sequence.tokens;
    return {{sequence.few ? tasks : 0, sequence.few ? 0 : tasks, split_tokens,
             split_tokens * sequence.parts}};
  }

  FERRULE_DEVICE void Write(const Shared& shared, int64_t first_sequence, int line,
                            int64_t item) const {
    int owner = 0;
#pragma unroll
    for (int step = kMostThreads / 2; step > 0; step /= 2) {
      if (shared.before[owner + step][line] <= item) owner += step;
    }
    const Sequence& sequence = shared.sequences[owner];
    const int64_t own = item - shared.before[owner][line];
    const int64_t first_partial = shared.before[owner][kPartials];
    if (line == kSplitTokens) {
      schedule.split_tokens[item] = {sequence.first_token + own,
                                     first_partial + own * sequence.parts, sequence.parts};
    } else {
      const TileSize tile = line == kFewRows ? few.tile : many.tile;
      schedule.tasks[line][item] =
          TaskOf(first_sequence + owner, sequence, tile, own, first_partial);
    }
  }

  // The last rows see the most keys, so they go first.
  FERRULE_DEVICE AttentionTask TaskOf(int64_t index, const Sequence& sequence, TileSize tile,
                                      int64_t number, int64_t first_partial) const {
    const int64_t part = number % sequence.parts;
    const int64_t end_row = sequence.tokens * group - number / sequence.parts * tile.rows;
    const auto first_row = Max<int64_t>(end_row - tile.rows, 0);
    const int64_t position = sequence.length - sequence.tokens;
    const int64_t first = params.FirstKey(position + first_row / group);
    const int64_t end =
        Max(params.EndKey(position + (end_row - 1) / group, sequence.length), first);
    const auto steps = CeilDiv<int64_t>(end - first, tile.keys);
    const auto start_of = [&](int64_t which) {
      return static_cast<int32_t>(Min(first + steps * which / sequence.parts * tile.keys, end));
    };
    return {index,
            first_row,
            sequence.first_token,
            first_partial + part,
            static_cast<int32_t>(position),
            static_cast<int32_t>(end_row - first_row),
            start_of(part),
            start_of(part + 1),
            static_cast<int32_t>(sequence.parts)};
  }

  AttentionParams params;
  int64_t group;
  int64_t most_length;
  TaskBounds few;
  TaskBounds many;
  Schedule schedule;
  IndexFlag flag;
};

}  // namespace

AttentionPlan::AttentionPlan(const Context& context, const AttentionParams& params, TileSize few,
                             TileSize many)
    : bounds_{BoundsOf(params, kFewRows, few, few.rows),
              BoundsOf(params, kManyRows, many, few.rows)},
      scratch_(context, LayOut(params, nullptr)) {
  LayOut(params, scratch_.As<std::byte>());
  Launch(context, {1, Planner::kMostThreads},
         Planner{{},
                 params,
                 params.heads / params.keys.heads,
                 params.MostLength(),
                 bounds_[kFewRows],
                 bounds_[kManyRows],
                 schedule_,
                 IndexFlag(context)});
}

int64_t AttentionPlan::LayOut(const AttentionParams& params, std::byte* memory) {
  int64_t bytes = 0;
  const auto place = [&](auto*& array, int64_t count) {
    using Element = std::remove_reference_t<decltype(*array)>;
    array = memory == nullptr ? nullptr : reinterpret_cast<Element*>(memory + bytes);
    bytes += RoundUp<int64_t>(count * sizeof(Element), 64);
  };
  const int64_t partials =
      (bounds_[kFewRows].most_partials + bounds_[kManyRows].most_partials) * params.heads;
  schedule_.packs = CeilDiv<int64_t>(params.values.dim, Schedule::kPackValues);
  place(schedule_.counts, 1);
  for (const TaskKind kind : {kFewRows, kManyRows})
    place(schedule_.tasks[kind], bounds_[kind].most_tasks);
  place(schedule_.split_tokens, params.tokens);
  place(schedule_.partial_denominators, partials);
  place(schedule_.partial_values, partials * schedule_.packs * Schedule::kPackValues);
  return bytes;
}

}  // namespace ferrule::gpu
