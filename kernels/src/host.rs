//! What this CPU has.

use graphc_plan::machine::{Caches, Isa};
use strum::VariantArray;

/// Every instruction set that this CPU has, from the least capable to the most.
pub fn host_isas() -> Vec<Isa> {
    Isa::VARIANTS.iter().copied().filter(|&isa| has(isa)).collect()
}

/// Whether this CPU has `isa`, and so everything that it includes.
pub fn has(isa: Isa) -> bool {
    Isa::VARIANTS.iter().all(|&part| !isa.includes(part) || has_additions_of(part))
}

fn has_additions_of(isa: Isa) -> bool {
    #[cfg(target_arch = "aarch64")]
    use std::arch::is_aarch64_feature_detected as detected;
    #[cfg(target_arch = "x86_64")]
    use std::arch::is_x86_feature_detected as detected;
    match isa {
        Isa::Reference => true,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => detected!("avx2") && detected!("fma") && detected!("f16c"),
        #[cfg(target_arch = "x86_64")]
        Isa::AvxVnni => detected!("avxvnni"),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => {
            (detected!("avx512f") && detected!("avx512bw") && detected!("avx512dq"))
                && (detected!("avx512vl") && detected!("bmi2"))
        }
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Vnni => detected!("avx512vnni"),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Bf16 => detected!("avx512bf16"),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => detected!("neon"),
        #[cfg(target_arch = "aarch64")]
        Isa::NeonDotprod => detected!("dotprod"),
        #[cfg(target_arch = "aarch64")]
        Isa::NeonI8mm => detected!("i8mm"),
        #[cfg(target_arch = "aarch64")]
        Isa::NeonBf16 => detected!("bf16"),
        _ => false,
    }
}

/// This CPU's data caches. A level that it does not report gets the default size.
pub fn host_caches() -> Caches {
    let mut caches = Caches::default();
    for (level, bytes) in reported_caches() {
        match level {
            _ if bytes < 4096 => {}
            1 => caches.l1 = bytes,
            2 => caches.l2 = bytes,
            3 => caches.l3 = bytes,
            _ => {}
        }
    }
    let l2 = (caches.l2 / cores_per_l2().unwrap_or(1) as usize).max(caches.l1);
    Caches { l2, l3: caches.l3.max(caches.l2), ..caches }
}

/// What Linux says of one of the first core's caches.
fn linux_says(cache: usize, name: &str) -> Option<String> {
    let path = format!("/sys/devices/system/cpu/cpu0/cache/index{cache}/{name}");
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The cores that share an L2, as the small ones of Intel and Apple do. A core's threads share
/// its L1 too.
fn cores_per_l2() -> Option<u32> {
    let threads = |level: &str| {
        let cache = (0..8).find(|&cache| linux_says(cache, "level").as_deref() == Some(level))?;
        let map = linux_says(cache, "shared_cpu_map")?;
        Some(map.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum::<u32>())
    };
    // A larger count is a virtual machine's invention.
    threads("2")?.checked_div(threads("1")?).filter(|cores| (1..=8).contains(cores))
}

/// The level and size of each cache that holds data.
#[cfg(target_arch = "x86_64")]
fn reported_caches() -> impl Iterator<Item = (u32, usize)> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    /// A CPU lists its caches under one of these, in the same form.
    const LEAVES: [u32; 2] = [4, 0x8000_001d];
    const INSTRUCTIONS: u32 = 2;
    LEAVES
        .into_iter()
        .filter(|&leaf| __cpuid(leaf & 0x8000_0000).eax >= leaf)
        .flat_map(|leaf| {
            (0..8).map(move |index| __cpuid_count(leaf, index)).take_while(|it| it.eax & 31 != 0)
        })
        .filter(|cache| cache.eax & 31 != INSTRUCTIONS)
        .map(|cache| {
            let (ways, partitions) = (cache.ebx >> 22, cache.ebx >> 12 & 0x3ff);
            let factors = [ways, partitions, cache.ebx & 0xfff, cache.ecx];
            let bytes = factors.iter().fold(1, |all, &it| (it as usize + 1).saturating_mul(all));
            (cache.eax >> 5 & 7, bytes)
        })
}

/// The level and size of each cache that holds data.
#[cfg(not(target_arch = "x86_64"))]
fn reported_caches() -> impl Iterator<Item = (u32, usize)> {
    (0..8).filter_map(|index| {
        linux_says(index, "type").filter(|kind| kind != "Instruction")?;
        let kibibytes: usize = linux_says(index, "size")?.strip_suffix('K')?.parse().ok()?;
        Some((linux_says(index, "level")?.parse().ok()?, kibibytes << 10))
    })
}
