//! Passes a message round a ring of four processes, each adding its rank.
//!
//! ```sh
//! INTACT_FAULTS=corrupt=0.2 cargo run --example ring
//! ```

use intact::Job;

const TAG: u32 = 0;

fn main() -> intact::Result<()> {
    let job = Job::launch(4)?;
    let (rank, size) = (job.rank(), job.size());
    let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);

    if rank == 0 {
        job.send(next, TAG, b"0")?;
    }
    let mut message = vec![0; job.probe(previous, TAG)?.len];
    job.receive(previous, TAG, &mut message)?;
    message.extend(format!(" -> {rank}").bytes());
    if rank == 0 {
        println!("{}", String::from_utf8_lossy(&message));
    } else {
        job.send(next, TAG, &message)?;
    }
    job.finish()
}
