#pragma once

#include "kernel.h"

namespace fi {

// The dtype of an operand that may differ from the kernel's dtype.
FI_ENUM(ElementType, kFp32, kFp16, kBf16, kBool);

}  // namespace fi
