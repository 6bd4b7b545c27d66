//! Arguments as C expressions.

use hsa_stress_model::action::Value;
use hsa_stress_model::machine::{AgentId, MemoryId};
use hsa_stress_scenario::Permission;

use super::code::number;
use super::fold::term;
use super::printer::Printer;
use super::symbols::{CType, DMABUF_OFFSET};

pub fn permission(permission: Permission) -> String {
    format!("HSA_ACCESS_PERMISSION_{}", permission.word().to_uppercase())
}

impl Printer<'_> {
    pub fn value(&mut self, value: Value) -> String {
        let list = |c_type, items: Vec<String>| format!("(({c_type}[]){{{}}})", items.join(", "));
        match value {
            Value::Number(count) => number(count),
            Value::Bytes(bytes) => self.size(bytes).unwrap_or_else(|| number(bytes)),
            Value::Literal(text, _) => text.to_owned(),
            Value::Token(token) => format!("(void *)(size_t)({})", term(token as i64)),
            Value::Address(address) => self.address(address),
            Value::Handle(result) => self.cast(result, CType::Handle),
            Value::Descriptor(result) => self.cast(result, CType::Descriptor),
            Value::MadeSignal(result) => self.symbol(result).0.value,
            Value::Dependency(result) | Value::IpcHandle(&[result, ..]) => {
                format!("&{}", self.symbol(result).0.value)
            }
            Value::Agent(agent) => self.agent(agent),
            Value::Pool(memory) => self.pool(memory),
            Value::Region(memory) => format!("REGION({})", self.pool(memory)),
            Value::Agents([]) => "NULL".to_owned(),
            Value::Agents(&[only]) => format!("&{}", self.agent(only)),
            Value::Agents(all) => list(
                "hsa_agent_t",
                all.iter().map(|&id| self.agent(id)).collect(),
            ),
            Value::Grants(grants) => {
                let grant = |&(id, may)| format!("{{{}, {}}}", permission(may), self.agent(id));
                list(
                    "hsa_amd_memory_access_desc_t",
                    grants.iter().map(grant).collect(),
                )
            }
            Value::SvmAttributes(all) => {
                let pairs = all.iter().map(|attribute| {
                    let [name, value] = self.svm_pair(attribute.pair());
                    format!("{{{name}, {value}}}")
                });
                list("hsa_amd_svm_attribute_pair_t", pairs.collect())
            }
            Value::Signal => "new_signal()".to_owned(),
            Value::FreeCallback => "on_free".to_owned(),
            Value::EmptyCallback => "(void *)do_nothing".to_owned(),
            Value::Scratch(first) => format!("(void *)(uint64_t[16]){{{first}}}"),
            Value::Result(_) => format!("&{}", self.latest.value),
            Value::Detail(_) => {
                let variable = self.latest.offset.as_deref();
                format!("&{}", variable.unwrap_or("(size_t){0}"))
            }
            Value::Staging => {
                let gpus = Vec::from_iter(self.world.demand.gpus.iter().copied());
                let list = self.value(Value::Agents(&gpus));
                format!("new_staging(4096, {}, {list})", gpus.len())
            }
        }
    }

    /// A result as a handle or a descriptor, which it need not be.
    fn cast(&mut self, result: u64, to: CType) -> String {
        let (symbol, _) = self.symbol(result);
        let word = match symbol.c_type {
            c_type if c_type == to => return symbol.value,
            CType::Pointer => self.address(result),
            _ => symbol.word,
        };
        match to {
            CType::Handle => format!("(hsa_amd_vmem_alloc_handle_t){{(size_t)({word})}}"),
            _ => format!("(int)(size_t)({word})"),
        }
    }

    /// An attribute's name, and its value as a number.
    pub fn svm_pair(&mut self, pair: [Value; 2]) -> [String; 2] {
        pair.map(|word| match word {
            Value::Agent(agent) => self.agent(agent) + ".handle",
            other => self.value(other),
        })
    }

    /// The variable that holds a size which depends on the machine.
    fn size(&self, bytes: u64) -> Option<String> {
        self.symbols.sizes.get(&bytes).cloned()
    }

    pub fn address(&mut self, address: u64) -> String {
        let mapping = self.symbols.mapping_at(address);
        self.guards
            .extend(mapping.iter().flat_map(|it| it.1).cloned());
        let (mut symbol, mut offset) = self.symbol(address);
        if symbol.c_type != CType::Pointer {
            offset -= i64::from(symbol.c_type == CType::Descriptor);
            symbol.value = format!("(void *)(size_t){}", symbol.word);
        } else if let Some(variable) = symbol.offset.filter(|_| offset >= DMABUF_OFFSET as i64 / 2)
        {
            symbol.value += &format!(" + {variable}");
            offset -= DMABUF_OFFSET as i64;
        }
        let last_byte = || Some(self.size(offset as u64 + 1)? + " - 1");
        let relative = (offset > 0).then(|| self.size(offset as u64).or_else(last_byte));
        if relative == Some(None) {
            self.reach_into(symbol.bytes);
        }
        let offset = relative.flatten().unwrap_or_else(|| term(offset));
        format!("{} + {offset}", symbol.value)
    }

    /// The variable of an agent.
    pub fn agent(&mut self, agent: AgentId) -> String {
        self.agents.insert(agent);
        let label = self.world.machine.agents[agent].label;
        label.to_string().replace(':', "")
    }

    /// The variable of a pool.
    pub fn pool(&mut self, memory: MemoryId) -> String {
        let all = &self.world.machine.memories;
        let (owner, grain) = (all[memory].owner, all[memory].grain);
        // An agent may have several pools of a kind, of which `find_pool` finds the first.
        self.pools.extend(
            all.iter()
                .position(|it| (it.owner, it.grain) == (owner, grain)),
        );
        let grain = grain.map_or("other", |grain| grain.word());
        format!("{}_{}", self.agent(owner), grain.replace('-', "_"))
    }
}
