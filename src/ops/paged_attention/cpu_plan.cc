#include "ops/paged_attention/cpu_plan.h"

#include "backends/cpu/parallel.h"
#include "core/error.h"
#include "ops/paged_attention/host_lengths.h"

namespace ferrule::cpu {
namespace {

// About how many tasks a batch's keys are split into, if its sequences and heads give fewer.
constexpr int64_t kPartsWanted = 16;
// A shorter part would not repay setting up its rows and merging them.
constexpr int64_t kFewestKeysForFewRows = 256;
constexpr int64_t kFewestKeysForManyRows = 1024;
constexpr int64_t kKeysMultiple = 64;
// Heads that are neighbours in a page are read together, up to this many bytes of each token.
constexpr int64_t kBytesAtOnce = 16384;

// All of a sequence's work, which has at least one token.
AttentionTask ReadSequence(const AttentionParams& params, int64_t index) {
  const int64_t tokens = params.Start(index + 1) - params.Start(index);
  const int64_t length = params.lengths.At(index);
  const Sequence sequence = {index, params.Start(index), length - tokens, length,
                             params.heads / params.keys.heads};
  const Interval rows = {0, tokens * sequence.group};
  const Interval keys = sequence.KeysOf(params, rows);
  if (keys.size() > 0) {
    const int64_t end = CeilDiv(keys.end, params.block_size);
    for (int64_t page = keys.begin / params.block_size; page < end; ++page) {
      const int64_t block = params.block_table.At(index, page);
      if (block >= 0 && block < params.blocks) continue;
      Refuse(FERRULE_INVALID_INDEX, "block_table has ", block, " at [", index, ", ", page,
             "], expected one of the caches' ", params.blocks, " blocks");
    }
  }
  return {sequence, rows, {0, params.keys.heads}, keys};
}

int64_t KeysAtOnce(const AttentionTask& whole, int64_t batch_keys) {
  if (whole.rows.size() > kMostTaskRows) return AttentionParams::kMostTokens;
  const int64_t even = batch_keys / kPartsWanted;
  const int64_t most = whole.rows.size() <= kMostFewRows
                           ? std::max(even, kFewestKeysForFewRows)
                           : std::max(even * whole.heads.size(), kFewestKeysForManyRows);
  const int64_t keys = std::max<int64_t>(whole.keys.size(), 1);
  return RoundUp(CeilDiv(keys, CeilDiv(keys, most)), kKeysMultiple);
}

// For few rows: as many as are worth reading together, or fewer, to give every thread some.
int64_t HeadsAtOnce(const AttentionParams& params, int64_t parts, int64_t threads) {
  const int64_t heads = params.keys.heads;
  const int64_t most = std::clamp<int64_t>(
      kBytesAtOnce / (params.keys.dim * SizeOf(params.cache_dtype)), 1, kMostTaskHeads);
  const int64_t shares = parts >= 2 * threads || parts % threads == 0 ? 1 : threads;
  return CeilDiv(heads, std::max(CeilDiv(heads, most), shares));
}

}  // namespace

AttentionPlan::AttentionPlan(const Context& context, const AttentionParams& params) {
  CheckLengths(params);
  std::vector<AttentionTask> wholes;
  wholes.reserve(params.sequences);
  int64_t batch_keys = 0;
  for (int64_t index = 0; index < params.sequences; ++index) {
    if (params.Start(index + 1) == params.Start(index)) continue;
    const AttentionTask& whole = wholes.emplace_back(ReadSequence(params, index));
    batch_keys += whole.keys.size();
    const int64_t rows = std::min(whole.rows.size(), kMostTaskRows) + 4;
    cost += whole.heads.size() * (whole.keys.size() + 32) * rows * (params.keys.dim + 32) / 64;
  }
  int64_t batch_parts = 0;
  for (const AttentionTask& whole : wholes)
    batch_parts += CeilDiv(whole.keys.size(), KeysAtOnce(whole, batch_keys));
  const int64_t threads = Team::SizeFor(context, {.items = cost, .item_cost = 1});
  const int64_t few_rows_heads = HeadsAtOnce(params, batch_parts, threads);

  for (const AttentionTask& whole : wholes) {
    const bool few = whole.rows.size() <= kMostFewRows;
    const int64_t heads = few ? few_rows_heads : 1;
    const int64_t keys = KeysAtOnce(whole, batch_keys);
    for (int64_t head = 0; head < whole.heads.end; head += heads) {
      // The last rows see the most keys, so they go first.
      for (int64_t end = whole.rows.end; end > 0; end -= kMostTaskRows) {
        AttentionTask task = {whole.sequence, whole.rows.Within({end - kMostTaskRows, end}),
                              whole.heads.Within({head, head + heads})};
        const Interval seen = whole.sequence.KeysOf(params, task.rows);
        const int64_t rows = task.rows.size() * task.heads.size();
        int64_t& most_rows = task.rows.size() <= kMostFewRows ? most_few_rows : most_many_rows;
        most_rows = std::max(most_rows, rows);
        task.parts = std::max<int64_t>(CeilDiv(seen.size(), keys), 1);
        task.first_partial = partials;
        if (task.parts > 1) partials += task.parts * rows;
        for (; task.part < task.parts; ++task.part) {
          const int64_t first = seen.begin + task.part * keys;
          task.keys = seen.Within({first, first + keys});
          tasks.push_back(task);
        }
      }
    }
  }
}

}  // namespace ferrule::cpu
