// Compiled but never run: it shows that the headers meant for GPU kernels too are valid C++17
// device code.
#include "core/dropout.h"
#include "core/fp8.h"
#include "core/philox.h"
#include "core/rows.h"
#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"
#include "ops/rotary_embedding/rotary_embedding.h"
#include "ops/softmax/softmax.h"

// NOLINTNEXTLINE(misc-use-internal-linkage, performance-unnecessary-value-param): a kernel.
__global__ void UseSharedHeaders(ferrule::SoftmaxParams softmax, ferrule::RotaryParams rotary,
                                 ferrule::CacheWriteParams cache, int64_t index, int64_t* results) {
  int64_t row[ferrule::SoftmaxParams::kRoles];
  softmax.rows.Locate(index, row);
  const ferrule::Dropout& dropout = softmax.dropout;
  const auto block = ferrule::philox::Generate(dropout.seed.Read(), dropout.offset.Read(), index);
  results[0] = row[0] + softmax.VisibleColumns(index) + dropout.Keeps(index, block.Draw16(0));

  int64_t token[ferrule::RotaryParams::kRoles];
  rotary.tokens.Locate(index, token);
  results[1] = ferrule::LoadIndex(rotary.positions, rotary.positions_dtype, token[2]);

  const int64_t offset = cache.sides[0].Offset(cache.PlaceOf(cache.Slot(index)));
  results[2] = ferrule::RoundUp(offset, ferrule::SizeOf(cache.dtype)) + cache.format.mantissa_bits;
}
