//! Fusion: sorts the nodes into groups that run as one loop nest, and puts the groups in order.
//!
//! Nodes are visited in order, and each joins the group of an operand if it can. That makes no
//! cycle as long as the group runs after all others that the node reads. A group that nothing else
//! has read yet can still be postponed, or absorbed by a later one.

mod roles;

use std::collections::{HashMap, HashSet};

use graphc_heuristics::tuning::rows::MOST_FUSED;
use graphc_ir::{DType, Dim, Function, Graph, Op, Value};
use graphc_passes::matching::{Patch, is_predicated};
use graphc_passes::{Context, ELEMENTWISE_FUSION, EPILOGUE_FUSION};

use self::roles::{Role, find_masks, role};
pub(crate) use self::roles::{Standalone, is_widened_by_window};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GroupKind {
    /// Elementwise ops. If some work on rows, blocks must hold `whole` rows.
    Rows {
        whole: bool,
    },
    /// This matmul or conv, and elementwise ops on its result.
    Gemm(Value),
    Patch(Patch),
    /// The maps that make a large mask, a block at a time, and then attention.
    Attention,
    Standalone(Standalone),
}

#[derive(Debug)]
pub(crate) struct Group {
    pub kind: GroupKind,
    /// In graph order.
    pub members: Vec<Value>,
    /// The shape that is looped over. Each member has it, or has one element per row of it.
    pub domain: Vec<Dim>,
    turn: usize,
    is_unread: bool,
}

/// The groups, in the order in which they run.
pub(crate) fn fuse(graph: &Graph, context: &mut Context) -> Vec<Group> {
    let masks = find_masks(graph);
    let mut fuser = Fuser {
        graph,
        context,
        groups: Vec::new(),
        group_of: HashMap::new(),
        origins: HashMap::new(),
        row_readers: HashMap::new(),
        deferred: HashSet::new(),
        turns: 0,
        barrier: 0,
    };
    for value in graph.computed_values().filter(|&x| !matches!(graph[x].op, Op::Input(..))) {
        let node = &graph[value];
        fuser.visit_deferred_operands(value);
        if role(graph, value) == Role::Free || is_widened_by_window(graph, value) {
            fuser.origins.insert(value, fuser.origin(node.operands[0]));
        } else if masks.contains(&value) || is_predicated(graph, value) {
            fuser.close_operands(value, None);
        } else if matches!(node.op, Op::Map(Function::Dequantize, _)) && !graph.is_output(value) {
            fuser.deferred.insert(value);
        } else {
            fuser.visit(value, true);
        }
    }
    let mut groups = fuser.groups;
    groups.retain(|group| !group.members.is_empty());
    groups.sort_by_key(|group| group.turn);
    for Group { kind, members, .. } in &mut groups {
        if let GroupKind::Attention = kind {
            let mask = graph[members[0]].operands.get(3).copied();
            let ancestors = graph.ancestors(mask, |x| !masks.contains(&x));
            members.extend(ancestors.into_iter().filter(|x| masks.contains(x)));
        } else if let GroupKind::Patch(patch) = kind {
            members.push(patch.conv);
        }
        members.sort();
    }
    groups
}

struct Fuser<'a, 'settings> {
    graph: &'a Graph,
    context: &'a mut Context<'settings>,
    groups: Vec<Group>,
    group_of: HashMap<Value, usize>,
    /// For each alias, the value whose memory it is.
    origins: HashMap<Value, Value>,
    /// For each value, the last row op that read it. Another can share its pass over the rows.
    row_readers: HashMap<Value, Value>,
    /// Dequantisations, which wait for their first user.
    deferred: HashSet<Value>,
    turns: usize,
    /// The turn in which a run-time symbol was last defined. Later nodes may involve it.
    barrier: usize,
}

impl Fuser<'_, '_> {
    fn origin(&self, value: Value) -> Value {
        self.origins.get(&value).copied().unwrap_or(value)
    }

