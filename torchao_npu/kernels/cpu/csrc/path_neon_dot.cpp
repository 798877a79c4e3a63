#include "path.h"

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#include "simd_neon.h"
// The kernels come after their vector layer.
#include "kernels.h"

static constexpr tn::Path kPath = tn::path_named("neon-dot");
const tn::Path* const tn::kNeonDot = &kPath;
#else
const tn::Path* const tn::kNeonDot = nullptr;
#endif
