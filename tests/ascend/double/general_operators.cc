// The element-wise operators and reductions. Floating arithmetic is f32; a sum is rounded once.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "executor.h"

using namespace acl_double;

namespace {

// `formula` of each element of the inputs, broadcast together. They are read as f32, or as int64
// where all are integers.
template <class Formula, class... Inputs>
Work Map(const aclTensor& out, Formula formula, const Inputs&... inputs) {
  Require(std::max({inputs.rank()...}) == out.rank(), "out must have the broadcast shape");
  const auto run = [=, ... wide = inputs.Broadcast(out.shape)]<class T>(T) {
    std::vector<T> results(out.count());
    [&](const auto&... values) {
      for (size_t i = 0; i < results.size(); ++i) results[i] = formula(values[i]...);
    }(wide.template Read<T>()...);
    out.Write(results);
  };
  for (int64_t axis = 1; axis <= out.rank(); ++axis) {
    const auto length = [&](const aclTensor& x) {
      return axis > x.rank() ? 1 : x.shape.end()[-axis];
    };
    Require(std::max({length(inputs)...}) == length(out), "out must have the broadcast shape");
  }
  if ((inputs.Is(kFloats) || ...)) return [=] { run(float{}); };
  return [=] { run(int64_t{}); };
}

template <class Formula>
Work Arithmetic(Operands& given, In a, In b, Out out, Formula formula) {
  const aclTensor x = given.Input(a);
  const aclTensor y = given.Input(b);
  const aclTensor result = given.Output(out);
  Require(x.Is(kNumbers) && x.Is(kFloats) == y.Is(kFloats) && x.Is(kFloats) == result.Is(kFloats),
          "the double does not mix integers with floats");
  Require(x.dtype != y.dtype || x.dtype == ACL_FLOAT || result.dtype == x.dtype,
          "two operands of a narrow type give that type's precision, whatever out's is");
  return Map(result, formula, x, y);
}

template <class Formula>
Work WithScalar(Operands& given, In self, Types types, Number number, Out out, Formula formula) {
  const aclTensor x = given.Input(self);
  const aclScalar scalar = given.Value(number);
  Require(x.Is(types) && (x.Is(kFloats) || scalar.IsInteger()), "a type is not supported");
  return Map(
      given.Output(out), [=]<class T>(T value) { return formula(value, scalar.As<T>()); }, x);
}

template <class Formula>
Work OfFloats(Operands& given, In self, Out out, Formula formula) {
  const aclTensor x = given.Input(self);
  const aclTensor result = given.Output(out);
  Require(x.dtype == ACL_FLOAT && result.dtype == ACL_FLOAT && result.IsDense(),
          "the double has these functions only in f32, into a dense tensor");
  return Map(result, [=](double value) { return static_cast<float>(formula(value)); }, x);
}

template <class Formula>
Work Compare(Operands& given, In a, In b, Out out, Formula formula) {
  const aclTensor x = given.Input(a);
  const aclTensor y = given.Input(b);
  const aclTensor result = given.Output(out);
  Require(x.dtype == y.dtype && result.dtype == ACL_BOOL,
          "the double compares only like with like");
  return Map(result, formula, x, y);
}

// Folds into each element of `out` the elements of `x` that broadcast from it.
template <class T, class Total, class Fold>
void Reduce(const aclTensor& x, const aclTensor& out, Total start, Fold fold) {
  const std::vector<T> values = x.Read<T>();
  std::vector<Total> totals(out.count(), start);
  const T* next = values.data();
  const auto along = [&](const auto& self, int64_t place, int64_t axis) -> void {
    if (axis == x.rank()) return void(totals[place] = fold(totals[place], *next++));
    const int64_t kept = out.shape[axis];
    for (int64_t i = 0; i < x.shape[axis]; ++i) self(self, place * kept + i % kept, axis + 1);
  };
  along(along, 0, 0);
  out.Write(std::vector<T>(totals.begin(), totals.end()));
}

void RequireReduced(const aclTensor& x, const Shape& axes, bool keep, const aclTensor& out) {
  Require(keep, "the double only keeps reduced axes");
  Shape shape = x.shape;
  for (const int64_t axis : axes) {
    Require(0 <= axis && axis < x.rank() && std::ranges::count(axes, axis) == 1, "an axis is bad");
    shape[axis] = 1;
  }
  Require((x.Is(kNumbers) || x.dtype == ACL_BOOL) && out.shape == shape,
          "out must have the reduced shape");
}

// The largest or the smallest, of which NaN is both.
template <bool kLargest>
Work Extreme(Operands& given, In x, const aclIntArray* axes, bool keep, Out out) {
  const aclTensor all = given.Input(x);
  const aclTensor result = given.Output(out);
  RequireReduced(all, given.Value(axes).values, keep, result);
  Require(result.dtype == all.dtype, "out must have x's type");
  return [=] {
    const auto further = [](auto most, auto n) {
      return (kLargest ? n > most : n < most) || std::isnan(n) ? n : most;
    };
    if (all.Is(kFloats))
      return Reduce<float>(all, result, kLargest ? -INFINITY : INFINITY, further);
    Reduce<int64_t>(all, result, kLargest ? INT64_MIN : INT64_MAX, further);
  };
}

}  // namespace

