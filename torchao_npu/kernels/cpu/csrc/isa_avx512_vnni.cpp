#include "isa_kernels.h"

#if defined(__AVX512VNNI__) || defined(TN_INTRINSICS_HEADER)
#define TN_VECTOR_BYTES 64
#define TN_VNNI 1
#include "simd_x86.h"
// The kernels come after their vector layer.
#include "kernels.h"

static constexpr tn::IsaKernels kKernels = tn::kernels_named("avx512-vnni");
static constexpr tn::IsaKernels kWinograd = tn::kernels_named("avx512-vnni-winograd", true);
const tn::IsaKernels* const tn::kAvx512Vnni = &kKernels;
const tn::IsaKernels* const tn::kAvx512Winograd = &kWinograd;
#else
const tn::IsaKernels* const tn::kAvx512Vnni = nullptr;
const tn::IsaKernels* const tn::kAvx512Winograd = nullptr;
#endif
