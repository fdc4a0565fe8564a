//! Timing the candidates of a question on this machine.

mod measure;
mod probe;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

pub use self::measure::Stopwatch;
pub use self::probe::{Matmul, Probe, RowOp};
use graphc_heuristics::{Autotune, Machine};
use graphc_plan::machine::{Isa, Target};
use itertools::Itertools;

/// What timings on `target` are said to be taken on.
pub fn machine(target: &Target) -> Machine {
    Machine { cpu: cpu_name().split_whitespace().join(" "), isa: target.isa.to_string() }
}

/// The process's one autotuner for this instruction set. Sessions that share it choose alike, and
/// so agree in every bit whatever their thread counts.
pub fn autotuner(target: &Target) -> Arc<Autotune> {
    static TUNERS: Mutex<BTreeMap<Isa, Arc<Autotune>>> = Mutex::new(BTreeMap::new());
    let new = || {
        let target = target.clone();
        Arc::new(Autotune::new(move |question| {
            let times = Stopwatch::new(&target).time_question(question);
            times.inspect_err(|error| tracing::warn!("can't time {question}: {error}")).ok()?
        }))
    };
    let mut tuners = TUNERS.lock().unwrap_or_else(PoisonError::into_inner);
    tuners.entry(target.isa).or_insert_with(new).clone()
}

/// The brand, and the model's number, since virtual machines often show a vague brand.
#[cfg(target_arch = "x86_64")]
fn cpu_name() -> String {
    use std::arch::x86_64::__cpuid;
    let words = (0x8000_0002..=0x8000_0004).map(__cpuid).flat_map(|x| [x.eax, x.ebx, x.ecx, x.edx]);
    let brand = words.flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0).map(char::from);
    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    let model = (signature >> 4 & 0xf) | (signature >> 12 & 0xf0);
    format!("{} (family {family} model {model})", brand.collect::<String>())
}

/// The maker's and the part's numbers, where the system shows them.
#[cfg(not(target_arch = "x86_64"))]
fn cpu_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let fields = info.lines().filter_map(|line| line.split_once(':'));
    let ids = fields.filter(|(name, _)| matches!(name.trim(), "CPU implementer" | "CPU part"));
    format!("{} {}", std::env::consts::ARCH, ids.map(|(_, id)| id).unique().join(" "))
}
