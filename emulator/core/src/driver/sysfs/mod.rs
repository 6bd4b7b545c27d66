//! The files under `/sys` and `/dev`, as a tree in memory.
//!
//! It hides whatever the machine really has at the same paths.

mod claim;
mod devices;
mod links;
mod processes;
mod topology;

use std::collections::BTreeMap;
use std::ops::Bound::Excluded;

pub use claim::emulated_path;

use super::Result;
use super::device::{Budgets, ProcessId, Transaction};
use super::kernel::GpuIndex;
use crate::{Errno, Profile};

const KFD: &str = "/sys/devices/virtual/kfd/kfd";
const DRM_MAJOR: u32 = 226;
const KFD_MAJOR: u32 = 235;
const MOST_LINKS: u32 = 40;

/// A figure that changes.
#[derive(Debug, Clone, Copy)]
pub(super) enum Counter {
    Vram(GpuIndex),
    VisibleVram(GpuIndex),
    Gtt(GpuIndex),
    ProcessVram(ProcessId, GpuIndex),
    NeighbourVram(GpuIndex),
}

impl Counter {
    pub fn text(self, shared: &Transaction<'_>) -> String {
        let bytes = match self {
            Self::Vram(gpu) => shared.card_vram_used(gpu),
            Self::VisibleVram(gpu) => shared.card_visible_vram_used(gpu),
            Self::Gtt(gpu) => shared.gtt_used(gpu),
            Self::ProcessVram(process, gpu) => shared.process_vram(process, gpu),
            Self::NeighbourVram(gpu) => shared.neighbour(gpu),
        };
        format!("{bytes}\n")
    }
}

#[derive(Debug, Clone)]
pub(super) enum Node {
    Directory,
    Text(String),
    Counter(Counter),
    Link(String),
    Kfd,
    Render(GpuIndex),
    /// The primary node, which compute programs have no need to open.
    Card(GpuIndex),
}

/// Something in the tree.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Its absolute path, through no link.
    pub path: String,
    /// What it is.
    pub kind: EntryKind,
}

/// The kinds of [`Entry`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EntryKind {
    /// A directory.
    Directory,
    /// A read-only file.
    File,
    /// A symbolic link to this path.
    Link(String),
    /// A character device, with its major and minor numbers.
    Device(u32, u32),
    /// A dmabuf of this many bytes, which only a descriptor leads to.
    Dmabuf(u64),
}

fn entry(path: String, node: &Node) -> Entry {
    let kind = match node {
        Node::Directory => EntryKind::Directory,
        Node::Text(_) | Node::Counter(_) => EntryKind::File,
        Node::Link(target) => EntryKind::Link(target.clone()),
        Node::Kfd => EntryKind::Device(KFD_MAJOR, 0),
        Node::Render(gpu) => EntryKind::Device(DRM_MAJOR, gpu.render_minor()),
        Node::Card(gpu) => EntryKind::Device(DRM_MAJOR, gpu.0 as u32),
    };
    Entry { path, kind }
}

/// Nodes by absolute path.
#[derive(Default)]
pub(super) struct Tree(BTreeMap<String, Node>);

/// The tree at one moment.
pub(super) struct View<'a> {
    fixed: &'a Tree,
    /// The directories of the processes.
    changing: Tree,
}

impl Tree {
    pub fn new(profile: &Profile, budgets: &Budgets, ram_bytes: u64, cpus: u32) -> Self {
        let mut tree = Self(BTreeMap::from([(String::new(), Node::Directory)]));
        devices::add(&mut tree, profile, budgets);
        topology::add(&mut tree, profile, budgets, ram_bytes, cpus);
        tree
    }

    fn add(&mut self, path: String, node: Node) {
        if let Some((parent, _)) = path.rsplit_once('/')
            && !self.0.contains_key(parent)
        {
            self.add(parent.to_owned(), Node::Directory);
        }
        self.0.insert(path, node);
    }

    fn text(&mut self, path: String, line: impl std::fmt::Display) {
        self.add(path, Node::Text(format!("{line}\n")));
    }

    /// Links `path` to the absolute path `target`, relatively as sysfs does.
    fn link(&mut self, path: String, target: &str) {
        let (from, to): (Vec<_>, Vec<_>) = (path.split('/').collect(), target.split('/').collect());
        let shared = from
            .iter()
            .zip(&to[..to.len() - 1])
            .take_while(|(a, b)| a == b)
            .count();
        let relative = "../".repeat(from.len() - 1 - shared) + &to[shared..].join("/");
        self.add(path, Node::Link(relative));
    }
}

impl View<'_> {
    pub fn resolve(&self, path: &str, follow: bool) -> Result<(String, &Node)> {
        let mut ahead: Vec<&str> = path.rsplit('/').collect();
        let (mut at, mut node, mut links) = (String::new(), &Node::Directory, 0);
        while let Some(name) = ahead.pop() {
            if !matches!(node, Node::Directory) {
                return Err(Errno::ENOTDIR);
            }
            let parent = at.len();
            match name {
                "" | "." => continue,
                ".." => at.truncate(at.rfind('/').unwrap_or(0)),
                _ => at.extend(["/", name]),
            }
            node = (self.fixed.0.get(&at).or_else(|| self.changing.0.get(&at)))
                .ok_or(Errno::ENOENT)?;
            if let Node::Link(target) = node
                && (follow || !ahead.is_empty())
            {
                links += 1;
                if links > MOST_LINKS {
                    return Err(Errno::ENOENT);
                }
                at.truncate(parent);
                ahead.extend(target.rsplit('/'));
                node = &Node::Directory;
            }
        }
        Ok((at, node))
    }

    pub fn lookup(&self, path: &str, follow: bool) -> Result<Entry> {
        self.resolve(path, follow)
            .map(|(path, node)| entry(path, node))
    }

    /// What a directory lists after the path `last`. It begins with `.` and `..`.
    pub fn child_after(&self, directory: &str, last: Option<&str>) -> Option<Entry> {
        let prefix = format!("{directory}/");
        let dots = |name| Some(entry(format!("{prefix}{name}"), &Node::Directory));
        let Some(last) = last else { return dots(".") };
        if last[prefix.len()..] == *"." {
            return dots("..");
        }
        // '0' is the character after '/'.
        let end = format!("{directory}0");
        let children = [self.fixed, &self.changing].into_iter().filter_map(|tree| {
            let mut below = tree.0.range::<str, _>((Excluded(last), Excluded(&*end)));
            below.find(|(path, _)| !path[prefix.len()..].contains('/'))
        });
        let first = children.min_by_key(|&(path, _)| path);
        first.map(|(path, node)| entry(path.clone(), node))
    }
}