ACL_DOUBLE_DEFINE(InplaceCopy, Out to, In from) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor out = given.Output(to);
    const aclTensor x = given.Input(from).Broadcast(out.shape);
    Require(from->rank() > 0, "rank must be at least 1");
    if (x.dtype == out.dtype) return Map(out.Bits(), std::identity(), x.Bits());
    return Map(out, std::identity(), x);
  });
}

ACL_DOUBLE_DEFINE(InplaceFillScalar, Out x, Number value) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) -> Work {
    const aclTensor out = given.Output(x);
    if (out.dtype == ACL_BOOL && out.IsDense()) {  // Attention's masks are large.
      return [=, bit = given.Value(value).As<bool>()] {
        std::memset(Backing(out.data, out.count()), bit, out.count());
      };
    }
    return Map(out, [scalar = given.Value(value)]<class T>(T) { return scalar.As<T>(); }, out);
  });
}

ACL_DOUBLE_DEFINE(InplaceMaskedFillScalar, Out x, In mask, Number value) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor out = given.Output(x);
    const aclTensor where = given.Input(mask);
    Require(out.Is(kNumbers) && where.dtype == ACL_BOOL && where.IsDense(), "a type is bad");
    const auto fill = [scalar = given.Value(value)]<class T>(T old, T hit) {
      return hit != 0 ? scalar.As<T>() : old;
    };
    return Map(out, fill, out, where);
  });
}

ACL_DOUBLE_DEFINE(SWhere, In condition, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor where = given.Input(condition);
    Require(where.Is({ACL_BOOL, ACL_UINT8}), "the condition must be boolean");
    return Map(
        given.Output(out), [](auto hit, auto x, auto y) { return hit != 0 ? x : y; }, where,
        given.Input(a), given.Input(b));
  });
}

ACL_DOUBLE_DEFINE(Add, In a, In b, Number alpha, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclScalar factor = given.Value(alpha);
    Require(given.Value(a).Is(kFloats) || factor.IsInteger(), "integers need an integer alpha");
    return Arithmetic(given, a, b, out, [=]<class T>(T x, T y) { return x + factor.As<T>() * y; });
  });
}

ACL_DOUBLE_DEFINE(Mul, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return Arithmetic(given, a, b, out, []<class T>(T x, T y) {
      if constexpr (std::is_integral_v<T>) return static_cast<T>(static_cast<uint64_t>(x) * y);
      return x * y;
    });
  });
}

ACL_DOUBLE_DEFINE(Div, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(a).Is(kFloats), "integers are divided as floats");
    return Arithmetic(given, a, b, out, std::divides());
  });
}

ACL_DOUBLE_DEFINE(NeTensor, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return Compare(given, a, b, out, std::not_equal_to());
  });
}

ACL_DOUBLE_DEFINE(GeTensor, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return Compare(given, a, b, out, std::greater_equal());
  });
}

ACL_DOUBLE_DEFINE(LtTensor, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Compare(given, a, b, out, std::less()); });
}

ACL_DOUBLE_DEFINE(LogicalOr, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Compare(given, a, b, out, std::logical_or()); });
}

ACL_DOUBLE_DEFINE(BitwiseXorTensor, In a, In b, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(a).Is(kIndices), "bits must be an integer's");
    return Arithmetic(given, a, b, out, [](int64_t x, int64_t y) { return x ^ y; });
  });
}

ACL_DOUBLE_DEFINE(Exp, In x, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return OfFloats(given, x, out, [](double n) { return std::exp(n); });
  });
}

ACL_DOUBLE_DEFINE(Log, In x, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(x).rank() == 1, "the double takes only a vector, as short rows time out");
    return OfFloats(given, x, out, [](double n) { return std::log(n); });
  });
}

ACL_DOUBLE_DEFINE(Tanh, In x, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return OfFloats(given, x, out, [](double n) { return std::tanh(n); });
  });
}

ACL_DOUBLE_DEFINE(Erfc, In x, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return OfFloats(given, x, out, [](double n) { return std::erfc(n); });
  });
}

ACL_DOUBLE_DEFINE(Sigmoid, In x, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return OfFloats(given, x, out,
                    [](double n) { return 1 / (1 + std::exp(static_cast<float>(-n))); });
  });
}

