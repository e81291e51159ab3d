//! A camera publishes frames, and a reader in another process follows them at its own pace.
//!
//! ```sh
//! INTACT_FAULTS=corrupt=0.05 cargo run --example frames
//! ```

use std::error::Error;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use intact::mirror::{Client, Server};

const FRAME_BYTES: usize = 640 * 480;

fn main() -> Result<(), Box<dyn Error>> {
    match env::args().nth(1) {
        None => produce(),
        Some(address) => Ok(read(&address)?),
    }
}

fn produce() -> Result<(), Box<dyn Error>> {
    let mut server = Server::bind("127.0.0.1:0", &vec![0; FRAME_BYTES])?;
    let address = server.local_addr().to_string();
    let mut reader = Command::new(env::current_exe()?).arg(address).spawn()?;
    let mut brightness = 0_u8;
    while reader.try_wait()?.is_none() {
        brightness = brightness.wrapping_add(1);
        let mut frame = server.draft(FRAME_BYTES)?;
        frame.fill(brightness);
        frame.publish();
        thread::sleep(Duration::from_millis(5));
    }
    assert!(reader.wait()?.success());
    Ok(())
}

fn read(address: &str) -> intact::Result<()> {
    let mut client = Client::connect(address)?;
    for _ in 0..10 {
        let version = client.sync()?;
        let frame = client.memory();
        // However busy the camera is, a frame is never a mix of two.
        assert!(frame.iter().all(|&pixel| pixel == frame[0]));
        println!("frame {version}: {} pixels of {}", frame.len(), frame[0]);
        thread::sleep(Duration::from_millis(30));
    }
    Ok(())
}