    /// The groups that `value` reads, in any way.
    fn sources(&self, value: Value) -> Vec<usize> {
        let operands = self.graph[value].operands.iter();
        operands.filter_map(|&x| self.group_of.get(&self.origin(x)).copied()).collect()
    }

    fn close_operands(&mut self, value: Value, except: Option<usize>) {
        for source in self.sources(value).into_iter().filter(|&source| Some(source) != except) {
            self.groups[source].is_unread = false;
        }
    }

    fn next_turn(&mut self) -> usize {
        self.turns += 1;
        self.turns
    }

    /// Integers that wait in memory for a later map are dequantised there, and so stay narrow.
    fn visit_deferred_operands(&mut self, user: Value) {
        let node = &self.graph[user];
        let waiting: Vec<_> =
            node.operands.iter().copied().filter(|x| self.deferred.remove(x)).collect();
        let turns: Vec<_> = waiting.iter().map(|&x| self.last_source_turn(x)).collect();
        let last = turns.iter().copied().fold(self.last_source_turn(user), Option::max);
        for (value, turn) in waiting.into_iter().zip(turns) {
            self.visit(value, turn == last || !matches!(node.op, Op::Map(..)));
        }
    }

    fn last_source_turn(&self, value: Value) -> Option<usize> {
        self.sources(value).into_iter().map(|source| self.groups[source].turn).max()
    }

    fn visit(&mut self, value: Value, may_join: bool) {
        let (node, role) = (&self.graph[value], role(self.graph, value));
        let host = if may_join { self.choose_host(value, role) } else { None };
        let host = host.unwrap_or_else(|| self.begin_group(value, role));
        if let GroupKind::Rows { whole } = &mut self.groups[host].kind {
            *whole |= role == Role::Row;
        }
        self.groups[host].members.push(value);
        self.group_of.insert(value, host);
        if role == Role::Row {
            self.row_readers.insert(node.operands[0], value);
        }

        if self.last_source_turn(value) > Some(self.groups[host].turn) {
            self.groups[host].turn = self.next_turn();
        }
        if role == Role::Map && may_join {
            self.sources(value).into_iter().for_each(|source| self.absorb(host, source, value));
        }
        self.close_operands(value, Some(host));
    }

    fn begin_group(&mut self, value: Value, role: Role) -> usize {
        let (kind, shaped) = match role {
            Role::Map | Role::Load => (GroupKind::Rows { whole: false }, value),
            Role::Row => (GroupKind::Rows { whole: true }, self.graph[value].operands[0]),
            Role::Gemm => (GroupKind::Gemm(value), value),
            Role::Patch(patch) => (GroupKind::Patch(patch), value),
            Role::Attention => (GroupKind::Attention, value),
            Role::Standalone(kind) => (GroupKind::Standalone(kind), value),
            Role::Free => unreachable!("an alias needs no group"),
        };
        let node = &self.graph[value];
        let is_control = matches!(node.op, Op::Bind(_) | Op::Control(_) | Op::Result(..));
        if kind == GroupKind::Standalone(Standalone::Host) && !is_control {
            let why = format!("there is none for {}, so the interpreter runs it", node.ty.dtype);
            self.context.refuse(node, format!("a kernel for {}", node.op.name()), why);
        }
        let (domain, turn) = (self.graph.shape(shaped).to_vec(), self.next_turn());
        if !node.op.binds().is_empty() {
            self.barrier = turn;
        }
        self.groups.push(Group { kind, members: Vec::new(), domain, turn, is_unread: true });
        self.groups.len() - 1
    }

