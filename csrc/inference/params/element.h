#pragma once

#include "kernel.h"

namespace fi {

// The type of an operand that need not have the kernel's own.
FI_ENUM(ElementType, kFp32, kFp16, kBf16, kBool);

}  // namespace fi
