//! A small ext4 file system on a loop device, which a test may fill, freeze, flip and break.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use super::{World, succeed};

pub struct Disk {
    pub path: PathBuf,
    image: PathBuf,
}

impl Disk {
    /// Moves the world's cache directory onto it. The loop device goes with the mount.
    pub fn for_cache(world: &mut World, bytes: usize) -> Self {
        let (path, image) = (world.root.join("disk"), world.root.join("disk.img"));
        File::create(&image).unwrap().set_len(bytes as u64).unwrap();
        succeed(Command::new("mkfs.ext4").args(["-q", "-m0", "-b4096"]).arg(&image));
        Self::mount(world, path, image)
    }

    /// Moves the cache directory to a copy that has only what has reached the device by now.
    pub fn after_power_cut(&self, world: &mut World) -> Self {
        let (path, image) =
            (self.path.with_added_extension("1"), self.image.with_added_extension("1"));
        std::fs::copy(&self.image, &image).unwrap();
        Self::mount(world, path, image)
    }

    fn mount(world: &mut World, path: PathBuf, image: PathBuf) -> Self {
        std::fs::create_dir(&path).unwrap();
        succeed(Command::new("mount").args(["-o", "loop,errors=continue"]).arg(&image).arg(&path));
        world.cache = path.join("cache");
        Self { path, image }
    }

    /// Every write hangs until `thaw`.
    pub fn freeze(&self) {
        succeed(Command::new("fsfreeze").arg("--freeze").arg(&self.path));
    }

    pub fn thaw(&self) {
        let _ = Command::new("fsfreeze").arg("--unfreeze").arg(&self.path).output();
    }

    /// Changes a bit of `page` under the file system, so that no timestamp shows it.
    pub fn flip(&self, page: &[u8]) {
        let image = std::fs::read(&self.image).unwrap();
        let at = image.chunks(4096).position(|chunk| chunk == page).unwrap() * 4096;
        let file = File::options().write(true).open(&self.image).unwrap();
        file.write_all_at(&[page[0] ^ 1], at as u64).unwrap();
    }

    /// Shrinks the device to nothing, so that all I/O fails with `EIO`.
    pub fn fail(&self) {
        let device = succeed(Command::new("findmnt").args(["-no", "SOURCE"]).arg(&self.path));
        File::options().write(true).open(&self.image).unwrap().set_len(4096).unwrap();
        succeed(Command::new("losetup").args(["--set-capacity", device.trim()]));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.thaw();
        let _ = rustix::mount::unmount(&self.path, rustix::mount::UnmountFlags::DETACH);
    }
}