    /// The group that `value` had best join: a GEMM if possible, and else the latest.
    fn choose_host(&mut self, value: Value, role: Role) -> Option<usize> {
        let node = &self.graph[value];
        let mut candidates = self.sources(value);
        match role {
            Role::Map => {}
            Role::Row => {
                candidates.extend(self.row_readers.get(&node.operands[0]).map(|x| self.group_of[x]))
            }
            Role::Free
            | Role::Load
            | Role::Gemm
            | Role::Patch(_)
            | Role::Attention
            | Role::Standalone(_) => return None,
        }
        let is_gemm = |host: usize| matches!(self.groups[host].kind, GroupKind::Gemm(_));
        let (mut best, mut refusal) = (None, None);
        for host in candidates {
            match self.obstacle(value, role, host) {
                None => best = best.max(Some((is_gemm(host), self.groups[host].turn, host))),
                Some(why) if is_gemm(host) && role == Role::Map => refusal = Some(why),
                Some(_) => {}
            }
        }
        if let Some(why) = refusal.filter(|_| best.is_none_or(|(is_gemm, ..)| !is_gemm)) {
            self.context.refuse(node, format!("{} in a GEMM's epilogue", node.op.name()), why);
        }
        best.map(|(.., host)| host)
    }

    /// Why `value` can't join `host`.
    fn obstacle(&self, value: Value, role: Role, host: usize) -> Option<&'static str> {
        let (graph, group, settings) = (self.graph, &self.groups[host], self.context.settings);
        let shape = graph.shape(if role == Role::Row { graph[value].operands[0] } else { value });
        let is_per_row = group.kind == (GroupKind::Rows { whole: true })
            && role == Role::Map
            && shape.split_last().is_some_and(|(last, rows)| {
                *last == 1 && rows == &group.domain[..group.domain.len() - 1]
            });
        let is_allowed = match group.kind {
            GroupKind::Rows { .. } => settings.runs(ELEMENTWISE_FUSION),
            GroupKind::Gemm(root) => {
                let is_integer = graph[root].ty.dtype == DType::I32;
                role == Role::Map
                    && settings.runs(EPILOGUE_FUSION)
                    && (!is_integer || settings.runs("scale-fusion"))
            }
            GroupKind::Patch(_) | GroupKind::Attention | GroupKind::Standalone(_) => false,
        };
        let runs_later = |source: usize| self.groups[source].turn > group.turn;
        if !is_allowed {
            Some("that fusion is switched off")
        } else if group.turn < self.barrier {
            Some("a size is found in between")
        } else if self.reads_alias(value, host) {
            Some("it reads the result through a view")
        } else if shape != group.domain && !is_per_row {
            Some("it broadcasts the result")
        } else if !group.is_unread && self.sources(value).into_iter().any(runs_later) {
            Some("another operand is computed from the result")
        } else if group.members.len() >= MOST_FUSED {
            Some("the step is full")
        } else {
            None
        }
    }

    fn reads_alias(&self, value: Value, group: usize) -> bool {
        let mut origins = self.graph[value].operands.iter().filter_map(|x| self.origins.get(x));
        origins.any(|origin| self.group_of.get(origin) == Some(&group))
    }

    /// Moves the members of `guest` into `host` if it can, so that what `reader` takes from them
    /// need not reach memory.
    fn absorb(&mut self, host: usize, guest: usize, reader: Value) {
        let (own, other) = (&self.groups[host], &self.groups[guest]);
        let only_maps = || other.members.iter().all(|&x| matches!(self.graph[x].op, Op::Map(..)));
        let kind = match (own.kind, other.kind) {
            (GroupKind::Rows { whole }, GroupKind::Rows { whole: also }) => {
                GroupKind::Rows { whole: whole || also }
            }
            (GroupKind::Gemm(_), GroupKind::Rows { whole: false }) if only_maps() => own.kind,
            _ => return,
        };
        if host != guest
            && other.is_unread
            && other.domain == own.domain
            && own.members.len() + other.members.len() <= MOST_FUSED
            && self.context.settings.runs(ELEMENTWISE_FUSION)
            && !self.reads_alias(reader, guest)
        {
            let members = std::mem::take(&mut self.groups[guest].members);
            self.group_of.extend(members.iter().map(|&member| (member, host)));
            self.groups[host].members.extend(members);
            self.groups[host].kind = kind;
        }
    }
}
