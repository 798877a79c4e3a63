// Which instruction sets this processor can run.
#include "isa_kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tn {
namespace {

struct UsableIsas {
  const IsaKernels* fastest_first[8] = {};
  int count = 0;

  void add(const IsaKernels* kernels, bool supported) {
    if (kernels && supported) fastest_first[count++] = kernels;
  }

  UsableIsas() {
#if defined(__x86_64__)
    // These checks include the operating system's support for the wider registers.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    // Older compilers have no names for the VNNI bits.
    unsigned eax, ebx, ecx, edx;
    const bool avx512_vnni = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ecx >> 11 & 1);
    const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
    // Zen has four vector adders and two multipliers. Intel's 512-bit additions take a multiplier's turn.
    add(kAvx512Winograd, avx512 && avx512_vnni && __builtin_cpu_is("amd"));
    add(kAvx512Vnni, avx512 && avx512_vnni);
    add(kAvxVnni, avx2 && avx_vnni);
    add(kAvx512, avx512);
    add(kAvx2, avx2);
#elif defined(__aarch64__) && defined(__linux__)
    constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP
    add(kNeonDot, getauxval(AT_HWCAP) & kDotProduct);
#elif defined(__aarch64__) && defined(__APPLE__)
    add(kNeonDot, true);  // every Arm Mac has it
#endif
    add(kPortable, true);
  }
};

}  // namespace

const IsaKernels* usable_isa(int isa) {
  static const UsableIsas isas;
  return isa >= 0 && isa < isas.count ? isas.fastest_first[isa] : nullptr;
}

const char* isa_name(const IsaKernels* kernels) { return kernels->name; }

}  // namespace tn
