//! Diffusion round a ring of cells, which four processes share. In each step every rank puts its
//! two edge cells into its neighbours' segments, and a notification says that they are there.
//!
//! ```sh
//! INTACT_FAULTS=corrupt=0.1 cargo run --example halo
//! ```

use intact::{Job, Key, Memory, RemoteSegment, Result, Rights};

const RANKS: usize = 4;
const CELLS_EACH: usize = 16;
const STEPS: usize = 200;
const CELL: usize = size_of::<f64>();

pub(crate) fn main() -> Result<()> {
    let job = Job::launch(RANKS)?;
    let rank = job.rank();
    let mut whole: Vec<_> = (0..RANKS * CELLS_EACH).map(|at| (at * at) as f64).collect();
    let own = rank * CELLS_EACH..(rank + 1) * CELLS_EACH;

    let cells = diffuse(&job, whole[own.clone()].to_vec())?;

    for _ in 0..STEPS {
        whole = step(whole[whole.len() - 1], &whole, whole[0]);
    }
    assert_eq!(cells, whole[own], "one process gets another result");
    println!("rank {rank}: after {STEPS} steps, all {CELLS_EACH} cells are right");
    job.finish()
}

fn diffuse(job: &Job, mut cells: Vec<f64>) -> Result<Vec<f64>> {
    // A neighbour can be one step ahead, so even and odd steps each have a left and a right slot.
    let halo = job.expose(Memory::anonymous(4 * CELL), Rights::Write)?;
    let [left, right] = [RANKS - 1, 1].map(|distance| (job.rank() + distance) % RANKS);
    for neighbour in [left, right] {
        job.send(neighbour, 0, &halo.key().to_bytes())?;
    }
    let (left, right) = (attach(job, left)?, attach(job, right)?);

    let mut arrived = [0; STEPS];
    for now in 0..STEPS {
        let slots = now % 2 * 2 * CELL;
        right.put_notify(slots, &cells[CELLS_EACH - 1].to_le_bytes(), now as u64)?;
        left.put_notify(slots + CELL, &cells[0].to_le_bytes(), now as u64)?;
        while arrived[now] < 2 {
            arrived[halo.wait_notification()?.value as usize] += 1;
        }
        let bytes = halo.read(slots..slots + 2 * CELL)?;
        let edge = |side: usize| f64::from_le_bytes(bytes.as_chunks().0[side]);
        cells = step(edge(0), &cells, edge(1));
    }
    Ok(cells)
}

fn attach(job: &Job, owner: usize) -> Result<RemoteSegment<'_>> {
    let mut key = [0; Key::MAX_LEN];
    let len = job.receive(owner, 0, &mut key)?.len;
    job.attach(&Key::from_bytes(&key[..len])?)
}

fn step(before: f64, cells: &[f64], after: f64) -> Vec<f64> {
    let padded = [&[before], cells, &[after]].concat();
    let mean = |three: &[f64]| three.iter().sum::<f64>() / 3.0;
    padded.windows(3).map(mean).collect()
}
