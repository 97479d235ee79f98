/* What this processor has and the operating system has switched on. Features are named as Linux names them. */
#include "../runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the system must save, as bits of XCR0. */
enum { YMM = 0x6, ZMM = 0xe6, TILES = 0x60000 };
enum { OSXSAVE = 27, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

static const struct feature {
    char name[12];
    unsigned leaf, subleaf, word, bit, saved;
} features[] = {
    {"sse2", 1, 0, EDX, 26, 0},         {"avx", 1, 0, ECX, 28, YMM},         {"fma", 1, 0, ECX, 12, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},       {"avx2", 7, 0, EBX, 5, YMM},         {"avx_vnni", 7, 1, EAX, 4, YMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},    {"avx512dq", 7, 0, EBX, 17, ZMM},    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},   {"avx512_vnni", 7, 0, ECX, 11, ZMM}, {"avx512_bf16", 7, 1, EAX, 5, ZMM},
    {"amx_tile", 7, 0, EDX, 24, TILES}, {"amx_int8", 7, 0, EDX, 25, TILES},  {"amx_bf16", 7, 0, EDX, 22, TILES},
    {"sse4a", 0x80000001, 0, ECX, 6, 0},
};

static bool reports(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && words[word] >> bit & 1;
}

static bool is_usable(const struct feature *feature) {
    unsigned saved = 0;
    if (reports(1, 0, ECX, OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    if (!reports(feature->leaf, feature->subleaf, feature->word, feature->bit) || ~saved & feature->saved) return false;
    /* Linux kills a process that touches AMX's registers without having asked for them. */
    return feature->saved != TILES || !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

bool tf_cpu_has(const char *name) {
    /* Under a hypervisor, each question takes many microseconds. */
    static _Atomic signed char answers[COUNT(features)];
    for (size_t i = 0; i < COUNT(features); i++) {
        if (strcmp(features[i].name, name)) continue;
        if (!answers[i]) answers[i] = is_usable(&features[i]) ? 1 : -1;
        return answers[i] > 0;
    }
    return false;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

bool tf_cpu_has(const char *name) {
    return getauxval(AT_HWCAP) & (!strcmp(name, "asimd") ? HWCAP_ASIMD : !strcmp(name, "asimddp") ? HWCAP_ASIMDDP : 0);
}
#else
#error "truefuse runs on x86_64 and aarch64"
#endif

status tf_cpu_supports(const struct plan *plan, const struct target *target) {
    struct text missing = {""};
    EACH(feature, plan->words, target->features)
        if (!tf_cpu_has(tf_string(plan, *feature)))
            tf_append(&missing, "%s%s", *missing.chars ? ", " : " ", tf_string(plan, *feature));
    if (!*missing.chars) return TRUEFUSE_OK;
    return BAD_FILE("this engine was built for %s, and this processor lacks%s\n"
                    "  fix: rebuild it on this machine with `truefuse convert old.engine -o new.engine`",
                    tf_string(plan, target->arch), missing.chars);
}
