// The three ways to attend on Ascend, fastest first.
#pragma once

#include <vector>

#include "ops/paged_attention/ascend_batch.h"

namespace ferrule::ascend {

// The vendor's fused operator on the caches themselves. It serves some of the leading pieces.
Pieces InPlacePieces(const AttentionParams& params, const AttentionTensors& tensors, Pieces pieces);
void AttendInPlace(const Batch& batch);

// The same operator, on a copy of the keys and values that are seen.
bool CanAttendGathered(const AttentionParams& params, Pieces pieces);
void AttendGathered(const Batch& batch);

// General operators, in f32. They hold all of a batch's scores, so pieces are cut and regrouped.
std::vector<std::vector<Piece>> ComposedBatches(const AttentionParams& params, Pieces pieces);
void AttendComposed(const Batch& batch);

}  // namespace ferrule::ascend
