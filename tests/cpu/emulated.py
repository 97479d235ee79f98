"""Runs code for AVX-512, VNNI and AMX on a processor that lacks them.

Vectors keep their width and take vector.h's portable forms. Each dot-product and tile instruction becomes a C function
that follows Intel's manual. So this checks layouts, packing and bounds, and the assembler checks the spelling.
"""

import re
import shutil

from truefuse.backends.cpu import backend, toolchain
from truefuse.engine.cpu.isa import ISAS, Isa, host_features

DOT_PRODUCT = r"""
static inline u32 dot_lane(u32 sum, u32 a, u32 b) {
    if (DOTTED == 4) {
        for (int i = 0; i < 32; i += 8) sum += (u8)(a >> i) * (i8)(b >> i);
        return sum;
    }
    f32 total = BITCAST(u32, f32, sum) + BITCAST(u32, f32, a & 0xffff0000) * BITCAST(u32, f32, b & 0xffff0000);
    total += BITCAST(u32, f32, a << 16) * BITCAST(u32, f32, b << 16);
    return BITCAST(f32, u32, total);
}
__attribute__((noinline)) static void dot_lanes(int count, u32 *sums, const u32 *a, const u32 *b) {
    for (int i = 0; i < count; i++) sums[i] = dot_lane(sums[i], a[i], b[i]);
}
"""
TILES = r"""
#define LOAD(n, at, step) for (int r = 0; r < 16; r++) __builtin_memcpy(tmm[n][r], (char *)(at) + r * (step), 64)
#define STREAM LOAD
#define STORE(n, at, step) for (int r = 0; r < 16; r++) __builtin_memcpy((char *)(at) + r * (step), tmm[n][r], 64)
#define CLEAR(n) for (int i = 0; i < 256; i++) tmm[n][i / 16][i % 16] = 0
#define ADD_PRODUCT(c, a, b) \
    for (int m = 0; m < 16; m++) for (int k = 0; k < 16; k++) for (int n = 0; n < 16; n++) \
        tmm[c][m][n] = dot_lane(tmm[c][m][n], tmm[a][m][k], tmm[b][k][n])
"""
VECTOR_DOT = "dot_lanes(LANES, (u32 *)&sum, (u32 *)&a, (u32 *)&b);"


def emulate(arch, folder, monkeypatch):
    """From here on, builds for `arch` run on any x86 processor."""
    name = arch.partition("+")[0]
    shutil.copytree(toolchain.SOURCES, sources := folder / "c")

    def edit(file, *changes):
        text = (sources / file).read_text()
        for pattern, new in changes:
            text, count = re.subn(pattern, lambda _, new=new: new, text)
            assert count, pattern
        (sources / file).write_text(text)

    edit(
        "vector.h",
        ("defined __AVX512F__" if name == "avx512" else "defined __AVX2__", "1"),
        (r"return bits\[0\] \|.*;", "u32 on = 0; EACH_LANE on |= bits[lane]; return on;"),
    )
    edit(
        "access.h",
        (r"if \(vall\(m\)\) return \(vf32\)\{p\[at.*", ""),
        (r"x.at\[i\] = PIXEL\(i\);", "__builtin_trap();"),
    )
    for file in ("vector.h", "access.h", "wide.h", "functions.h"):
        edit(file, (r"if LANES (== 16|== 8|> 4)", "if 0"))
    edit(
        "tile.c",
        (r"/\* Left to itself", f"#ifdef DOT\n{DOT_PRODUCT}#endif\n/*"),
        (r"__asm__\(.*DOT \" %2, %1, %0\".*", VECTOR_DOT),
        ("defined DOTTED && defined __SSE2__", "0"),
        (r'_Pragma\("GCC unroll 8"\)', ""),
    )
    edit(
        "amx.c",
        (r"#define \w+\(.*__asm__.*", ""),
        ("typedef union", f"{DOT_PRODUCT}{TILES}typedef union"),
        (r"set_shapes\(\);", "u32 tmm[8][16][16];"),
    )
    for module in (toolchain, backend):
        monkeypatch.setattr(module, "SOURCES", sources)
    start = toolchain.Toolchain.__init__

    def portable(self, isa):
        start(self, ISAS["sse2"])
        self.flags += (f"-DEMULATING_{name}", "-Wno-psabi")

    monkeypatch.setattr(toolchain.Toolchain, "__init__", portable)
    host_features()  # It is kept from here on, and so does not see the change below.
    monkeypatch.setattr(Isa, "all_features", ("sse2",))
