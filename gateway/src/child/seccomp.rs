//! Builds and applies the filter on system calls of any confined child.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

/// The system calls that a process may make. Any other fails with `ENOSYS`, at which the C library
/// falls back from `clone3`, whose flags a filter cannot read.
pub struct SystemCalls(BTreeMap<libc::c_long, Vec<Condition>>);

/// On the low 32 bits of one argument. A call that has several needs one of them to hold.
struct Condition {
    argument: u8,
    comparison: SeccompCmpOp,
    value: u64,
}

impl SystemCalls {
    /// Allows these calls with any arguments.
    pub fn only(calls: &[libc::c_long]) -> Self {
        Self(calls.iter().map(|call| (*call, Vec::new())).collect())
    }

    /// Allows `clone` for threads, and not for processes.
    pub fn and_threads(self) -> Self {
        let thread = libc::CLONE_THREAD.cast_unsigned().into();
        self.and(libc::SYS_clone, 0, SeccompCmpOp::MaskedEq(thread), thread)
    }

    /// Allows `call` when its argument of this index is `value`.
    pub fn and_if_equal(self, call: libc::c_long, argument: u8, value: u64) -> Self {
        self.and(call, argument, SeccompCmpOp::Eq, value)
    }

    /// Allows `call` when its argument of this index, an `int`, is not negative.
    pub fn and_unless_negative(self, call: libc::c_long, argument: u8) -> Self {
        let largest = i32::MAX.cast_unsigned().into();
        self.and(call, argument, SeccompCmpOp::Le, largest)
    }

    fn and(
        mut self,
        call: libc::c_long,
        argument: u8,
        comparison: SeccompCmpOp,
        value: u64,
    ) -> Self {
        self.0.entry(call).or_default().push(Condition {
            argument,
            comparison,
            value,
        });
        self
    }

    /// For every thread of this process, and for good.
    pub fn enforce(self) -> io::Result<()> {
        let program = self.compile().map_err(io::Error::other)?;
        seccompiler::apply_filter_all_threads(&program).map_err(io::Error::other)
    }

    fn compile(self) -> Result<BpfProgram, BackendError> {
        let mut rules = BTreeMap::new();
        for (call, conditions) in self.0 {
            let alternatives = conditions.into_iter().map(Condition::into_rule);
            rules.insert(call, alternatives.collect::<Result<Vec<_>, _>>()?);
        }
        let otherwise = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
        let machine = std::env::consts::ARCH.try_into()?;
        SeccompFilter::new(rules, otherwise, SeccompAction::Allow, machine)?.try_into()
    }
}

impl Condition {
    fn into_rule(self) -> Result<SeccompRule, BackendError> {
        let width = SeccompCmpArgLen::Dword;
        let condition = SeccompCondition::new(self.argument, width, self.comparison, self.value)?;
        SeccompRule::new(vec![condition])
    }
}
