//! How fast this CPU can multiply and add, when nothing else holds it up.

use std::time::{Duration, Instant};

use graphc_ir::DType;
use graphc_plan::machine::Isa;

use crate::host;

/// A loop of the instructions that a microkernel is made of, on registers only.
struct PeakLoop {
    isa: Isa,
    activations: DType,
    /// The multiplications and additions in one turn.
    operations: usize,
    /// Makes at least one turn, on a CPU that has `isa`.
    run: unsafe fn(turns: usize),
}

/// Declares the loops, one `isa, activations, feature, products = instructions;` each. The
/// instructions repeat for enough accumulators `\i` to hide their latency.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! peak_loops {
    (
        $count:literal accumulators $accumulators:literal, clear $clear:literal, count $counter:tt by $repeat:literal, leave $leave:literal;
        $($isa:ident, $activations:ident, $feature:literal, $products:literal = $instructions:literal;)*
    ) => {
        &[$(PeakLoop {
            isa: Isa::$isa,
            activations: DType::$activations,
            operations: 2 * $products * $count,
            run: {
                #[target_feature(enable = $feature)]
                unsafe fn run(turns: usize) {
                    // SAFETY: the function has the feature, and only scratch registers change.
                    unsafe {
                        std::arch::asm!(
                            concat!(".irp i, 13, 14, 15, ", $accumulators), $clear, ".endr",
                            "2:",
                            concat!(".irp i, ", $accumulators), $instructions, ".endr",
                            $repeat,
                            $leave,
                            inout($counter) turns => _,
                            clobber_abi("C"),
                            options(nomem, nostack),
                        );
                    }
                }
                run
            },
        }),*]
    };
}

#[cfg(target_arch = "x86_64")]
const PEAK_LOOPS: &[PeakLoop] = peak_loops! {
    12 accumulators "0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11",
    clear r"vpxor xmm\i, xmm\i, xmm\i", count "rcx" by "dec rcx; jnz 2b", leave "vzeroupper";
    Avx2, F32, "fma", 8 = r"vfmadd231ps ymm\i, ymm14, ymm15";
    Avx2, I16, "avx2", 16 = r"vpmaddwd ymm13, ymm14, ymm15; vpaddd ymm\i, ymm\i, ymm13";
    Avx2, U8, "avx2", 32 = r"vpmaddubsw ymm13, ymm14, ymm15; vpmaddwd ymm13, ymm13, ymm15; vpaddd ymm\i, ymm\i, ymm13";
    Avx2, I8, "avx2", 32 = r"vpmaddubsw ymm13, ymm14, ymm15; vpaddw ymm\i, ymm\i, ymm13";
    AvxVnni, I8, "avxvnni", 32 = r"{{vex}} vpdpbusd ymm\i, ymm14, ymm15";
    AvxVnni, U8, "avxvnni", 32 = r"{{vex}} vpdpbusd ymm\i, ymm14, ymm15";
    Avx512, F32, "avx512f", 16 = r"vfmadd231ps zmm\i, zmm14, zmm15";
    Avx512, I16, "avx512bw", 32 = r"vpmaddwd zmm13, zmm14, zmm15; vpaddd zmm\i, zmm\i, zmm13";
    Avx512, U8, "avx512bw", 64 = r"vpmaddubsw zmm13, zmm14, zmm15; vpmaddwd zmm13, zmm13, zmm15; vpaddd zmm\i, zmm\i, zmm13";
    Avx512, I8, "avx512bw", 64 = r"vpmaddubsw zmm13, zmm14, zmm15; vpaddw zmm\i, zmm\i, zmm13";
    Avx512Vnni, I8, "avx512vnni", 64 = r"vpdpbusd zmm\i, zmm14, zmm15";
    Avx512Vnni, U8, "avx512vnni", 64 = r"vpdpbusd zmm\i, zmm14, zmm15";
    Avx512Bf16, BF16, "avx512bf16", 32 = r"vdpbf16ps zmm\i, zmm14, zmm15";
};

#[cfg(target_arch = "aarch64")]
const PEAK_LOOPS: &[PeakLoop] = peak_loops! {
    20 accumulators "0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27",
    clear r"movi v\i\().16b, #0", count "x0" by "subs x0, x0, #1\nb.ne 2b", leave "";
    Neon, F32, "neon", 4 = r"fmla v\i\().4s, v14.4s, v15.4s";
    Neon, I8, "neon", 8 = "smull v13.8h, v14.8b, v15.8b\nsadalp v\\i\\().4s, v13.8h";
    NeonDotprod, I8, "dotprod", 16 = r"sdot v\i\().4s, v14.16b, v15.16b";
    NeonI8mm, I8, "i8mm", 32 = r"smmla v\i\().4s, v14.16b, v15.16b";
    NeonBf16, BF16, "bf16", 16 = r"bfmmla v\i\().4s, v14.8h, v15.8h";
};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const PEAK_LOOPS: &[PeakLoop] = &[];

/// The operations per second that one core reaches with the instructions of the best microkernel
/// for these activations within `isa`. Measuring takes about 20 ms.
///
/// It is `None` if this CPU lacks `isa`, or if only a reference microkernel takes such activations.
pub fn peak(isa: Isa, activations: DType) -> Option<f64> {
    const TURNS: usize = 20_000;
    let peak_loop =
        PEAK_LOOPS.iter().rfind(|it| it.activations == activations && isa.includes(it.isa));
    let peak_loop = peak_loop.filter(|_| host::has(isa))?;
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while best == Duration::MAX || start.elapsed() < Duration::from_millis(20) {
        let round = Instant::now();
        // SAFETY: this CPU has `isa`, which includes the loop's.
        unsafe { (peak_loop.run)(TURNS) };
        best = best.min(round.elapsed());
    }
    (!best.is_zero()).then(|| (peak_loop.operations * TURNS) as f64 / best.as_secs_f64())
}
