//! Trains small language models to repair code with GRPO, from one TOML file.
//!
//! The command line and the files are the interface. `docs/architecture.md` explains the modules.

mod allocator;
mod batches;
mod cli;
mod compare;
mod config;
mod data;
mod engine;
mod error;
mod eval;
mod hub;
mod interrupt;
mod judge;
mod kernels;
mod machine;
mod message;
mod model;
mod openenv;
#[cfg(fuzzing)]
pub mod parsers;
#[cfg(all(test, not(fuzzing)))]
mod parsers;
mod pipeline;
mod plan;
mod process;
mod progress;
mod report;
mod rollout;
mod sandbox;
mod secrets;
mod seed;
mod services;
mod stats;
mod store;
mod sweep;
mod task;
mod template;
mod thinking;
mod track;
mod train;

/// Runs the `runner` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
