// Cuts a batch into tasks on the device, so that one captured graph serves while lengths change.
//
// For one KV head, a sequence's queries are rows: each token's group of heads in turn. A task is a
// tile of those rows over some keys, and takes a block for each KV head. A sequence with more than
// its share of the batch's work has its keys split into parts, which are merged in order.
#pragma once

#include <cstdint>

#include "backends/gpu/runtime.h"
#include "ops/paged_attention/paged_attention.h"

namespace ferrule::gpu {

// A sequence goes to the kernel for few rows if one of its tiles holds them all.
enum TaskKind : uint8_t { kFewRows, kManyRows, kTaskKinds };

struct TileSize {
  int rows;
  int keys;
};

// Where a token's results lie until they are merged. With no parts it gets zeros.
struct SplitToken {
  int64_t token;
  int64_t first_partial;  // Each part has one, with an entry for every head.
  int64_t parts;
};

struct AttentionTask {
  int64_t sequence;
  int64_t first_row;
  int64_t first_token;    // The sequence's.
  int64_t first_partial;  // This part's, for that token.
  int32_t first_position;
  int32_t rows;
  int32_t first_key;
  int32_t end_key;
  int32_t parts;
};

// Softmax's denominator is sum * 2^largest.
struct Denominator {
  float largest;
  float sum;
};

// In device memory.
struct Schedule {
  static constexpr int kPackValues = 8;

  struct Counts {
    int64_t tasks[kTaskKinds];
    int64_t split_tokens;
  };

  Counts* counts;
  AttentionTask* tasks[kTaskKinds];
  SplitToken* split_tokens;
  Denominator* partial_denominators;
  float* partial_values;
  int64_t packs;  // Of each partial's values.
};

// What the shapes alone say of one kind of task.
struct TaskBounds {
  TileSize tile;
  int64_t tasks_wanted;  // To fill a GPU.
  int64_t fewest_keys;   // That repay a part's start and its merge.
  int64_t most_tasks;
  int64_t most_partials;
};

class AttentionPlan {
 public:
  // Launches the planning. It reports a bad length, and plans zeros for those tokens.
  AttentionPlan(const Context& context, const AttentionParams& params, TileSize few, TileSize many);

  const TaskBounds& bounds(TaskKind kind) const { return bounds_[kind]; }
  const Schedule& schedule() const { return schedule_; }

 private:
  // Returns the bytes that the schedule takes. `memory` may be null.
  int64_t LayOut(const AttentionParams& params, std::byte* memory);

  TaskBounds bounds_[kTaskKinds];
  Schedule schedule_;
  Scratch scratch_;
};

}  // namespace ferrule::gpu
