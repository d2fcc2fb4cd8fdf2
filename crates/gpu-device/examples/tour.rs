//! Shows the libraries and GPUs, then checks one GPU and profiles a round trip to it.
//!
//! Usage: `tour [INDEX or UUID]`

use gpu_device::{Device, DeviceId, Library, PinnedBuffer};

fn main() -> anyhow::Result<()> {
    let id: DeviceId = std::env::args().nth(1).as_deref().unwrap_or("0").parse()?;
    for library in Library::ALL {
        match library.load() {
            Ok(loaded) => println!("{library}: {}", loaded.path().display()),
            Err(error) => println!("{error}"),
        }
    }
    for info in gpu_device::devices()? {
        println!("{info}, {}", info.uuid());
    }

    let device = Device::options().profile(true).open(id)?;
    device.check_health()?;
    let stream = device.stream()?;
    let mut host = PinnedBuffer::from_slice(device.context(), &vec![1.5f32; 1 << 24])?;
    let mut on_gpu = device.allocator().zeroed(&stream, host.len())?;
    for _ in 0..10 {
        let upload = device.profiler().scope("upload 64 MiB", &stream);
        host.copy_to_device(&stream, &mut on_gpu)?;
        drop(upload);
        let _download = device.profiler().scope("download 64 MiB", &stream);
        host.copy_from_device(&stream, &on_gpu)?;
    }
    println!("{}", device.profiler().report()?);
    Ok(())
}
