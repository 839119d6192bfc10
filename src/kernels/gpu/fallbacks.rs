//! Checks each operation when the GPU is opened. A tuned kernel that fails gives way to the plain one, and a plain one to
//! the portable backend, on the same GPU.

use std::collections::BTreeMap;
use std::sync::MutexGuard;

use candle_core::{Result, bail};

use super::{GpuKernels, attention};
use crate::kernels::{Operation, Precision, check};

const UNCHECKED: &str = "it has not been checked";

impl GpuKernels {
    /// Checks each operation for models with these products and heads. Fails if what would take over is wrong too.
    pub fn checked(self, precision: Precision, head_dims: &[usize]) -> Result<Self> {
        let check = |operation| head_dims.iter().try_for_each(|head_dim| check(&self, operation, precision, *head_dim));
        let unserved = head_dims.iter().find(|head_dim| !attention::takes(**head_dim));
        // A plain kernel is checked while the tuned one is out of its way.
        let tuned = Operation::ALL.into_iter().filter(|operation| operation.is_tuned());
        self.replaced().extend(tuned.map(|operation| (operation, UNCHECKED.into())));
        for operation in Operation::ALL {
            self.replaced().retain(|replaced, cause| *replaced != operation || cause != UNCHECKED);
            let problem = match (operation, unserved) {
                (Operation::Attention, Some(head_dim)) => Some(format!("no kernel takes heads of {head_dim} values")),
                _ => check(operation).err().map(|error| error.to_string()),
            };
            if let Some(problem) = problem {
                self.replaced().insert(operation, problem.clone());
                if let Err(error) = check(operation) {
                    bail!("{operation:?} failed its check ({problem}), and so did {} ({error})", operation.stand_in())
                }
            }
        }
        Ok(self)
    }

    pub(super) fn replaced(&self) -> MutexGuard<'_, BTreeMap<Operation, String>> {
        self.fallbacks.lock().expect("no holder panics")
    }

    pub(super) fn has(&self, operation: Operation) -> bool {
        !self.replaced().contains_key(&operation)
    }

    /// Whether the portable backend takes this call. With an `obstacle` it takes all later ones too.
    pub(super) fn is_portable(&self, operation: Operation, obstacle: Option<String>) -> bool {
        self.replaced().extend(obstacle.map(|obstacle| (operation, obstacle)));
        let is_portable = !self.has(operation);
        if is_portable {
            self.spoil_recording(operation);
        }
        is_portable
    }

    pub(super) fn spoil_recording(&self, operation: Operation) {
        self.recording().iter_mut().for_each(|recording| recording.spoiled_by = Some(operation));
    }
}
