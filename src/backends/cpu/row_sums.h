// Visits rows a tile at a time, and sums what each gives into the gradient of a broadcast operand.
//
// A job is some kept rows and a chunk of the summed ones or, for few long rows, a segment of the
// columns. Chunks depend on the shape alone and merge in order, so the threads never change a bit.
// A few terms at a time are summed in the kernel's own precision, and those sums in double.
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

// Rounds padded rows of f32 or f64 to any floating type and stride.
void StoreRounded(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns);

// Some columns of evenly spaced rows. The arrays have an entry for each operand.
struct RowTile {
  Matrix Of(const Operand& operand, int role) const {
    return RowOf(operand, offsets[role] + begin * operand.stride, row_strides[role]);
  }

  int64_t rows;
  int64_t begin;
  int64_t length;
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
  RowSums(const Sums& sums, Targets targets, int leader, int64_t most_rows, int64_t most_columns)
      : targets_(targets),
        sums_(sums),
        runs_along_sum_(sums.summed.count > 1 &&
                        (sums.kept.count == 1 || std::abs(sums.summed.inner().strides[leader]) <
                                                     std::abs(sums.kept.inner().strides[leader]))),
        kept_(sums.kept, runs_along_sum_ ? 1 : most_rows),
        summed_(sums.summed, runs_along_sum_ ? std::min(most_rows, kTermsInLane) : 1),
        columns_(std::min(sums.length, most_columns)),
        segments_(columns_ == sums.length ? 1 : CeilDiv(sums.length, columns_)),
        chunks_(ChunkCount()),
        width_(RoundUp(columns_, kSumsMultiple)),
        pitch_(std::ssize(targets) * width_),
        size_(kept_.most_rows() * pitch_) {}

  int64_t most_rows() const { return kept_.most_rows() * summed_.most_rows(); }
  int64_t segments() const { return segments_; }

  // Adds its own needs to each worker's scratch. A tile's row costs `row_cost`.
  Job Plan(ScratchLayout& scratch, int64_t row_cost) {
    recent_ = scratch.Add<Lane>(size_);
    totals_ = scratch.Add<double>(SumsOnce() ? 0 : size_);
    const int64_t jobs = kept_.count() * chunks_ * segments_;
    return {.items = jobs,
            .item_cost = CeilDiv(summed_.count(), chunks_) * most_rows() * row_cost,
            .worker_bytes = scratch.bytes(),
            .shared_bytes = chunks_ > 1 ? jobs * size_ * int64_t{sizeof(double)} : 0};
  }

  // Calls visit(tile), and sums nothing.
  template <class Visit>
  [[gnu::always_inline]] void ForEachTile(int64_t job, const Visit& visit) const {
    ForEachTile(PartOf(job), visit);
  }

  // In `visit(tile, sums, pitch)` a row adds to the lanes at sums + row * pitch: the tile's length
  // of them, padded, for each target. `sums` is null if nothing is summed. Merge must follow.
  template <class Visit>
  [[gnu::always_inline]] void RunJob(int64_t job, const Team& team, std::byte* scratch,
                                     const Visit& visit) const {
    const Part part = PartOf(job);
    const int64_t size = part.kept.rows * pitch_;
    Lane* recent = recent_.In(scratch);
    double* totals = chunks_ == 1 ? totals_.In(scratch) : ChunkTotals(team, job);
    std::fill_n(recent, size, 0);
    if (!SumsOnce()) std::fill_n(totals, size, 0);
    int64_t terms = 0;
    ForEachTile(part, [&](const RowTile& tile) {
      if (terms >= kTermsInLane) Flush(recent, totals, size);
      terms = (terms >= kTermsInLane ? 0 : terms) + (runs_along_sum_ ? tile.rows : 1);
      visit(tile, size > 0 ? recent : nullptr, runs_along_sum_ ? 0 : pitch_);
    });
    if (size == 0) return;
    if (SumsOnce()) return Store(part, recent);
    Flush(recent, totals, size);
    if (chunks_ == 1) Store(part, totals);
  }

