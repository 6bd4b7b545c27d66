//! The keys of the operations that make one object from another.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AgentRef, ExportFlag, Name, OneOrMore, Ref, Size};

keywords! {
    /// The call that imports a descriptor.
    pub enum ImportVia: "way to import" {
        /// `hsa_amd_interop_map_buffer`.
        Interop = "interop",
        /// `hsa_amd_vmem_import_shareable_handle`.
        Vmem = "vmem",
    }
}

keys! {
    /// The keys of `retain`.
    pub struct Retain {
        /// The group that the references join.
        pub name: Name,
        /// The mappings.
        pub from: Ref,
        /// Which address of each mapping to pass. The default is 0.
        pub offset: Option<Size>,
    }

    /// The keys of `export`.
    pub struct Export {
        /// The group that the descriptors join.
        pub name: Name,
        /// The handles or blocks.
        pub from: Ref,
        /// For blocks: the flags to export with, by `hsa_amd_portable_export_dmabuf_v2`.
        pub flags: Option<OneOrMore<ExportFlag>>,
        /// Where in each block to start. The default is 0.
        pub offset: Option<Size>,
        /// How much to pass. The default is all that follows.
        pub size: Option<Size>,
    }

    /// The keys of `import`.
    pub struct Import {
        /// The group that the handles or blocks join.
        pub name: Name,
        /// The descriptors.
        pub from: Ref,
        /// The call. The default is the one that goes with each descriptor's export.
        pub via: Option<ImportVia>,
    }

    /// The keys of `ipc-create`.
    pub struct IpcCreate {
        /// The group that the IPC handles join.
        pub name: Name,
        /// The blocks.
        pub from: Ref,
        /// Where in each block to start. The default is 0.
        pub offset: Option<Size>,
        /// How much to pass. The default is all that follows.
        pub size: Option<Size>,
    }

    /// The keys of `ipc-attach`.
    pub struct IpcAttach {
        /// The group that the attached blocks join.
        pub name: Name,
        /// The IPC handles; or blocks, of which it first makes handles.
        pub from: Ref,
        /// Who gets access; with an empty list, every GPU. The default is the memory's own GPU.
        pub agents: Option<OneOrMore<AgentRef>>,
        /// The length to pass. The default is each block's.
        pub size: Option<Size>,
    }
}
