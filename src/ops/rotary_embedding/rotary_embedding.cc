#include "ops/dispatch.h"
#include "ops/rotary_embedding/arguments.h"

namespace ferrule {
namespace {

void RotaryEmbedding(const Context& context, const ferrule_rotary_embedding_args& args) {
  const View positions = RequiredView("positions", args.positions);
  const View query = RequiredView("query", args.query);
  const View key = OptionalView("key", args.key);
  const View table = RequiredView("cos_sin_cache", args.cos_sin_cache);
  const RotaryParams params =
      DescribeRotary(positions, query, key, table,
                     {args.head_size, args.is_neox != 0, args.rope_dim_offset, args.inverse != 0});
  if (positions.elements > 0) RunOnBackend(context, params);
}

}  // namespace
}  // namespace ferrule

ferrule_status ferrule_rotary_embedding(const ferrule_context* context,
                                        const ferrule_rotary_embedding_args* args) {
  return ferrule::Dispatch("rotary_embedding", context, args, ferrule::RotaryEmbedding);
}
