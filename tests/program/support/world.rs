//! One test's own directory, mount namespace and node.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::Signal;
use serde_json::Value;

use super::{Bucket, Process, Watched, eventually, files_under, succeed};

const LIFE_THAT_COUNTS: Duration = Duration::from_millis(110);

pub struct World {
    pub root: PathBuf,
    pub cache: PathBuf,
    pub mnt: PathBuf,
    /// All that `tierio` sees of the environment.
    pub env: BTreeMap<&'static str, String>,
    pub program: PathBuf,
    pub user: Option<u32>,
    /// Each node's supervisor and serving process.
    nodes: RefCell<Vec<[Watched; 2]>>,
    served: RefCell<Vec<Process>>,
    _directory: tempfile::TempDir,
}

impl World {
    /// Must come first in a test. The thread gets its own mounts, so none can be left behind, and
    /// its own descriptors, so no other test's child keeps one of them busy.
    pub fn new() -> Self {
        nix::sched::unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FILES)
            .expect("these tests need root; use `make test`");
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::REC | MountPropagationFlags::PRIVATE,
        )
        .unwrap();
        // A node whose disk fails leaves a note there.
        rustix::mount::mount("tmpfs", "/dev/shm", "tmpfs", MountFlags::empty(), None).unwrap();
        Self::another()
    }

    /// For a second node, in a test that has a world already.
    pub fn another() -> Self {
        let directory = tempfile::Builder::new().prefix("tierio-").tempdir_in("/var/tmp").unwrap();
        let root = directory.path().canonicalize().unwrap();
        std::fs::set_permissions(&root, PermissionsExt::from_mode(0o755)).unwrap();
        let env = [
            ("PATH", "/usr/bin:/bin".into()),
            ("HOME", root.join("home").display().to_string()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ];
        Self {
            cache: root.join("cache"),
            mnt: root.join("mnt"),
            root,
            env: env.into(),
            program: env!("CARGO_BIN_EXE_tierio").into(),
            user: None,
            nodes: RefCell::default(),
            served: RefCell::default(),
            _directory: directory,
        }
    }

    pub fn with_bucket() -> (Self, Bucket) {
        let mut world = Self::new();
        let bucket = Bucket::start();
        world.use_s3(&bucket.server.url(), "tester", "dummy-secret");
        (world, bucket)
    }

    pub fn use_s3(&mut self, url: &str, key: &str, secret: &str) {
        self.set("AWS_ENDPOINT_URL", url);
        self.set("AWS_ACCESS_KEY_ID", key);
        self.set("AWS_SECRET_ACCESS_KEY", secret);
    }

    pub fn set(&mut self, name: &'static str, value: impl AsRef<OsStr>) {
        self.env.insert(name, value.as_ref().to_str().unwrap().into());
    }

    /// Takes the place of `/etc/hosts` for this test.
    pub fn set_hosts(&self, lines: &str) {
        std::fs::write(self.root.join("hosts"), lines).unwrap();
        rustix::mount::mount_bind(self.root.join("hosts"), "/etc/hosts").unwrap();
    }

    /// Any program, with this world's user, directory and environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("TIERIO_CACHE_DIR", &self.cache)
            .envs(&self.env)
            .current_dir(&self.root);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub fn tierio(&self, args: &[&str]) -> Command {
        let mut command = self.command(&self.program);
        command.args(args);
        command
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        succeed(&mut self.tierio(args))
    }

    /// Asserts exit status 2 and one line of error that has every one of `words`.
    #[track_caller]
    pub fn refused(&self, args: &[&str], words: &[&str]) -> String {
        let output = self.tierio(args).output().unwrap();
        if output.status.success() {
            self.adopt_node();
        }
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (output.status.code(), error.lines().count()),
            (Some(2), 1),
            "{args:?}: {error}"
        );
        for word in words {
            assert!(error.contains(word), "{args:?}: no {word:?} in {error}");
        }
        error
    }

    /// As `refused`, for a first mount, which must leave nothing behind.
    #[track_caller]
    pub fn mount_refused(&self, origin: &str, options: &[&str], words: &[&str]) -> String {
        let existed = self.mnt.exists();
        let error = self.refused(&[&["mount", origin, "mnt"], options].concat(), words);
        assert!(self.mounts().is_empty() && !self.has_node(), "something is left after: {error}");
        assert_eq!(self.mnt.exists(), existed);
        error
    }

    #[track_caller]
    pub fn mount(&self, origin: &str, options: &[&str]) {
        self.run(&[&["mount", origin, "mnt"], options].concat());
        self.adopt_node();
    }

    #[track_caller]
    pub fn unmount(&self) {
        self.run(&["unmount", "mnt"]);
    }

    /// Evicts files from the node and from the page cache, so that they are fetched again.
    #[track_caller]
    pub fn evict(&self, path: &str) {
        super::drop_pages(&self.root.join(path));
        self.run(&["evict", path]);
    }

    /// Makes sure that the running node ends with the test.
    pub fn adopt_node(&self) {
        let node = &self.json("stats")["node"];
        let processes =
            ["supervisor_pid", "pid"].map(|name| Watched::new(node[name].as_u64().unwrap()));
        self.nodes.borrow_mut().push(processes);
    }

    /// Kills the serving process alone, and returns once another serves.
    pub fn crash(&self) {
        self.kill_serving_process();
        self.adopt_node();
    }

    pub fn kill_serving_process(&self) {
        let nodes = self.nodes.borrow();
        let [_, serving] = nodes.last().unwrap();
        // A node that is given no time at all is given up.
        std::thread::sleep(LIFE_THAT_COUNTS.saturating_sub(serving.since.elapsed()));
        serving.signal(Signal::KILL);
        serving.await_exit();
    }

    /// Crashes the node, and keeps its supervisor from starting another process during `pause`.
    pub fn crash_for(&self, pause: impl FnOnce()) {
        let signal = |signal| self.nodes.borrow().last().unwrap()[0].signal(signal);
        signal(Signal::STOP);
        self.kill_serving_process();
        pause();
        signal(Signal::CONT);
        self.adopt_node();
    }

    #[track_caller]
    pub fn upgrade(&self) {
        self.run(&["upgrade"]);
        self.adopt_node();
    }

    /// Starts a node without a mount, whose log goes outside its cache directory.
    #[track_caller]
    pub fn serve(&self, options: &[&str]) {
        let log = File::create(self.root.join("serve.log")).unwrap();
        let mut node = Process::start(self.tierio(&[&["serve"], options].concat()).stderr(log));
        let pid = format!("\"supervisor_pid\": {},", node.0.id());
        eventually("the node answers", || {
            assert!(node.is_running(), "the node has ended");
            let stats = self.tierio(&["stats", "--json"]).output().unwrap();
            String::from_utf8_lossy(&stats.stdout).contains(&pid)
        });
        self.adopt_node();
        self.served.borrow_mut().push(node);
    }

    #[track_caller]
    pub fn restart(&self, signal: Signal, options: &[&str]) {
        self.signal_node(signal);
        self.serve(options);
    }

    /// `KILL` ends the whole node, as a failure of its machine does.
    pub fn send_node(&self, signal: Signal) {
        let nodes = self.nodes.borrow();
        let [supervisor, serving] = nodes.last().unwrap();
        if [Signal::STOP, Signal::CONT].contains(&signal) { serving } else { supervisor }
            .signal(signal);
    }

    /// Returns once every thread of the serving process has stopped.
    pub fn freeze_node(&self) {
        self.send_node(Signal::STOP);
        eventually("the node has stopped", || self.nodes.borrow().last().unwrap()[1].is_stopped());
    }

    /// Returns once that has ended the node.
    pub fn signal_node(&self, signal: Signal) {
        self.send_node(signal);
        eventually("the node is gone", || !self.has_node());
        if signal == Signal::KILL {
            self.nodes.borrow().last().unwrap().iter().for_each(Watched::await_exit);
        }
    }

    /// Each of the serving process's threads, with its state and how long it has run.
    pub fn schedules(&self) -> Vec<(bool, String)> {
        let tasks =
            PathBuf::from(format!("/proc/{}/task", self.nodes.borrow().last().unwrap()[1].pid));
        let describe = |task: String| {
            let read = |name| std::fs::read_to_string(tasks.join(&task).join(name)).ok();
            // The kernel keeps one io_uring worker, and wakes it every five seconds by itself.
            let stat = read("stat").filter(|stat| !stat.contains("(iou-wrk"))?;
            Some((stat.contains(") S "), read("schedstat")?))
        };
        super::names_in(&tasks).into_iter().filter_map(describe).collect()
    }

    /// Returns once the node has done all that it is going to do unless it is prompted: every thread
    /// sleeps, and none has run since the last look.
    #[track_caller]
    pub fn await_idle(&self) {
        let mut before = Vec::new();
        eventually("the node is idle", || {
            let last = std::mem::replace(&mut before, self.schedules());
            last == before && last.iter().all(|(is_asleep, _)| *is_asleep)
        });
    }

    pub fn has_node(&self) -> bool {
        File::open(self.cache.join("node.lock")).is_ok_and(|lock| lock.try_lock().is_err())
    }

    pub fn mounts(&self) -> Vec<PathBuf> {
        let table = std::fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
        let ours = table.lines().filter(|line| line.contains(" - fuse.tierio "));
        let paths = ours.map(|line| PathBuf::from(line.split(' ').nth(4).unwrap()));
        paths.filter(|path| path.starts_with(&self.root)).collect()
    }

    pub fn detach_mounts(&self) {
        for mount in self.mounts().iter().rev() {
            let _ = rustix::mount::unmount(mount, UnmountFlags::DETACH);
        }
    }

    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.run(&[command, "--json"])).unwrap()
    }

    #[track_caller]
    pub fn stat(&self, pointer: &str) -> usize {
        let number = self.json("stats").pointer(pointer).and_then(Value::as_u64);
        number.unwrap_or_else(|| panic!("no {pointer} in stats")).try_into().unwrap()
    }

    /// Not from the text of `stats`, where any number may have the same digits.
    pub fn is_upload_refused(&self) -> bool {
        self.json("stats")["owed"]["origins"][0]["error"].to_string().contains("403 Forbidden")
    }

    /// The names of the files on the cache's disk that are whole.
    pub fn complete(&self) -> Vec<String> {
        let files = self.json("ls");
        let complete = files.as_array().unwrap().iter().filter(|file| file["complete"] == true);
        complete
            .map(|file| file["name"].as_str().unwrap().rsplit('/').next().unwrap().into())
            .collect()
    }

    /// Waits for a line of the log that has `text`, and gives the first. A node queues its lines,
    /// so they can arrive after its answer.
    #[track_caller]
    pub fn await_logged(&self, text: &str) -> String {
        let mut found = None;
        eventually(&format!("the log has {text:?}"), || {
            let log = self.log_so_far();
            let mut whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            found = whole_lines.find(|line| line.contains(text)).map(String::from);
            found.is_some()
        });
        found.unwrap()
    }

    /// As `await_logged`, for what must not be repeated.
    #[track_caller]
    pub fn await_logged_once(&self, text: &str) -> String {
        let line = self.await_logged(text);
        let lines = self.log_so_far().lines().filter(|line| line.contains(text)).count();
        assert_eq!(lines, 1, "{text:?} is repeated");
        line
    }

    /// Only for what must be absent: see `await_logged`.
    pub fn log_so_far(&self) -> String {
        let files = [self.cache.join("node.log"), self.root.join("serve.log")];
        files.map(|file| std::fs::read_to_string(file).unwrap_or_default()).concat()
    }

    pub fn node_status(&self, field: &str) -> usize {
        self.status_of("/node/pid", field)
    }

    pub fn supervisor_status(&self, field: &str) -> usize {
        self.status_of("/node/supervisor_pid", field)
    }

    fn status_of(&self, pid: &str, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.stat(pid))).unwrap();
        status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn mirror_files(&self, extension: &str) -> Vec<PathBuf> {
        let files = files_under(&self.cache.join("mirrors")).into_iter();
        files.filter(|path| path.extension().is_some_and(|e| e == extension)).collect()
    }

    #[track_caller]
    pub fn assert_nowhere(&self, secret: &str) {
        let has = |path: &Path| {
            String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(secret)
        };
        assert_eq!(files_under(&self.cache).into_iter().find(|path| has(path)), None);
        assert!(!has("/proc/thread-self/mountinfo".as_ref()));
        if self.has_node() {
            let pid = self.stat("/node/pid");
            assert!(
                !has(format!("/proc/{pid}/environ").as_ref())
                    && !has(format!("/proc/{pid}/cmdline").as_ref())
            );
            assert!(!format!("{}{}", self.json("stats"), self.json("ls")).contains(secret));
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the node's log:\n{}", self.log_so_far());
        }
        self.nodes.borrow().iter().for_each(|[supervisor, _]| supervisor.signal(Signal::KILL));
        self.detach_mounts();
    }
}
