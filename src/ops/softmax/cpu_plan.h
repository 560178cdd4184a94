// How the CPU cuts up a softmax. A block is some neighbouring rows, a segment is a stretch of the
// softmax axis, and a tile is one segment of one block.
//
// Each segment has its own maximum and sum, merged in order. So the input is read from memory once,
// and since segments do not depend on the threads, neither do the result's bits.
//
// Kernels see a tile as lines that are dense in memory. Usually a line is a row, and vectors run
// along it. If the axis is not the innermost, or rows are very short, a line holds one
// element of each row, and vectors run across the rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/copy.h"
#include "backends/cpu/row_blocks.h"
#include "backends/cpu/scratch.h"
#include "ops/softmax/softmax.h"

namespace ferrule::cpu {

using RowBlock = RowBlocks<SoftmaxParams::kRoles>::Block;

// What an inner loop is compiled for.
enum class Variant : uint8_t { kPlain, kCausal, kDropout, kLogarithm };

struct TileShape {
  int64_t lines;
  int64_t width;
};

// The most exponentials that are kept until their sum is known. Past that they are computed twice.
inline constexpr int64_t kMostKeptElements = int64_t{1} << 20;

// Fewer elements than this do not repay the reductions of a row, or the setting up of a line.
inline constexpr int64_t kShortRow = 20;

// If the innermost outer axis is so short that tiles would be tiny, blocks do better to run along
// the longest one, whatever its stride. Returns that axis, or 0.
inline int BetterInnerAxis(const SoftmaxParams& params) {
  const auto& rows = params.rows;
  const int64_t run = rows.inner().length;
  if (!params.plain || rows.rank == 1 || run >= kShortRow || run * params.length >= 512) return 0;
  const auto* longest = std::ranges::max_element(rows.axes, rows.axes + rows.rank, {},
                                                 [](const auto& axis) { return axis.length; });
  return static_cast<int>(longest - rows.axes);
}

class SoftmaxPlan {
 public:
  using Role = SoftmaxParams::Role;
  using enum SoftmaxParams::Role;

  SoftmaxPlan(const SoftmaxParams& softmax, int64_t lanes)
      : params(softmax),
        across(RunsAcross()),
        segment_length(SegmentLength()),
        segments(segment_length == params.length ? 1 : CeilDiv(params.length, segment_length)),
        blocks(params.rows, across ? RowsAcross() : RowsAlong(lanes)),
        full_tile(across ? TileShape{segment_length, blocks.most_rows()}
                         : TileShape{blocks.most_rows(), segment_length}),
        pitch(RoundUp(full_tile.width, lanes)),
        padded_rows(blocks.most_rows() == 1 && !across ? 1 : RoundUp(blocks.most_rows(), lanes)) {
    for (int role = 0; role < kRoles; ++role) {
      const Matrix rows = RowsOf(static_cast<Role>(role));
      lines_[role] = {rows.data, rows.dtype, across ? rows.stride : rows.row_stride,
                      across ? rows.row_stride : rows.stride};
    }
  }

  TileShape Shape(const RowBlock& block, int64_t segment) const {
    const int64_t length = std::min(segment_length, params.length - segment * segment_length);
    if (block.rows == 0) return {0, 0};
    return across ? TileShape{length, block.rows} : TileShape{block.rows, length};
  }

  // How many of a line's elements take part in a causal softmax.
  int64_t VisibleWidth(const RowBlock& block, int64_t segment, int64_t line) const {
    if (line >= block.rows) return 0;
    const int64_t visible = params.VisibleColumns((block.first_row + line) % params.queries);
    return std::clamp<int64_t>(visible - segment * segment_length, 0, Shape(block, segment).width);
  }

  // Whether a causal softmax takes whole rows, with -inf for what is hidden. Longer rows repay
  // being run one by one, to skip that part.
  bool masks_hidden() const { return params.queries != 0 && params.length <= 128; }
  bool skips_hidden() const { return params.queries != 0 && !masks_hidden(); }

