//! What the table promises to hold, on every architecture.

use graphc_ir::{DType, Function, Reduction, RowFunction};
use graphc_kernels::{entry, host_caches, host_isas, table};
use graphc_plan::machine::{
    Caches, Encoding, Isa, Kernel, MAX_MR, NormStrategy, Routine, Target, WindowKind,
};
use itertools::{Itertools, iproduct};
use strum::VariantArray;

fn target(best: Isa) -> Target {
    let isas = Isa::VARIANTS.iter().copied().filter(|&isa| best.includes(isa)).collect_vec();
    graphc_kernels::target(&isas, Caches::default())
}

#[test]
fn names_are_unique() {
    assert_eq!(table().map(|kernel| kernel.to_string()).duplicates().collect_vec(), [""; 0]);
}

#[test]
fn exactly_the_hosts_kernels_have_entries() {
    let isas = host_isas();
    assert!(isas.is_sorted() && isas[0] == Isa::Reference);
    assert!(table().all(|kernel| entry(kernel).is_some() == isas.contains(&kernel.isa)));
    assert!(entry(Kernel { isa: Isa::Reference, routine: Routine::Copy { size: 3 } }).is_none());
}

#[test]
fn the_best_instruction_set_is_the_expected_one() {
    let best = graphc_kernels::target(&host_isas(), host_caches()).isa;
    assert_eq!(Some(&best), host_isas().last());
    if let Ok(expected) = std::env::var("GRAPHC_EXPECT_ISA") {
        assert_eq!(best.to_string(), expected);
    }
}

#[test]
fn a_peak_is_known_for_each_tuned_microkernel_that_can_run() {
    let microkernels = table().filter_map(|kernel| match kernel.routine {
        Routine::Gemm(microkernel) => Some((kernel.isa, microkernel.activations)),
        _ => None,
    });
    for (isa, activations) in microkernels.unique() {
        let is_measurable = isa != Isa::Reference && host_isas().contains(&isa);
        assert_eq!(graphc_kernels::peak(isa, activations).is_some(), is_measurable, "{isa}");
    }
}

#[test]
fn caches_grow_by_level() {
    let Caches { l1, l2, l3 } = host_caches();
    assert!(4096 <= l1 && l1 <= l2 && l2 <= l3);
}

#[test]
fn the_reference_accepts_everything() {
    use Routine::*;
    let mut routines =
        vec![Lookup, QuantizeRows, AttentionWeights, MergeAttention, LiveKeys, NonMaxSuppression];
    routines.push(DoubleMatMul);
    for dtype in [DType::F32, DType::F64] {
        routines.extend([Fft { dtype }, RoiAlign { dtype }]);
    }
    routines.extend(RowFunction::VARIANTS.iter().copied().map(Row));
    routines.extend(
        [WindowKind::Sum, WindowKind::Weighted].map(|kind| Window { kind, dtype: DType::F32 }),
    );
    routines
        .extend([DType::U8, DType::I8].map(|dtype| Window { kind: WindowKind::Weighted, dtype }));
    for (centered, &strategy) in iproduct!([false, true], NormStrategy::VARIANTS) {
        routines.push(Norm { centered, strategy });
    }
    for &dtype in DType::VARIANTS {
        let map = |function, result| Map { function, subject: dtype, result };
        routines.push(Copy { size: dtype.size() });
        routines.extend(DType::VARIANTS.iter().map(|&result| map(Function::Cast, result)));
        if matches!(dtype, DType::F16 | DType::BF16) {
            continue;
        }
        let functions =
            Function::VARIANTS.iter().filter(|it| it.is_defined_for(dtype) && !it.is_conversion());
        routines.extend(functions.map(|&function| map(function, function.result_type(dtype))));
        if dtype != DType::Bool {
            routines.push(Window { kind: WindowKind::Max, dtype });
            routines.extend([false, true].map(|descending| Sort { descending, dtype }));
            routines.extend([false, true].map(|descending| Top { descending, dtype }));
            for &reduction in Reduction::VARIANTS {
                routines.extend([Reduce { reduction, dtype }, Scan { reduction, dtype }]);
            }
        }
    }
    let reference = target(Isa::Reference);
    routines.retain(|&routine| reference.find(routine).is_none());
    assert_eq!(routines, []);
}

#[test]
fn every_microkernel_can_be_fed() {
    for &best in Isa::VARIANTS {
        let target = target(best);
        assert_eq!(target.isa, best);
        for (isa, microkernel) in target.microkernels().map(|kernel| (kernel.isa, kernel.gemm())) {
            let packing = microkernel.packing;
            assert!(microkernel.mr <= MAX_MR && packing.nr % packing.lanes == 0);
            let sources: &[DType] = match packing.encoding {
                Encoding::I8 | Encoding::I7 | Encoding::U8 => &[DType::I8],
                Encoding::I16 => &[DType::I16],
                Encoding::Scaled8 | Encoding::Scaled4 | Encoding::Scaled2 => {
                    &[DType::U8, DType::I8]
                }
                _ => &[DType::F32, DType::BF16, DType::F16],
            };
            assert!(
                sources.iter().all(|&from| target.find(Routine::Pack { packing, from }).is_some()),
                "{microkernel}"
            );
            let rows = microkernel.row_format().map(Routine::PackRows);
            assert!(rows.is_none_or(|routine| target.find(routine).is_some()), "{microkernel}");
            if microkernel.activations == DType::F32 && packing.encoding != Encoding::F32 {
                assert!(target.find(Routine::Widen { packing }).is_some(), "{microkernel}");
                assert!(
                    target
                        .microkernels()
                        .any(|wide| wide.isa == isa && wide.gemm().packing == packing.widened())
                );
            }
        }
    }
}
