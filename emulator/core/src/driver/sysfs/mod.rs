//! The files under `/sys` and `/dev`, as a tree in memory.
//!
//! It hides whatever the machine really has at the same paths.

mod claim;
mod devices;
mod links;
mod processes;
mod topology;

use std::collections::BTreeMap;

pub use claim::emulated_path;

use super::Result;
use super::kernel::GpuIndex;
use super::memory::Budgets;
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
    ProcessVram(GpuIndex),
    NeighbourVram(GpuIndex),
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
pub(super) struct Tree(BTreeMap<String, Node>);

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
            node = self.0.get(&at).ok_or(Errno::ENOENT)?;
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

    /// What a directory lists, `.` and `..` first.
    pub fn children(&self, directory: &str) -> impl Iterator<Item = Entry> {
        let prefix = format!("{directory}/");
        let dots = [".", ".."].map(|name| entry(format!("{prefix}{name}"), &Node::Directory));
        // '0' is the character after '/'.
        let below = self.0.range(prefix.clone()..format!("{directory}0"));
        let children = below.filter(move |(path, _)| !path[prefix.len()..].contains('/'));
        dots.into_iter()
            .chain(children.map(|(path, node)| entry(path.clone(), node)))
    }
}
