// Grouped Marlin QQQ rounds each weight to int8 before it multiplies. A table for every float16
// scale makes that one byte shuffle, and keeps the format's rounding exactly.
#include "floats.h"

namespace tn {
namespace {

struct LevelTable {
  Levels of_scale[1 << 16];

  LevelTable() {
    for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
      const float scale = from_float16(uint16_t(bits));
      for (int nibble = 0; nibble < 16; ++nibble) {
        // Levels outside int8 belong to nibbles that a valid weight never pairs with this scale.
        of_scale[bits].of_nibble[nibble] = int8_t(round_to_int(float(nibble - 8) * scale));
      }
    }
  }
};

}  // namespace

const Levels* group_levels() {
  static const LevelTable table;
  return table.of_scale;
}

}  // namespace tn
