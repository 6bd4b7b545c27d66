//! Attributes of shared virtual memory, against a model that keeps them page by page.

use proptest::prelude::*;

use super::host::{FakeHost, Machine};
use super::{Process, seeded};
use crate::driver::abi::Layout;
use crate::driver::abi::kfd::svm_attribute::{
    ACCESS, ACCESS_IN_PLACE, CLR_FLAGS, GRANULARITY, NO_ACCESS, PREFERRED_LOC, PREFETCH_LOC,
    SET_FLAGS,
};
use crate::driver::abi::kfd::svm_location::{SYSMEM, UNDEFINED};
use crate::driver::abi::kfd::{Svm, SvmAttribute, XnackMode, alloc_flags, svm_flags, svm_op};
use crate::driver::kernel::GpuIndex;
use crate::driver::{Caller, Driver, PAGE, Result};
use crate::{Call, Errno, Launch};

const BASE: u64 = 1 << 40;
const PAGES: usize = 12;

type Attribute = (u32, u32);

impl Process {
    fn svm(&self, op: u32, start: u64, pages: u64, list: &[Attribute]) -> Result<Vec<Attribute>> {
        let (size, attributes) = (pages * PAGE, list.len() as u32);
        let mut bytes = Svm {
            start,
            size,
            op,
            attributes,
        }
        .to_bytes();
        for &(kind, value) in list {
            bytes.extend(SvmAttribute { kind, value }.to_bytes());
        }
        self.raw(&mut Caller::default(), Call::Svm, &mut bytes)?;
        let answers = bytes[Svm::BYTES..].chunks(SvmAttribute::BYTES);
        Ok(answers
            .map(SvmAttribute::decode)
            .map(|it| (it.kind, it.value))
            .collect())
    }
}

fn gpu_id() -> u32 {
    GpuIndex(1).id()
}

#[derive(Clone, Copy)]
struct Page {
    preferred: u32,
    prefetch: u32,
    access: u32,
    flags: u32,
    granularity: u32,
}

impl Page {
    fn new(xnack: bool) -> Self {
        Self {
            preferred: UNDEFINED,
            prefetch: UNDEFINED,
            access: if xnack { ACCESS } else { NO_ACCESS },
            flags: svm_flags::HOST_ACCESS | svm_flags::COHERENT,
            granularity: 9,
        }
    }

    fn set(&mut self, (kind, value): Attribute) {
        match kind {
            PREFERRED_LOC => self.preferred = value,
            PREFETCH_LOC => self.prefetch = value,
            SET_FLAGS => self.flags |= value,
            CLR_FLAGS => self.flags &= !value,
            GRANULARITY => self.granularity = value.min(63),
            _ => self.access = kind,
        }
    }
}

/// What a query of every attribute gives for these pages.
fn common(pages: &[Page]) -> [Attribute; 6] {
    let values = |field: fn(&Page) -> u32| pages.iter().map(field);
    let agreed = |field: fn(&Page) -> u32, otherwise| {
        let first = field(&pages[0]);
        if values(field).all(|it| it == first) {
            first
        } else {
            otherwise
        }
    };
    [
        (PREFERRED_LOC, agreed(|it| it.preferred, UNDEFINED)),
        (PREFETCH_LOC, agreed(|it| it.prefetch, UNDEFINED)),
        (agreed(|it| it.access, NO_ACCESS), gpu_id()),
        (SET_FLAGS, values(|it| it.flags).fold(!0, |a, b| a & b)),
        (CLR_FLAGS, values(|it| !it.flags).fold(!0, |a, b| a & b)),
        (GRANULARITY, values(|it| it.granularity).min().unwrap()),
    ]
}

fn attribute() -> impl Strategy<Value = Attribute> {
    let one_of = |values: &[u32]| prop::sample::select(values.to_vec());
    prop_oneof![
        (Just(PREFERRED_LOC), one_of(&[SYSMEM, UNDEFINED, gpu_id()])),
        (Just(PREFETCH_LOC), one_of(&[SYSMEM, gpu_id()])),
        (
            one_of(&[ACCESS, ACCESS_IN_PLACE, NO_ACCESS]),
            Just(gpu_id())
        ),
        (one_of(&[SET_FLAGS, CLR_FLAGS]), 0..256u32),
        (Just(GRANULARITY), 0..100u32),
    ]
}

