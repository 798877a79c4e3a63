#include "path.h"

#if defined(__AVXVNNI__) || defined(TN_INTRINSICS_HEADER)
#define TN_VECTOR_BYTES 32
#define TN_VNNI 1
#include "simd_x86.h"
// The kernels come after their vector layer.
#include "kernels.h"

static constexpr tn::Path kPath = tn::path_named("avx-vnni");
const tn::Path* const tn::kAvxVnni = &kPath;
#else
const tn::Path* const tn::kAvxVnni = nullptr;
#endif
