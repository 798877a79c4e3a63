#include "simd_portable.h"
// The kernels come after their vector layer.
#include "kernels.h"

static constexpr tn::Path kPath = tn::path_named("portable");
const tn::Path* const tn::kPortable = &kPath;
