// From a call's named arguments to each operator's struct.
#include "call.h"

#define FIELD(field, argument) .field = call[#argument],
#define OPERATOR(name, ...)                                                        \
  {#name, [](const Call& call) {                                                   \
     const ferrule_##name##_args args = {.struct_size = sizeof args, __VA_ARGS__}; \
     return ferrule_##name(&call.context, &args);                                  \
   }},

Operator FindOperator(const std::string& name) {
  static const std::map<std::string, Operator> operators = {
#include "operators.inc"
  };
  return operators.at(name);
}