ACL_DOUBLE_DEFINE(Adds, In x, Number addend, Number alpha, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(alpha).As<float>() == 1, "the double has only an alpha of 1");
    return WithScalar(given, x, kFloats, addend, out, std::plus());  // Inexact on integers.
  });
}

ACL_DOUBLE_DEFINE(Muls, In x, Number factor, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return WithScalar(given, x, kFloats, factor, out, std::multiplies());  // Inexact on integers.
  });
}

ACL_DOUBLE_DEFINE(EqScalar, In x, Number value, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return WithScalar(given, x, kNumbers, value, out, std::equal_to());
  });
}

ACL_DOUBLE_DEFINE(GeScalar, In x, Number value, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return WithScalar(given, x, kNumbers, value, out, std::greater_equal());
  });
}

ACL_DOUBLE_DEFINE(FloorDivides, In x, Number divisor, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(divisor).As<int64_t>() > 0, "the double needs a positive divisor");
    return WithScalar(given, x, kIndices, divisor, out,
                      [](int64_t n, int64_t d) { return n / d - (n % d < 0); });
  });
}

ACL_DOUBLE_DEFINE(BitwiseAndScalar, In x, Number mask, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return WithScalar(given, x, {ACL_INT16, ACL_INT32, ACL_INT64}, mask, out,
                      [](int64_t a, int64_t b) { return a & b; });
  });
}

ACL_DOUBLE_DEFINE(Clamp, In x, Number lowest, Number highest, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(x).rank() > 0, "rank must be at least 1");
    const auto clamp = [top = given.Value(highest)]<class T>(T value, T bottom) {
      return std::min(std::max(value, bottom), top.As<T>());
    };
    return WithScalar(given, x, kNumbers, lowest, out, clamp);
  });
}

ACL_DOUBLE_DEFINE(Arange, Number start, Number end, Number step, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const auto stride = given.Value(step).As<int64_t>();
    const auto stop = given.Value(end).As<int64_t>();
    Require(stride > 0, "the step must not be 0");
    std::vector<int64_t> values;
    for (auto n = given.Value(start).As<int64_t>(); n < stop; n += stride) values.push_back(n);
    const aclTensor result = given.Output(out);
    Require(result.Is(kIndices) && result.shape == Shape{std::ssize(values)}, "out must fit");
    return [=] { result.Write(values); };
  });
}

ACL_DOUBLE_DEFINE(Triu, In x, int64_t diagonal, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor matrix = given.Input(x);
    const aclTensor result = given.Output(out);
    for (const aclTensor* own : {&matrix, &result}) {
      Require(own->rank() == 2 && own->shape == matrix.shape && own->dtype == ACL_BOOL &&
                  own->IsDense(),
              "the double has only dense boolean matrices of one shape");
    }
    return [=] {
      std::byte* to = Backing(result.data, result.count());
      std::memcpy(to, Backing(matrix.data, matrix.count()), matrix.count());
      const int64_t columns = matrix.shape[1];
      for (int64_t row = 0; row < matrix.shape[0]; ++row) {
        std::memset(to + row * columns, 0, std::clamp<int64_t>(row + diagonal, 0, columns));
      }
    };
  });
}

ACL_DOUBLE_DEFINE(Amax, In x, const aclIntArray* axes, bool keep, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Extreme<true>(given, x, axes, keep, out); });
}

ACL_DOUBLE_DEFINE(Amin, In x, const aclIntArray* axes, bool keep, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Extreme<false>(given, x, axes, keep, out); });
}

ACL_DOUBLE_DEFINE(ReduceSum, In x, const aclIntArray* axes, bool keep, aclDataType dtype, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor all = given.Input(x);
    const aclTensor result = given.Output(out);
    RequireReduced(all, given.Value(axes).values, keep, result);
    Require(result.dtype == dtype, "out must have the type that is named");
    return [=] {
      if (result.Is(kFloats)) return Reduce<float>(all, result, 0.0, std::plus());
      Reduce<int64_t>(all, result, int64_t{0}, std::plus());
    };
  });
}

ACL_DOUBLE_DEFINE(Cumsum, In x, int64_t axis, aclDataType dtype, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor terms = given.Input(x).WithAxisLast(axis);
    const aclTensor result = given.Output(out).WithAxisLast(axis);
    Require(terms.Is(kIndices) && terms.dtype == dtype && result.dtype == dtype &&
                result.shape == terms.shape,
            "the double sums only integers, into their own type and shape");
    return [=] {
      std::vector<int64_t> values = terms.Read<int64_t>();
      const int64_t length = terms.shape.back();
      for (auto row = values.begin(); row != values.end(); row += length) {
        std::partial_sum(row, row + length, row);
      }
      result.Write(values);
    };
  });
}
