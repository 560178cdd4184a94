// A back end that has no operator.
#include "backends/listed_kernel.h"

const ferrule::Backend* ferrule_backend_table() {
  static const ferrule::Backend table = {.find_kernel = ferrule::ListedKernel::Find};
  return &table;
}