  bool Has(Role role) const { return params.operands[role].data != nullptr; }

  // As lines.
  const Matrix& Operand(Role role) const { return lines_[role]; }

  [[gnu::always_inline]] Matrix Tile(Role role, const RowBlock& block, int64_t segment) const {
    const Matrix& lines = lines_[role];
    const int64_t start = segment * segment_length * params.operands[role].stride;
    return {lines.data + (block.offsets[role] + start) * SizeOf(lines.dtype), lines.dtype,
            lines.row_stride, lines.stride};
  }

  // In the units of Job::item_cost.
  int64_t tile_cost() const { return tile_elements() * (params.dropout.active ? 2 : 1); }
  int64_t tile_elements() const { return full_tile.lines * pitch; }

  const SoftmaxParams& params;
  bool across;
  int64_t segment_length;
  int64_t segments;
  RowBlocks<kRoles> blocks;
  TileShape full_tile;
  int64_t pitch;        // Between the lines of a tile in scratch.
  int64_t padded_rows;  // Between one segment's maxima, sums or factors and the next one's.

 private:
  // Small enough to stay near the first-level cache, and large enough to repay setting it up.
  static constexpr int64_t kTileElements = 4096;
  static constexpr int64_t kLongestLine = 2048;
  static constexpr int64_t kLineMultiple = 32;
  // Past this, the maxima and sums of so many short segments would take megabytes.
  static constexpr int64_t kLongestAcross = int64_t{1} << 17;
  // Lines narrower than this waste memory bandwidth.
  static constexpr int64_t kWideLine = 256;
  // Across rows a segment is summed term by term. With more, f32 results would lose accuracy.
  static constexpr int64_t kTermsInF32 = 16;

  // The part length that cuts `total` evenly into as few parts as `most` allows.
  static int64_t EvenShare(int64_t total, int64_t most, int64_t multiple) {
    return RoundUp(CeilDiv(total, CeilDiv(total, most)), multiple);
  }

  Matrix RowsOf(Role role) const {
    return RowOf(params.operands[role], 0, params.rows.inner().strides[role]);
  }

  bool RunsAcross() const {
    const int64_t run = params.rows.inner().length;
    if (params.queries != 0) return false;
    const bool is_short = params.length < (params.dropout.active ? kTermsInF32 + 1 : kShortRow);
    if (is_short && run >= kShortRow) return true;
    return params.plain && params.length <= kLongestAcross && run >= kLineMultiple &&
           RowsOf(kInput).is_transposed() && !RowsOf(kOut).has_dense_rows();
  }

  int64_t SegmentLength() const {
    const int64_t most_terms = (SizeOf(RowsOf(kOut).dtype) > 2 ? 1 : 2) * kTermsInF32;
    const int64_t longest = across ? most_terms : kLongestLine;
    if (params.length <= longest) return params.length;
    return EvenShare(params.length, longest, across ? 1 : kLineMultiple);
  }

  int64_t RowsAcross() const {
    const int64_t run = params.rows.inner().length;
    const int64_t wanted = std::max(kTileElements / segment_length, kWideLine);
    const int64_t kept = std::max(kMostKeptElements / params.length, kLineMultiple);
    return EvenShare(run, std::min(wanted, kept) / kLineMultiple * kLineMultiple, kLineMultiple);
  }

  int64_t RowsAlong(int64_t lanes) const {
    if (params.rows.count == 1) return 1;
    int64_t rows = std::max<int64_t>(kTileElements / RoundUp(segment_length, lanes), 1);
    for (const Role role : {kInput, kMask, kBias, kOut}) {
      // With fewer, a transposed operand would be fetched for part of each cache line.
      const Matrix matrix = RowsOf(role);
      if (matrix.is_transposed()) rows = std::max(rows, kCacheLine / SizeOf(matrix.dtype));
    }
    return rows;
  }

  Matrix lines_[kRoles];
};

}  // namespace ferrule::cpu
