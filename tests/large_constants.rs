//! Arithmetic on large constants is compiled, so its steps take no memory of their own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use graphc::{DType, Model, Options, Session, Tensor};

/// The bytes of each constant below. The compiler's own tables have fewer.
const LARGE: usize = 4 << 20;

static LARGE_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGE_ALLOCATIONS.fetch_add(usize::from(layout.size() >= LARGE), Ordering::Relaxed);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(data, layout) }
    }
}

/// The top left corner of the `f32[1024, 1024]` that `body` calls `%w`.
fn corner(body: &str) -> Vec<f32> {
    let source = format!(
        "gir 1\ninput x : f32[2, 2]\n{body}
        %corner = slice(%w, counts=[2, 2])\n%y = add(%x, %corner)\noutput y = %y"
    );
    let session = Session::new(&Model::from_gir(&source).unwrap(), &Options::new()).unwrap();
    let x = Tensor::zeros(DType::F32, &[2, 2]).unwrap();
    let outputs = session.run(&[("x", x.view())]).unwrap();
    assert_eq!(LARGE_ALLOCATIONS.load(Ordering::Relaxed), 0, "the interpreter ran {body}");
    outputs["y"].as_slice().unwrap().to_vec()
}

#[test]
fn the_interpreter_copies_no_large_constant() {
    let mask = "%all = iota(length=1024)
        %rows = reshape(%all, shape=[1024, 1])
        %columns = reshape(%all, shape=[1, 1024])
        %diagonals = sub(%columns, %rows)
        %is_above = less(i64 0, %diagonals)
        %w = select(%is_above, -1e9, 0.0)";
    assert_eq!(corner(mask), [0.0, -1e9, 0.0, 0.0]);

    let from_scalars = "%ones = broadcast(1.0, shape=[1024, 1024])\n%w = scan_sum(%ones, axis=1)";
    assert_eq!(corner(from_scalars), [1.0, 2.0, 1.0, 2.0]);

    let steps: String = (0..50).map(|at| format!("%{} = add(%{at}, 0.5)\n", at + 1)).collect();
    let chain = format!("%0 = pad(%one, 0.0, after=[1023, 1023])\n{steps}%w = neg(%50)");
    let chain = format!("%one = constant f32[1, 1] [1]\n{chain}");
    assert_eq!(corner(&chain), [-26.0, -25.0, -25.0, -25.0]);
}