fn span() -> impl Strategy<Value = std::ops::Range<usize>> {
    (0..PAGES, 0..PAGES).prop_map(|(a, b)| a.min(b)..a.max(b) + 1)
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_query_gives_what_the_pages_with_attributes_have_in_common(xnack: bool, steps in prop::collection::vec(
        (span(), prop::option::weighted(0.8, prop::collection::vec(attribute(), 0..4)), span()), 0..30,
    )) {
        let process = Process::on("mi300x-8");
        process.call(Call::SetXnackMode, XnackMode { enabled: xnack.into() }).unwrap();
        let address = |page| BASE + page as u64 * PAGE;
        let mut pages = [None; PAGES];
        for (changed, attributes, asked) in steps {
            if let Some(attributes) = attributes {
                process.svm(svm_op::SET_ATTR, address(changed.start), changed.len() as u64, &attributes).unwrap();
                for page in &mut pages[changed] {
                    let page = page.get_or_insert(Page::new(xnack));
                    attributes.iter().for_each(|&attribute| page.set(attribute));
                }
            } else {
                process.driver.unmapped(address(changed.start)..address(changed.end));
                pages[changed].fill(None);
            }
            let mut known: Vec<_> = pages[asked.clone()].iter().flatten().copied().collect();
            known.extend(known.is_empty().then(|| Page::new(xnack)));
            let query = [PREFERRED_LOC, PREFETCH_LOC, ACCESS, SET_FLAGS, CLR_FLAGS, GRANULARITY];
            let query = query.map(|kind| (kind, gpu_id()));
            let answer = process.svm(svm_op::GET_ATTR, address(asked.start), asked.len() as u64, &query);
            prop_assert_eq!(answer.unwrap(), common(&known));
        }
    }
}

#[test]
fn a_bad_attribute_changes_nothing() {
    let process = Process::on("mi300x-8");
    for bad in [
        (PREFERRED_LOC, 7),
        (PREFETCH_LOC, UNDEFINED),
        (ACCESS, SYSMEM),
        (8, 0),
    ] {
        let result = process.svm(svm_op::SET_ATTR, BASE, 1, &[(GRANULARITY, 3), bad]);
        assert_eq!(result, Err(Errno::EINVAL));
    }
    let ask = |attribute| process.svm(svm_op::GET_ATTR, BASE, 1, &[attribute]);
    assert_eq!(ask((GRANULARITY, 0)), Ok(vec![(GRANULARITY, 9)]));
    for bad in [
        (ACCESS, 7),
        (ACCESS_IN_PLACE, gpu_id()),
        (NO_ACCESS, gpu_id()),
    ] {
        assert_eq!(ask(bad), Err(Errno::EINVAL));
    }
}

#[test]
fn no_page_of_a_range_may_be_a_buffers() {
    let process = Process::on("radeon");
    let buffer = process.allocate(0, BASE, PAGE, alloc_flags::VRAM).unwrap();
    let errors = || {
        [svm_op::SET_ATTR, svm_op::GET_ATTR].map(|op| process.svm(op, BASE - PAGE, 3, &[]).err())
    };
    process
        .page_table(Call::MapMemoryToGpu, buffer.handle, 0)
        .unwrap();
    assert_eq!(errors(), [Some(Errno::EADDRINUSE); 2]);
    process
        .mmap(process.render[0], buffer.mmap_offset, PAGE, BASE)
        .unwrap();
    assert_eq!(errors(), [Some(Errno::EFAULT); 2]);
}

#[test]
fn a_gpu_that_loses_access_keeps_its_mapping() {
    let process = Process::on("mi300x-8");
    for (attribute, is_writable) in [
        ((NO_ACCESS, gpu_id()), None),
        ((ACCESS_IN_PLACE, gpu_id()), Some(true)),
        ((SET_FLAGS, svm_flags::GPU_RO), Some(false)),
        ((NO_ACCESS, gpu_id()), Some(false)),
    ] {
        process
            .svm(svm_op::SET_ATTR, BASE, 1, &[attribute])
            .unwrap();
        let mapping = process.driver.lock().svm_mapping(GpuIndex(1), BASE);
        assert_eq!(mapping.map(|(_, pte)| pte.writable), is_writable);
    }
}

#[test]
fn setting_needs_an_acquired_gpu() {
    let host = FakeHost::new(&Machine::new());
    let driver = Driver::new(Launch::default(), host.clone()).unwrap();
    let kfd = driver.open("/dev/kfd", true, true).unwrap();
    let process = Process {
        driver,
        host,
        kfd,
        render: Vec::new(),
    };
    assert_eq!(
        process.svm(svm_op::SET_ATTR, BASE, 1, &[]),
        Err(Errno::EINVAL)
    );
    assert_eq!(process.svm(svm_op::GET_ATTR, BASE, 1, &[]), Ok(Vec::new()));
}
