// The operators' bindings. python/ferrule/_operators gives them defaults, types and docstrings.
#pragma once

#include "call.h"

namespace ferrule::python {

using nb::handle;

void DefineSoftmaxOperators(nb::module_& module);
void DefineLayerOperators(nb::module_& module);
void DefineAttentionOperators(nb::module_& module);

// The operator as a node of PyTorch's graph. That calls back here, with gradients off.
inline nb::object Recorded(const char* op) {
  static handle module;  // Not initialised by the import, which may give up the GIL.
  if (!module) module = nb::module_::import_("ferrule._torch").release();
  return module.attr(op).attr("record");
}

// Operators take any object, None included, so that every refusal is in Ferrule's own words.
template <class... Handles>
void DefineOperator(nb::module_& module, const char* name, nb::object (*op)(Handles...)) {
  module.def(name, op, (void(sizeof(Handles)), nb::arg().none())...);
}

}  // namespace ferrule::python
