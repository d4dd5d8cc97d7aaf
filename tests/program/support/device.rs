//! A loop device that a test may break, unplug and plug in again.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{World, succeed};

/// It goes with its last user, however the test ends.
pub struct Loop {
    pub path: String,
    pub image: PathBuf,
    sector_bytes: usize,
    _held: File,
}

/// A little larger than `bytes`. A node looks for a lost device among those of its very size, and
/// so never opens another test's.
pub fn blank_file(path: &Path, bytes: usize) {
    let bytes = bytes + 4096 * fastrand::usize(1..1400);
    File::create(path).unwrap().set_len(bytes as u64).unwrap();
}

impl Loop {
    pub fn new(world: &World, name: &str, bytes: usize) -> Self {
        Self::with_sectors(world.root.join(name), bytes, 512)
    }

    pub fn with_sectors(image: PathBuf, bytes: usize, sector_bytes: usize) -> Self {
        blank_file(&image, bytes);
        Self::over(image, sector_bytes)
    }

    fn over(image: PathBuf, sector_bytes: usize) -> Self {
        let mut losetup = Command::new("losetup");
        losetup.args([
            "--find",
            "--show",
            "--partscan",
            "--sector-size",
            &sector_bytes.to_string(),
        ]);
        let path = succeed(losetup.arg(&image)).trim().to_owned();
        let held = File::open(&path).unwrap();
        succeed(Command::new("losetup").args(["--detach", &path]));
        Self { path, image, sector_bytes, _held: held }
    }

    pub fn as_class(&self, class: &str) -> String {
        format!("{}:{class}", self.path)
    }

    /// Its path. The table on the device is a real one too.
    pub fn partition(&self, bytes: usize) -> String {
        let sectors = [2048, u32::try_from(bytes / 512).unwrap() + fastrand::u32(1..2000)];
        let entry = [[0; 4], [0x83, 0, 0, 0], sectors[0].to_le_bytes(), sectors[1].to_le_bytes()];
        self.write_at(entry.as_flattened(), 446);
        self.write_at(b"\x55\xaa", 510);
        succeed(
            Command::new("addpart").args([&self.path, "1"]).args(sectors.map(|n| n.to_string())),
        );
        format!("{}p1", self.path)
    }

    pub fn write_at(&self, bytes: &[u8], at: usize) {
        File::options()
            .write(true)
            .open(&self.image)
            .unwrap()
            .write_all_at(bytes, at as u64)
            .unwrap();
    }

    pub fn bytes(&self) -> Vec<u8> {
        std::fs::read(&self.image).unwrap()
    }

    pub fn allocated_bytes(&self) -> usize {
        usize::try_from(self.image.metadata().unwrap().blocks()).unwrap() * 512
    }

    fn resize(&self, bytes: u64) {
        File::options().write(true).open(&self.image).unwrap().set_len(bytes).unwrap();
        succeed(Command::new("losetup").args(["--set-capacity", &self.path]));
    }

    fn unplugged(&self) -> PathBuf {
        self.image.with_added_extension("unplugged")
    }

    /// Shrinks it to nothing, so that all I/O fails. Writes that overlap this may be lost.
    pub fn unplug(&self) {
        succeed(Command::new("cp").arg(&self.image).arg(self.unplugged()));
        self.resize(0);
    }

    pub fn plug_in(&self) {
        let mut image = File::options().write(true).open(&self.image).unwrap();
        let bytes = std::io::copy(&mut File::open(self.unplugged()).unwrap(), &mut image);
        self.resize(bytes.unwrap());
    }

    /// Under another name.
    pub fn plug_in_elsewhere(&self) -> Self {
        Self::over(self.unplugged(), self.sector_bytes)
    }
}
