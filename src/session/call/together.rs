//! Several calls whose last segments run step by step together.

use std::sync::Arc;

use graphc_ir::Result;
use graphc_runtime::Run;

use super::{Frame, SessionCall};
use crate::session::Compiled;
use crate::session::cache::Progress;
use crate::session::outputs::Sink;

/// A call whose last segment is ready to run.
struct Ready<'a, 'data, 'sink> {
    position: usize,
    call: SessionCall<'a, 'data>,
    sink: Sink<'sink, 'static, 'static>,
    frame: Frame,
    compiled: Arc<Compiled>,
}

/// Says of each call whether it has run. One that fails, or that has no machine code, has changed
/// nothing.
pub(in crate::session) fn run_together(
    calls: Vec<(SessionCall, Sink<'_, 'static, 'static>)>,
) -> Vec<bool> {
    let (mut have_run, mut all) = (vec![false; calls.len()], Vec::new());
    for (position, (mut call, mut sink)) in calls.into_iter().enumerate() {
        let mut frame = call.take_frame();
        match call.get_ready(&mut frame, &mut sink) {
            Ok(compiled) if compiled.executable.is_some() => {
                all.push(Ready { position, call, sink, frame, compiled });
            }
            _ => call.end(frame),
        }
    }

    all.sort_by_key(|ready| ready.compiled.id);
    for group in all.chunk_by_mut(|a, b| a.compiled.id == b.compiled.id) {
        let (compiled, session) = (group[0].compiled.clone(), group[0].call.session);
        let runs = group.iter_mut().map(|Ready { frame, .. }| Run {
            workspace: &mut frame.workspace,
            sizes: &frame.sizes_and_capacities,
            inputs: &frame.input_addresses,
            outputs: &frame.output_addresses,
        });
        let executable = compiled.executable.as_ref().expect("it is ready");
        // SAFETY: each is ready as `run_segment` would make it. Their states are borrowed
        // exclusively, so no two write to the same memory.
        let outcome = unsafe { executable.run_together(runs.collect(), &session.pool) };
        for Ready { position, call, sink, frame, .. } in group {
            call.keep_journals(frame, outcome.is_ok());
            have_run[*position] =
                outcome.is_ok() && call.finish(&compiled, frame, sink, None).is_ok();
        }
    }
    // The last frame to be idle is the first to be taken, so each call gets its own again.
    all.sort_by_key(|ready| std::cmp::Reverse(ready.position));
    all.into_iter().for_each(|Ready { mut call, frame, .. }| call.end(frame));
    have_run
}

impl SessionCall<'_, '_> {
    fn get_ready(&mut self, frame: &mut Frame, sink: &mut Sink) -> Result<Arc<Compiled>> {
        self.begin(frame, Some(sink))?;
        self.bind(frame)?;
        let mut progress = Progress::new(self.session.cache.demoted());
        let compiled = self.run_to_last_segment(frame, &mut progress, &mut None)?;
        self.prepare_segment(&compiled, frame, &progress, sink)?;
        // The inputs' addresses may be those of its live values.
        frame.progress = Some(progress);
        Ok(compiled)
    }
}
