//! The process's descriptors that the driver has to follow.
//!
//! Each is a real descriptor, so it counts against the process's limit as it would on hardware.

use super::drm::ClientId;
use super::kernel::Kernel;
use super::memory::BufferId;
use super::observer::Reference;
use super::sysfs::{Counter, Node};
use super::{Entry, EntryKind, Fd, NewFile, Result};
use crate::Errno;

/// What a descriptor stands for.
#[derive(Clone)]
pub(super) enum File {
    Kfd,
    /// `/dev/kfd` as an ancestor of the process opened it.
    InheritedKfd,
    Render(ClientId),
    Dmabuf(BufferId),
    Counter(Counter),
    /// With the path of the entry that was last read.
    Directory {
        path: String,
        last: Option<String>,
    },
}

pub(super) struct Descriptor {
    pub file: File,
    identity: Option<u64>,
}

impl Kernel {
    pub fn open(&mut self, path: &str, write: bool, close_on_exec: bool) -> Result<Fd> {
        let view = self.view(path);
        let (path, node) = view.resolve(path, true)?;
        let node = node.clone();
        let create = |kernel: &Self, file| kernel.host.create(&path, file, close_on_exec);
        let (fd, file) = match node {
            Node::Kfd => {
                self.host.start_engines()?;
                let fd = create(self, NewFile::Empty)?;
                self.has_opened_kfd = true;
                self.device.transaction(|shared| shared.open_kfd());
                (fd, File::Kfd)
            }
            Node::Render(gpu) => (
                create(self, NewFile::Empty)?,
                File::Render(self.new_client(gpu)),
            ),
            Node::Directory if write => return Err(Errno::EISDIR),
            Node::Directory => (
                create(self, NewFile::Directory)?,
                File::Directory { path, last: None },
            ),
            Node::Card(_) | Node::Link(_) => return Err(Errno::EACCES),
            _ if write => return Err(Errno::EACCES),
            Node::Text(text) => {
                return self.host.create(&path, NewFile::Text(&text), close_on_exec);
            }
            Node::Counter(counter) => {
                let text = self.device.read(|shared| counter.text(shared));
                (
                    self.host
                        .create(&path, NewFile::Text(&text), close_on_exec)?,
                    File::Counter(counter),
                )
            }
        };
        self.install(fd, file);
        Ok(fd)
    }

    /// Makes `fd` stand for `file`, which it keeps alive.
    pub fn install(&mut self, fd: Fd, file: File) {
        match file {
            File::Render(client) => self.client_mut(client).references += 1,
            File::Dmabuf(buffer) => {
                self.buffers.retain(buffer, 1);
                self.observe_reference(Reference::Dmabuf(fd), buffer, 1);
            }
            _ => {}
        }
        self.close(fd, fd);
        self.descriptors.insert(
            fd,
            Descriptor {
                file,
                identity: self.host.identity(fd),
            },
        );
        self.host.watch(fd, true);
    }

    /// What `fd` stands for. A descriptor that was closed behind our back is dropped here, and a
    /// dmabuf that came from another process is recognised.
    pub fn file(&mut self, fd: Fd) -> Option<File> {
        if let Some(descriptor) = self.descriptors.get(&fd) {
            let is_current = match descriptor.file {
                File::Dmabuf(id) => self.host.token_of(fd) == Some(self.buffers[id].token),
                _ => descriptor.identity == self.host.identity(fd),
            };
            if is_current {
                return Some(descriptor.file.clone());
            }
            self.close(fd, fd);
        }
        let file = File::Dmabuf(self.hold_buffer(self.host.token_of(fd)?)?);
        self.install(fd, file.clone());
        Some(file)
    }

    pub fn duplicate(&mut self, original: Fd, copy: Fd) {
        match self.file(original) {
            Some(file) => self.install(copy, file),
            None => self.close(copy, copy),
        }
    }

    pub fn close(&mut self, first: Fd, last: Fd) {
        while let Some((&fd, _)) = self
            .descriptors
            .range(first..)
            .next()
            .filter(|(fd, _)| **fd <= last)
        {
            self.host.watch(fd, false);
            match self
                .descriptors
                .remove(&fd)
                .map(|descriptor| descriptor.file)
            {
                Some(File::Render(client)) => self.release_client(client),
                Some(File::Dmabuf(buffer)) => {
                    self.observe_reference(Reference::Dmabuf(fd), buffer, -1);
                    self.release_buffer(buffer, 1);
                }
                _ => {}
            }
        }
    }

    pub fn describe(&mut self, fd: Fd) -> Option<Entry> {
        // Looking at a dmabuf must not start us following it: another thread may be closing it.
        if let Some(token) = self.host.token_of(fd) {
            let buffer = (self.device).transaction(|shared| shared.find_buffer(token))?;
            return Some(Entry {
                path: format!("/dmabuf:{:x}", buffer.offset),
                kind: EntryKind::Dmabuf(buffer.bytes),
            });
        }
        let path = match self.file(fd)? {
            File::Kfd | File::InheritedKfd => "/dev/kfd".to_owned(),
            File::Render(client) => {
                format!(
                    "/dev/dri/renderD{}",
                    self.clients[&client].gpu.render_minor()
                )
            }
            File::Directory { path, .. } => path,
            File::Dmabuf(_) | File::Counter(_) => return None,
        };
        self.view(&path).lookup(&path, true).ok()
    }

    pub fn next_entry(&mut self, fd: Fd) -> Option<Option<Entry>> {
        let File::Directory { path, last } = self.file(fd)? else {
            return None;
        };
        let entry = self.view(&path).child_after(&path, last.as_deref());
        let last = entry.as_ref().map(|entry| entry.path.clone()).or(last);
        self.descriptors.get_mut(&fd)?.file = File::Directory { path, last };
        Some(entry)
    }

    pub fn rewind(&mut self, fd: Fd) {
        self.refresh_counter(fd, || ());
        if let Some(File::Directory { last, .. }) =
            self.descriptors.get_mut(&fd).map(|d| &mut d.file)
        {
            *last = None;
        }
    }

    /// If `fd` is a counter, gives its file the current figure and runs `read`. That is one
    /// transaction, since a child of `fork` shares the file.
    pub fn refresh_counter<T>(&mut self, fd: Fd, read: impl FnOnce() -> T) -> Option<T> {
        let File::Counter(counter) = self.file(fd)? else {
            return None;
        };
        Some(self.device.read(|shared| {
            self.host.rewrite(fd, &counter.text(shared));
            read()
        }))
    }
}
