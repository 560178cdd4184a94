// Gives a drawn call memory, and spoils it in up to three ways.
#pragma once

#include "../native/call.h"
#include "draft.h"

struct Trial {
  Call call;
  bool is_spoiled = false;
  bool is_malformed = false;  // Some tensor describes no memory, or more than it has.
};

// Each buffer is no larger than its tensors, so that a sanitizer sees any access beyond them.
Trial MakeTrial(Draft& draft, Choices& choose);
