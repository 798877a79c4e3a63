#include "isa_kernels.h"

#if defined(__AVX2__) || defined(TN_INTRINSICS_HEADER)
#define TN_VECTOR_BYTES 32
#define TN_VNNI 0
#include "simd_x86.h"
// The kernels come after their vector layer.
#include "kernels.h"
#include "strips.h"

static constexpr tn::IsaKernels kKernels = tn::kernels_named("avx2", /*winograd=*/false, tn::multiply_strips);
const tn::IsaKernels* const tn::kAvx2 = &kKernels;
#else
const tn::IsaKernels* const tn::kAvx2 = nullptr;
#endif
