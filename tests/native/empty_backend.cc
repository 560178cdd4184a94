// A back end that has no operator.
#include "core/backend.h"

const ferrule::Backend* ferrule_backend_table() {
  static const ferrule::Backend table = {};
  return &table;
}
