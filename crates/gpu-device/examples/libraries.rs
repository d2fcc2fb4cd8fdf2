//! Shows which of NVIDIA's libraries are found, and where.

fn main() {
    for library in gpu_device::Library::ALL {
        match library.load() {
            Ok(loaded) => println!("{library}: {}", loaded.path().display()),
            Err(error) => println!("{error}"),
        }
    }
}
