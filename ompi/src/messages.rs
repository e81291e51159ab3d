//! Sends, receives, probes and progress.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use intact_mem::{Handle, Sink, Source};
use intact_pml::{Mode, Started};

use crate::codes::{OK, PENDING};
use crate::types::{Buffer, Completion, Engine, Envelope, export};

#[unsafe(no_mangle)]
unsafe extern "C" fn intact_send_now(
    engine: &Engine,
    to: &Envelope,
    bytes: *const u8,
    length: usize,
) -> c_int {
    // SAFETY: the bytes are valid during this call, and `send_now` keeps nothing.
    let bytes = unsafe { Source::from_raw(bytes, length) };
    if engine.node.lock().engine.send_now(&to.to_send(), bytes) {
        OK
    } else {
        PENDING
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn intact_send(
    engine: &Engine,
    to: &Envelope,
    buffer: &Buffer,
    synchronous: bool,
    cookie: *mut c_void,
) -> c_int {
    let mode = if synchronous {
        Mode::Synchronous
    } else {
        Mode::Standard
    };
    // SAFETY: MPI makes the program keep the buffer until the send completes.
    let buffer = unsafe { buffer.to_send() };
    let started = (engine.node.lock().engine).send(&to.to_send(), buffer, mode, cookie as u64);
    match started {
        Started::Done(done) => engine.code(done.result),
        Started::Pending(_) => PENDING,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn intact_receive_now(
    engine: &Engine,
    from: &Envelope,
    room: *mut u8,
    capacity: usize,
    patient: bool,
    done: &mut MaybeUninit<Completion>,
) -> bool {
    // SAFETY: the room is the receive's during this call, and `receive_now` keeps nothing.
    let room = unsafe { Sink::from_raw(room, capacity) };
    let status = engine
        .node
        .lock()
        .receive_now(&from.to_pattern(), room, patient);
    status
        .map(|status| done.write(Completion::new(0, status, OK)))
        .is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn intact_post_now(
    engine: &Engine,
    from: &Envelope,
    room: *mut u8,
    capacity: usize,
    cookie: *mut c_void,
    handle: *mut u64,
) -> bool {
    // SAFETY: MPI makes the program leave the buffer alone until the receive completes.
    let room = unsafe { Sink::from_raw(room, capacity) };
    let mut driver = engine.node.lock();
    let posted = (driver.engine).post_now(&from.to_pattern(), room, cookie as u64);
    // SAFETY: `handle` is writable, and under the lock no other thread can end its request.
    posted
        .map(|posted| unsafe { handle.write(export(posted)) })
        .is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn intact_receive(
    engine: &Engine,
    from: &Envelope,
    buffer: &Buffer,
    cookie: *mut c_void,
    handle: *mut u64,
    done: *mut Completion,
) -> c_int {
    // SAFETY: MPI makes the program leave the buffer alone until the receive completes.
    let buffer = unsafe { buffer.to_receive() };
    let mut driver = engine.node.lock();
    let started = (driver.engine).receive(&from.to_pattern(), buffer, cookie as u64);
    if let Started::Pending(pending) = started {
        // SAFETY: `handle` is writable, and under the lock no other thread can end its request.
        unsafe { handle.write(export(pending)) };
    }
    drop(driver);
    // SAFETY: the header asks for a writable `done`.
    unsafe { report(engine, started, done) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn intact_receive_matched(
    engine: &Engine,
    message: u64,
    buffer: &Buffer,
    cookie: *mut c_void,
    done: *mut Completion,
) -> c_int {
    // SAFETY: MPI makes the program leave the buffer alone until the receive completes.
    let buffer = unsafe { buffer.to_receive() };
    let message = Handle::from_bits(message);
    let started = (engine.node.lock().engine).receive_matched(message, buffer, cookie as u64);
    // SAFETY: the header asks for a writable `done`.
    unsafe { report(engine, started, done) }
}

/// # Safety
/// `done` is writable, unless the receive is pending: another thread may have ended it by now.
#[inline(always)]
unsafe fn report(engine: &Engine, started: Started, done: *mut Completion) -> c_int {
    let Started::Done(completion) = started else {
        return PENDING;
    };
    let completion = engine.completion(completion);
    let code = completion.code;
    // SAFETY: the caller's promise.
    unsafe { done.write(completion) };
    code
}

#[unsafe(no_mangle)]
extern "C" fn intact_cancel_receive(engine: &Engine, handle: u64) {
    if handle != 0 {
        (engine.node.lock().engine).cancel_receive(Handle::from_bits(handle));
    }
}

#[unsafe(no_mangle)]
extern "C" fn intact_probe(
    engine: &Engine,
    from: &Envelope,
    found: &mut MaybeUninit<Completion>,
    message: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    let from = from.to_pattern();
    let mut driver = engine.node.lock();
    let probed = match message {
        None => driver.engine.probe(&from),
        Some(message) => driver.engine.probe_matched(&from).map(|found| {
            found.map(|(handle, status)| {
                message.write(export(handle));
                status
            })
        }),
    };
    if matches!(probed, Ok(None)) {
        // Pollers give way to callers of this function, so many of those must not shut them out.
        driver.progress();
    }
    drop(driver);
    match probed {
        Ok(Some(status)) => found.write(Completion::new(0, status, OK)).code,
        Ok(None) => PENDING,
        Err(error) => engine.explain(error),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn intact_progress(
    engine: &Engine,
    completions: *mut Completion,
    capacity: usize,
    busy: &mut MaybeUninit<bool>,
) -> usize {
    let collected = engine.node.poll(|driver, moved| {
        let mut count = 0;
        while count < capacity
            && let Some(done) = driver.engine.next_completion()
        {
            // SAFETY: the header asks for room for `capacity` completions.
            unsafe { completions.add(count).write(engine.completion(done)) };
            count += 1;
        }
        (count, moved)
    });
    let (count, moved) = collected.unwrap_or((0, false));
    busy.write(moved);
    count
}