  void Merge(const Team& team) const {
    if (chunks_ == 1) return;
    for (int64_t job = 0; job < kept_.count() * chunks_; job += chunks_) {
      const Part part = PartOf(job);
      double* totals = ChunkTotals(team, job);
      for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
        Flush(totals + chunk * size_, totals, part.kept.rows * pitch_);
      }
      Store(part, totals);
    }
  }

 private:
  static constexpr int64_t kJobsWanted = 32;
  static constexpr int64_t kTermsInLane = 32;

  struct Part {
    RowBlocks<Sums::kOffsets>::Block kept;
    int64_t chunk;
    int64_t begin;  // These two in columns.
    int64_t length;
  };

  [[gnu::always_inline]] Part PartOf(int64_t job) const {
    const int64_t parts = chunks_ * segments_;  // One of the two is 1.
    const int64_t begin = segments_ == 1 ? 0 : job % segments_ * columns_;
    return {kept_[parts == 1 ? job : job / parts], chunks_ == 1 ? 0 : job % chunks_, begin,
            std::min(columns_, sums_.length - begin)};
  }

  template <class Visit>
  [[gnu::always_inline]] void ForEachTile(const Part& part, const Visit& visit) const {
    const int64_t end = summed_.count() * (part.chunk + 1) / chunks_;
    for (int64_t index = summed_.count() * part.chunk / chunks_; index < end; ++index) {
      const auto summed = summed_[index];
      int64_t offsets[Sums::kOffsets];
      int64_t ahead[Sums::kOffsets];
      for (int i = 0; i < Sums::kOffsets; ++i) {
        offsets[i] = part.kept.offsets[i] + summed.offsets[i];
        ahead[i] = segments_ > 1 ? columns_ : part.kept.rows * sums_.kept.inner().strides[i];
        if (summed_.count() > 1) ahead[i] = summed.rows * sums_.summed.inner().strides[i];
      }
      const auto& run = (runs_along_sum_ ? sums_.summed : sums_.kept).inner();
      visit(RowTile{part.kept.rows * summed.rows, part.begin, part.length, offsets, run.strides,
                    ahead});
    }
  }

  bool SumsOnce() const { return chunks_ == 1 && sums_.summed.count <= kTermsInLane; }

  // A power of two, which most thread counts share evenly. Merging one costs about as much as a few
  // rows do, so only the first few may be short.
  int64_t ChunkCount() const {
    if (segments_ > 1) return 1;
    const int64_t rows = sums_.summed.count;
    const int64_t worthwhile = std::max(rows / (2 * kTermsInLane), std::min<int64_t>(rows / 16, 2));
    const int64_t most = std::min({kJobsWanted / kept_.count(), summed_.count(), worthwhile});
    return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
  }

  double* ChunkTotals(const Team& team, int64_t job) const {
    return reinterpret_cast<double*>(team.shared_scratch()) + job * size_;
  }

  template <class Number>
  void Store(const Part& part, Number* totals) const {
    for (const Sums* target : targets_) {
      if (target->data != nullptr) {
        const Matrix rows = RowOf(target->operand(), part.kept.offsets[Sums::kTarget],
                                  sums_.kept.inner().strides[Sums::kTarget]);
        const DType dtype = sizeof(Number) == sizeof(float) ? FERRULE_F32 : FERRULE_F64;
        StoreRounded({reinterpret_cast<std::byte*>(totals), dtype, pitch_, 1},
                     rows.At(0, part.begin), part.kept.rows, part.length);
      }
      totals += width_;
    }
  }

  Targets targets_;
  const Sums& sums_;
  bool runs_along_sum_;
  RowBlocks<Sums::kOffsets> kept_;
  RowBlocks<Sums::kOffsets> summed_;
  int64_t columns_;
  int64_t segments_;
  int64_t chunks_;
  int64_t width_;
  int64_t pitch_;
  int64_t size_;
  ScratchLayout::Array<Lane> recent_;
  ScratchLayout::Array<double> totals_;
};

}  // namespace ferrule::cpu
