// Matrix products by the vendor's BLAS, which is loaded on first use so that nothing else needs it.
#pragma once

#include "backends/gpu/runtime.h"
#include "backends/gpu/vendors/blas_abi.h"

namespace ferrule::gpu {

class Blas {
 public:
  // All that can be refused is refused here, before anything is written.
  explicit Blas(const Context& context);

  void Multiply(const Gemm& gemm) const;

 private:
  struct Handle;
  static Handle& HandleOf(int32_t device);

  const Context& context_;
  Handle& handle_;
  Scratch workspace_;
};

}  // namespace ferrule::gpu
