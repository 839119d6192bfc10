//! Trains small language models to repair code with GRPO, from one TOML file.
//!
//! The command line and the files are the interface. `docs/architecture.md` explains the modules.

mod answer;
mod audit;
mod bugs;
mod chat;
mod cli;
mod codebase;
mod compare;
mod config;
mod data;
mod engine;
mod env;
mod error;
mod eval;
mod hub;
mod kernels;
mod math;
mod model;
mod openenv;
#[cfg(fuzzing)]
pub mod parsers;
#[cfg(all(test, not(fuzzing)))]
mod parsers;
mod pipeline;
mod plan;
mod ranks;
mod report;
mod reward;
mod rollout;
mod sandbox;
mod services;
mod store;
mod suspects;
mod sweep;
mod system;
mod task;
mod template;
mod tools;
mod track;
mod train;

/// Runs the `runner` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
