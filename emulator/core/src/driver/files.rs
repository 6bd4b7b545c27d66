//! The process's descriptors that the driver has to follow.
//!
//! Each is a real descriptor, so it counts against the process's limit as it would on hardware.

use super::drm::ClientId;
use super::kernel::Kernel;
use super::memory::BufferId;
use super::observer::Reference;
use super::sysfs::{Counter, Node};
use super::{Entry, Fd, NewFile, Result};
use crate::Errno;

/// What a descriptor stands for.
#[derive(Clone)]
pub(super) enum File {
    Kfd,
    Render(ClientId),
    Dmabuf(BufferId),
    Counter(Counter),
    Directory { path: String, next: usize },
}

pub(super) struct Descriptor {
    file: File,
    identity: Option<u64>,
}

impl Kernel {
    pub fn open(&mut self, path: &str, write: bool, close_on_exec: bool) -> Result<Fd> {
        let (path, node) = self.tree.resolve(path, true)?;
        let node = node.clone();
        let create = |kernel: &Self, file| kernel.host.create(&path, file, close_on_exec);
        let (fd, file) = match node {
            Node::Kfd => {
                self.host.start_engines()?;
                self.add_own_process();
                (create(self, NewFile::Sized(0))?, File::Kfd)
            }
            Node::Render(gpu) => (
                create(self, NewFile::Sized(0))?,
                File::Render(self.new_client(gpu)),
            ),
            Node::Directory if write => return Err(Errno::EISDIR),
            Node::Directory => (
                create(self, NewFile::Directory)?,
                File::Directory { path, next: 0 },
            ),
            Node::Card(_) | Node::Link(_) => return Err(Errno::EACCES),
            _ if write => return Err(Errno::EACCES),
            Node::Text(text) => {
                return self.host.create(&path, NewFile::Text(&text), close_on_exec);
            }
            Node::Counter(counter) => {
                let text = self.counter_text(counter);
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

    /// What `fd` stands for. A descriptor that was closed behind our back is dropped here.
    pub fn file(&mut self, fd: Fd) -> Option<File> {
        let descriptor = self.descriptors.get(&fd)?;
        if descriptor.identity == self.host.identity(fd) {
            return Some(descriptor.file.clone());
        }
        self.close(fd, fd);
        None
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
        let path = match self.file(fd)? {
            File::Kfd => "/dev/kfd".to_owned(),
            File::Render(client) => {
                format!(
                    "/dev/dri/renderD{}",
                    self.clients[&client].gpu.render_minor()
                )
            }
            File::Directory { path, .. } => path,
            File::Dmabuf(_) | File::Counter(_) => return None,
        };
        self.tree.lookup(&path, true).ok()
    }

    pub fn next_entry(&mut self, fd: Fd) -> Option<Option<Entry>> {
        self.file(fd)?;
        let File::Directory { path, next } = &mut self.descriptors.get_mut(&fd)?.file else {
            return None;
        };
        *next += 1;
        Some(self.tree.children(path).nth(*next - 1))
    }

    pub fn rewind(&mut self, fd: Fd) {
        self.refresh_counter(fd);
        if let Some(File::Directory { next, .. }) =
            self.descriptors.get_mut(&fd).map(|d| &mut d.file)
        {
            *next = 0;
        }
    }

    /// Gives a counter's file the current figure, and says whether `fd` is a counter.
    pub fn refresh_counter(&mut self, fd: Fd) -> bool {
        let Some(File::Counter(counter)) = self.file(fd) else {
            return false;
        };
        let text = self.counter_text(counter);
        self.host.rewrite(fd, &text);
        true
    }

    fn counter_text(&mut self, counter: Counter) -> String {
        let bytes = match counter {
            Counter::Vram(gpu) => self.card_vram_used(gpu),
            Counter::VisibleVram(gpu) => self.card_visible_vram_used(gpu),
            Counter::Gtt(gpu) => self.gtt_used(gpu),
            Counter::ProcessVram(gpu) => self.gpus[gpu.0].process_vram_bytes,
            Counter::NeighbourVram(gpu) => self.budgets.neighbour(gpu, self.host.now()),
        };
        format!("{bytes}\n")
    }
}
