#pragma once

#include <cstdint>

namespace fi {

// The type of an operand that need not have the kernel's own. ops/memory.py holds the same numbers.
enum ElementType : int64_t { kFp32, kFp16, kBf16, kBool };

}  // namespace fi
