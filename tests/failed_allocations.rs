//! Whichever large allocation fails, the caller gets an error and can try again.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use graphc::internal::are_identical;
use graphc::{DType, ErrorKind, Model, Options, Quantization, Result, Session, Tensor};

/// The tensors below have at least this many bytes, and the compiler's own tables have fewer.
const LARGE: usize = 256 << 10;

struct Failing;

#[global_allocator]
static ALLOCATOR: Failing = Failing;

thread_local! {
    /// The number of large allocations before the one that fails.
    static COUNTDOWN: Cell<Option<usize>> = const { Cell::new(None) };
}

// SAFETY: it is the system's allocator, which may always fail.
unsafe impl GlobalAlloc for Failing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some(left) = COUNTDOWN.get().filter(|_| layout.size() >= LARGE) {
            COUNTDOWN.set(left.checked_sub(1));
            if left == 0 {
                return std::ptr::null_mut();
            }
        }
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(data, layout) }
    }
}

/// Fails each large allocation of a first run in turn. `body` makes `%y` from `%x`.
fn fail_each_allocation(body: &str, options: &Options) {
    let source = format!("gir 1\ninput x : f32[1, 1]\n{body}\noutput y = %y");
    let x = Tensor::zeros(DType::F32, &[1, 1]).unwrap();
    let open = || Session::new(&Model::from_gir(&source).unwrap(), options).unwrap();
    let run = |session: &Session| -> Result<Tensor> {
        Ok(session.run(&[("x", x.view())])?.into_vec().remove(0).1)
    };
    let expected = run(&open()).unwrap();
    for successes in 0.. {
        let session = open();
        COUNTDOWN.set(Some(successes));
        let outcome = run(&session);
        if COUNTDOWN.take().is_some() {
            return assert!(successes > 0, "nothing large was allocated for {body}");
        }
        // A pass may do without the memory, and leave the work to a run.
        let y = outcome.unwrap_or_else(|error| {
            assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
            run(&session).unwrap()
        });
        assert!(are_identical(&y, &expected), "{body}");
    }
}

/// Each makes a large `%b` from `%a : f32[1, 65536]`.
const OPS: [&str; 12] = [
    "%b = exp(%a)",
    "%b = softmax(%a)",
    "%b = layer_norm(%a, epsilon=1e-5)",
    "%b = scan_sum(%a, axis=1)",
    "%i = sort(%a, axis=1)\n%b = gather(%a, %i, axis=1)",
    "%i = iota(length=65536)\n%f = reshape(%a, shape=[65536])\n%b = scatter(%f, %i, %f)",
    "%i = iota(length=65536)\n%f = reshape(%a, shape=[65536])\n%b = scatter_sum(%f, %i, %f)",
    "%b = concat(%a, %a, axis=0)",
    "%f = reshape(%a, shape=[256, 256])\n%b = transpose(%f, axes=[1, 0])",
    "%d = cast(%a, to=f64)\n%c = constant f64[1, 1] [2]\n%b = matmul(%c, %d)",
    "%f = reshape(%a, shape=[1, 65536, 1])\n%b = pool_max(%f, kernel=[1])",
    "%f = reshape(%a, shape=[1, 65536, 1])\n%k = constant f32[1, 1, 1] [2]\n%b = conv(%f, %k)",
];

#[test]
fn while_running() {
    for (op, interprets) in itertools::iproduct!(OPS, [false, true]) {
        let body = format!("%a = pad(%x, 1.0, after=[0, 65535])\n{op}\n%y = neg(%b)");
        fail_each_allocation(&body, &Options::new().threads(1).interpret(interprets));
    }
}

#[test]
fn while_making_weights() {
    let options = Options::new().threads(1);
    for op in OPS {
        let body = format!("%a = constant f32[1, 65536] random(1, 0, 1)\n{op}\n%y = neg(%b)");
        fail_each_allocation(&body, &options);
    }
    let matmul = "%w = constant f32[512, 512] random(1, -1, 1)\n%v = mul(%w, 3.0)
        %a = pad(%x, 1.0, after=[0, 511])\n%y = matmul(%a, %v)";
    fail_each_allocation(matmul, &options);
    fail_each_allocation(matmul, &options.quantize(Quantization::W8A8));
}
