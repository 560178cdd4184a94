// The operators that choose and order elements.
#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include "executor.h"

using namespace acl_double;

ACL_DOUBLE_DEFINE(IndexSelect, In x, int64_t axis, In index, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor table = given.Input(x);
    const aclTensor rows = given.Input(index);
    const aclTensor result = given.Output(out);
    Require(table.rank() > 0 && axis == 0, "the double only selects along the first axis");
    Require(rows.Is(kIndices) && rows.rank() == 1 && rows.IsDense(),
            "index must be a dense vector");
    Shape shape = table.shape;
    shape[0] = rows.count();
    Require(result.dtype == table.dtype && result.IsDense() && result.shape == shape,
            "out must be dense, with a row for each index");
    return [=] {
      aclTensor row = table.Bits();
      row.shape[0] = 1;
      std::vector<int64_t> chosen;
      for (const int64_t number : rows.Read<int64_t>()) {
        Require(0 <= number && number < table.shape[0], "an index strays past the table");
        row.data = table.data + number * table.strides[0] * SizeOf(table.dtype);
        std::ranges::copy(row.Read<int64_t>(), std::back_inserter(chosen));
      }
      result.Bits().Write(chosen);
    };
  });
}

ACL_DOUBLE_DEFINE(Gather, In x, int64_t axis, In index, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor table = given.Input(x);
    const aclTensor columns = given.Input(index);
    const aclTensor result = given.Output(out);
    Require(
        axis == 1 && table.rank() == 2 && columns.rank() == 2 && columns.shape[0] == table.shape[0],
        "the double only gathers along each row of a matrix");
    Require(columns.Is(kIndices) && result.dtype == table.dtype && result.shape == columns.shape,
            "out must have x's type and the index's shape");
    return [=] {
      const std::vector<int64_t> all = table.Bits().Read<int64_t>();
      std::vector<int64_t> chosen;
      for (const int64_t column : columns.Read<int64_t>()) {
        Require(0 <= column && column < table.shape[1], "an index strays past the row");
        chosen.push_back(all[std::ssize(chosen) / columns.shape[1] * table.shape[1] + column]);
      }
      result.Bits().Write(chosen);
    };
  });
}

// No document says where -0 and NaN go. Here the bits decide, so -0 comes after 0.
ACL_DOUBLE_DEFINE(Sort, In x, bool stable, int64_t axis, bool descending, Out values, Out indices) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor all = given.Input(x).WithAxisLast(axis);
    const aclTensor sorted = given.Output(values).WithAxisLast(axis);
    const aclTensor places = given.Output(indices).WithAxisLast(axis);
    Require(stable && descending && all.dtype == ACL_FLOAT,
            "the double only sorts f32, stably and largest first");
    Require(sorted.dtype == all.dtype && places.dtype == ACL_INT64 && sorted.shape == all.shape &&
                places.shape == all.shape,
            "the outputs must have x's shape, and the indices be int64");
    return [=] {
      const std::vector<int64_t> bits = all.Bits().Read<int64_t>();
      const int64_t length = all.shape.back();
      std::vector<int64_t> order(bits.size());
      std::ranges::iota(order, 0);
      for (auto row = order.begin(); row != order.end(); row += length) {
        std::ranges::sort(row, row + length, std::greater(), [&](int64_t i) {
          return std::pair(bits[i] < 0 ? bits[i] ^ INT32_MAX : bits[i], -i);
        });
      }
      std::vector<int64_t> ranked;
      for (int64_t& i : order) {
        ranked.push_back(bits[i]);
        i %= length;
      }
      sorted.Bits().Write(ranked);
      places.Write(order);
    };
  });
}
