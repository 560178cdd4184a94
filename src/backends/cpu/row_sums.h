// Visits rows a tile at a time, and sums what each gives into the gradient of a broadcast operand.
//
// A job is some kept rows and a chunk of the summed ones. Chunks depend on the shape alone and
// merge in order, so the threads never change a bit. A few terms at a time are summed in the
// kernel's own precision, and those sums in double.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <span>

#include "backends/cpu/copy.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/row_blocks.h"
#include "core/summed_rows.h"

namespace ferrule::cpu {

// A row of sums is padded to this many: two of the widest vectors.
inline constexpr int64_t kSumsMultiple = 32;

// Adds `recent` to `totals`, and zeroes it. Both are padded.
void Flush(float* recent, double* totals, int64_t count);
void Flush(double* recent, double* totals, int64_t count);

// Rounds `count` doubles to a row of any floating type and stride.
void StoreRounded(const double* values, int64_t count, const Matrix& row);

// Evenly spaced rows. The arrays have an entry for each operand.
struct RowTile {
  Matrix Of(const Operand* operands, int role) const {
    return RowOf(operands[role], offsets[role], row_strides[role]);
  }

  int64_t rows;
  const int64_t* offsets;
  const int64_t* row_strides;
  const int64_t* ahead;  // How far on the next tile probably lies, for prefetching.
};

template <int kOperands, class Lane>
class RowSums {
 public:
  using Sums = SummedRows<kOperands>;

  using Targets = std::span<const Sums* const>;

  // `sums` gives the rows, which every target shares. With no target, nothing is summed. `leader`
  // is the operand whose memory order the tiles follow.
  RowSums(const Sums& sums, Targets targets, int leader, int64_t most_rows)
      : targets_(targets),
        sums_(sums),
        runs_along_sum_(sums.summed.count > 1 &&
                        (sums.kept.count == 1 || std::abs(sums.summed.inner().strides[leader]) <
                                                     std::abs(sums.kept.inner().strides[leader]))),
        kept_(sums.kept, runs_along_sum_ ? 1 : most_rows),
        summed_(sums.summed, runs_along_sum_ ? std::min(most_rows, kTermsInLane) : 1),
        chunks_(ChunkCount()),
        width_(RoundUp(sums.length, kSumsMultiple)),
        pitch_(std::ssize(targets) * width_),
        size_(kept_.most_rows() * pitch_) {}

  int64_t most_rows() const { return kept_.most_rows() * summed_.most_rows(); }

  // Adds its own needs to each worker's scratch. A row costs `row_cost`.
  Job Plan(ScratchLayout& scratch, int64_t row_cost) {
    recent_ = scratch.Add<Lane>(size_);
    totals_ = scratch.Add<double>(size_);
    const int64_t jobs = kept_.count() * chunks_;
    return {.items = jobs,
            .item_cost = CeilDiv(summed_.count(), chunks_) * most_rows() * row_cost,
            .worker_bytes = scratch.bytes(),
            .shared_bytes = chunks_ > 1 ? jobs * size_ * int64_t{sizeof(double)} : 0};
  }

  // In `visit(tile, sums, pitch)` a row adds to the lanes at sums + row * pitch: `length` of them,
  // padded, for each target. `sums` is null if nothing is summed. Merge must
  // follow.
  template <class Visit>
  [[gnu::always_inline]] void RunJob(int64_t job, const Team& team, std::byte* scratch,
                                     const Visit& visit) const {
    const auto kept = kept_[chunks_ == 1 ? job : job / chunks_];
    const int64_t chunk = chunks_ == 1 ? 0 : job % chunks_;
    const int64_t size = kept.rows * pitch_;
    Lane* recent = recent_.In(scratch);
    double* totals = chunks_ == 1 ? totals_.In(scratch) : ChunkTotals(team, job);
    std::fill_n(recent, size, 0);
    std::fill_n(totals, size, 0);

    const int64_t end = summed_.count() * (chunk + 1) / chunks_;
    int64_t terms = 0;
    for (int64_t index = summed_.count() * chunk / chunks_; index < end; ++index) {
      const auto summed = summed_[index];
      int64_t offsets[Sums::kOffsets];
      int64_t ahead[Sums::kOffsets];
      for (int i = 0; i < Sums::kOffsets; ++i) {
        offsets[i] = kept.offsets[i] + summed.offsets[i];
        ahead[i] = summed_.count() > 1 ? summed.rows * sums_.summed.inner().strides[i]
                                       : kept.rows * sums_.kept.inner().strides[i];
      }
      const auto& run = (runs_along_sum_ ? sums_.summed : sums_.kept).inner();
      visit(RowTile{kept.rows * summed.rows, offsets, run.strides, ahead},
            size > 0 ? recent : nullptr, runs_along_sum_ ? 0 : pitch_);
      terms += summed.rows;
      if (terms < kTermsInLane && index + 1 < end) continue;
      Flush(recent, totals, size);
      terms = 0;
    }
    if (chunks_ == 1 && size > 0) Store(kept, totals);
  }

  void Merge(const Team& team) const {
    if (chunks_ == 1) return;
    for (int64_t block = 0; block < kept_.count(); ++block) {
      const auto kept = kept_[block];
      double* totals = ChunkTotals(team, block * chunks_);
      for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
        Flush(totals + chunk * size_, totals, kept.rows * pitch_);
      }
      Store(kept, totals);
    }
  }

 private:
  static constexpr int64_t kJobsWanted = 32;
  static constexpr int64_t kTermsInLane = 32;

  // A power of two, which most thread counts share evenly.
  int64_t ChunkCount() const {
    const int64_t most = std::min(
        {kJobsWanted / kept_.count(), summed_.count(), sums_.summed.count / (2 * kTermsInLane)});
    return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
  }

  double* ChunkTotals(const Team& team, int64_t job) const {
    return reinterpret_cast<double*>(team.shared_scratch()) + job * size_;
  }

  void Store(const RowBlocks<Sums::kOffsets>::Block& kept, const double* totals) const {
    for (const Sums* target : targets_) {
      if (target->data != nullptr) {
        const Matrix rows = {target->data + kept.offsets[Sums::kTarget] * SizeOf(target->dtype),
                             target->dtype, sums_.kept.inner().strides[Sums::kTarget],
                             target->stride};
        for (int64_t row = 0; row < kept.rows; ++row)
          StoreRounded(totals + row * pitch_, sums_.length, rows.At(row, 0));
      }
      totals += width_;
    }
  }

  Targets targets_;
  const Sums& sums_;
  bool runs_along_sum_;
  RowBlocks<Sums::kOffsets> kept_;
  RowBlocks<Sums::kOffsets> summed_;
  int64_t chunks_;
  int64_t width_;
  int64_t pitch_;
  int64_t size_;
  ScratchLayout::Array<Lane> recent_;
  ScratchLayout::Array<double> totals_;
};

}  // namespace ferrule::cpu
