// Cuts a batch into the tasks that threads take.
//
// For one KV head, a sequence's queries are rows: each token's group of heads in turn. A task is
// some of those rows, for some KV heads, over some keys. Where keys are split depends on the shapes
// and lengths alone. Only how KV heads are shared out, which changes no bit, depends on the
// threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/backend.h"
#include "ops/paged_attention/paged_attention.h"

namespace ferrule::cpu {

// Up to this many rows would leave most lanes of a panel idle, and take dot products instead.
inline constexpr int64_t kMostFewRows = 24;
inline constexpr int64_t kMostTaskRows = 256;
inline constexpr int64_t kMostTaskHeads = 32;

struct Interval {
  int64_t size() const { return end - begin; }
  Interval Within(Interval other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }

  int64_t begin;
  int64_t end;
};

struct Sequence {
  int64_t index;
  int64_t first_token;
  int64_t first_position;  // Of that token. Negative if there are more queries than keys.
  int64_t length;
  int64_t group;

  int64_t PositionOf(int64_t row) const { return first_position + row / group; }

  // The keys that any of the rows sees.
  Interval KeysOf(const AttentionParams& params, Interval rows) const {
    const int64_t first = params.FirstKey(PositionOf(rows.begin));
    return {first, std::max(first, params.EndKey(PositionOf(rows.end - 1), length))};
  }
};

struct AttentionTask {
  Sequence sequence;
  Interval rows;
  Interval heads;
  Interval keys;
  // Tasks that differ only in their keys are consecutive, and the last to finish merges them.
  int64_t part = 0;
  int64_t parts = 1;
  int64_t first_partial = 0;   // Of the first part. Each part has one for every head and row.
  int64_t finished_parts = 0;  // Counted in the first part.
};

struct AttentionPlan {
  // Refuses any length or block that is out of range.
  AttentionPlan(const Context& context, const AttentionParams& params);

  std::vector<AttentionTask> tasks;
  int64_t cost = 0;
  int64_t partials = 0;
  int64_t most_few_rows = 0;  // Over all of a task's heads.
  int64_t most_many_rows = 0;
};

}  // namespace ferrule::cpu
