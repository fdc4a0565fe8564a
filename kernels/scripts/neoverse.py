"""Estimates how well the inner loops of the AArch64 microkernels use the multiply pipes.

Needs llvm-mca-22, llvm-cxxfilt-22 and Rust's aarch64-unknown-linux-gnu target. It marks each
loop that falls under 85%, and fails if one touches the stack.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

# Each inner loop at its largest shape, its multiply instruction, and the CPUs that would run it.
MICROKERNELS = [
    (r"FloatLanes, 6, 4", "fmla", ["neoverse-n1", "neoverse-v2"]),
    (r"BytePairs, 5, 4", "smull", ["neoverse-n1", "neoverse-v2"]),
    (r"ByteQuads, 6, 4", "sdot", ["neoverse-n1", "neoverse-v2"]),
    (r"ByteSquares, 6, 4", "smmla", ["neoverse-v2"]),
    (r"Bf16Squares, 6, 4", "bfmmla", ["neoverse-v2"]),
]
GOAL = 0.85


def output(command: list[str], given: str = "") -> str:
    """What a command prints."""
    return subprocess.run(
        command, input=given, text=True, check=True, stdout=subprocess.PIPE
    ).stdout


def assembly() -> str:
    """The crate's code, with readable names."""
    manifest = Path(__file__).parent.parent / "Cargo.toml"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.s"
        cargo = f"cargo rustc --lib --target aarch64-unknown-linux-gnu -- --emit asm={path}"
        flags = "-C codegen-units=1 -C symbol-mangling-version=v0"
        words = f"{cargo} {flags}".split()
        output([*words[:2], "--manifest-path", str(manifest), *words[2:]])
        return output(["llvm-cxxfilt-22"], path.read_text())


def inner_loops(code: str, shape: str, instruction: str) -> list[list[str]]:
    """The shape's loops along K: with prefetching and without."""
    function = re.search(rf"^<.*::run::<.*{shape}>.*:\n((?:.*\n)*?).*\.cfi_endproc", code, re.M)
    if function is None:
        sys.exit(f"no code for {shape}")
    loops = re.finditer(r"^(\.LBB\w+):\n((?:\t.*\n)*?\tb\.\w+\t\1\n)", function[1], re.M)
    bodies = [[line.strip() for line in loop[2].splitlines()] for loop in loops]
    counts = [sum(line.startswith(instruction) for line in body) for body in bodies]
    # The shorter ones only finish a K that is not a whole number of bursts.
    return [body for body, count in zip(bodies, counts, strict=True) if count == max(counts)]


def cycles(lines: list[str], cpu: str) -> float:
    """The cycles that one turn takes."""
    command = ["llvm-mca-22", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=500"]
    report = output(command, "\n".join(lines))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 500


def main() -> None:
    """Prints a line for each loop and CPU."""
    code, passed = assembly(), True
    for shape, instruction, cpus in MICROKERNELS:
        loops = inner_loops(code, shape, instruction)
        passed &= len(loops) == 2
        for loop in loops:
            multiplies = [line for line in loop if line.startswith(instruction)]
            spills = sum(bool(re.search(r"\bsp\b", line)) for line in loop)
            kind = "prefetching" if any(line.startswith("prfm") for line in loop) else "plain"
            for cpu in cpus:
                share = cycles(multiplies, cpu) / cycles(loop, cpu)
                mark = "" if share >= GOAL else ", under the goal"
                print(f"{instruction:7} {kind:12} {cpu:12} {share:4.0%}, {spills} spills{mark}")
            passed &= spills == 0
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
