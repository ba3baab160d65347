//! Indices and addresses. Each kind has a type of its own, so that one cannot be taken for another.

use std::fmt::{Display, Formatter, Result};

macro_rules! indices {
    ($($(#[$doc:meta])* $name:ident prints as $format:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub u32);

        impl From<usize> for $name {
            fn from(index: usize) -> $name {
                $name(index as u32)
            }
        }

        impl From<$name> for usize {
            fn from(id: $name) -> usize {
                id.0 as usize
            }
        }

        impl Display for $name {
            fn fmt(&self, out: &mut Formatter) -> Result {
                write!(out, $format, self.0)
            }
        }
    )*};
}

indices! {
    BufferId prints as "b{}";
    /// Commands are numbered through all traces, in the order in which each runs them.
    CommandId prints as "c{}";
    PhaseId prints as "phase{}";
    TraceId prints as "trace{}";
    /// Commands whose kernels and operands are alike share one routine of machine code.
    RoutineId prints as "routine{}";
    /// The loader maps these onto the tiles that a chip has.
    CoreId prints as "core{}";
    BankId prints as "bank{}";
}

macro_rules! addresses {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// In a plan that does not fit, it may lie far past the end of that memory.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(pub u64);

        impl Display for $name {
            fn fmt(&self, out: &mut Formatter) -> Result {
                write!(out, "{:#x}", self.0)
            }
        }
    )*};
}

addresses! {
    /// Within a bank.
    DramAddr;
    /// Within a core's L1.
    L1Addr;
    /// Within the host memory that the chip can reach.
    HostAddr;
}
