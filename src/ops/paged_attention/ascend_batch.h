// What every route of attention on Ascend starts from. The host has the lengths, so it works out
// which entries of the block table are read, and where each row goes. Only the device has the
// table.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/ascend/plan.h"
#include "ops/paged_attention/paged_attention.h"

namespace ferrule::ascend {

// Consecutive queries of one sequence, and the keys that they see. Each sees a key, or none does.
struct Piece {
  // Keys, counted from the piece's first.
  struct Seen {
    int64_t first;
    int64_t end;
  };

  // `start` is where its queries are in the call's.
  Piece(const AttentionParams& params, int64_t index, int64_t start, int64_t count);

  // What its query of this number sees. One that sees nothing is given a row to look at.
  Seen SeenBy(const AttentionParams& params, int64_t query) const;

  int64_t sequence;
  int64_t length;
  int64_t first_token;
  int64_t tokens;
  int64_t position;  // Of its first query.
  int64_t first_key;
  int64_t keys;
};
using Pieces = std::span<const Piece>;

// The call's tensors.
struct AttentionTensors {
  explicit AttentionTensors(const AttentionParams& params);

  // With only these queries.
  AttentionTensors OfTokens(int64_t first, int64_t count) const;

  Tensor query;
  Tensor out;
  std::optional<Tensor> lse;
  Tensor keys;
  Tensor values;
  Tensor table;
  std::optional<Tensor> slopes;
};

// Dense [tokens, heads, dim] and [tokens, heads].
struct Attended {
  Tensor out;
  std::optional<Tensor> lse;
};

// Pieces that follow each other and are launched together. At least one must see a key.
class Batch {
 public:
  // Each piece's keys and values in turn, as dense [rows, heads, dim]. fp8 becomes f32.
  struct Gathered {
    Tensor keys;
    Tensor values;
    // True where a query sees a value that is not finite: [tokens, heads, 1, dim].
    std::optional<Tensor> spoiled;
  };

  // Checks the table's entries, on the device.
  Batch(Plan& plan, const AttentionParams& params, AttentionTensors tensors, Pieces pieces);

  // [pieces, most pages], from each piece's first page. Every one is a block of the caches.
  const Tensor& blocks() const { return blocks_; }

  // `rows` has how many each piece is given. Its last key fills those that it has no key for. If
  // `masked`, values that are not finite become 0, since a weight of 0 would not hide them.
  Gathered Gather(const std::vector<int64_t>& rows, bool masked) const;

  // Writes the results, with NaN where they are spoiled, and blanks those of skipped pieces.
  void Finish(const Attended& results, const std::optional<Tensor>& spoiled) const;

  Plan& plan;
  const AttentionParams& params;
  const Pieces pieces;
  const AttentionTensors tensors;  // Of the batch's own tokens.

 private:
  Tensor Slots(const std::vector<int64_t>& rows) const;
  Tensor ClearSpoiled(const Tensor& values, const std::vector<int64_t>& rows) const;

  Tensor blocks_;
  Tensor skipped_;  // For each piece: it sees no key, or has a bad block.
};

}  // namespace ferrule::ascend
