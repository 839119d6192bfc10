//! Runs the real binary as a user would, on tiny random models, with no network.

mod afterwards;
mod answers;
mod asserts;
mod audit;
mod chat;
mod cheats;
mod comparing;
mod config;
mod conversations;
mod curriculum;
mod devices;
#[cfg(target_os = "linux")]
mod disk;
mod draws;
mod environments;
mod evaluation;
mod export;
#[cfg(target_os = "linux")]
mod families;
mod faults;
mod formats;
mod generators;
mod held_out;
mod hub;
mod init;
mod intended;
mod keeping;
#[cfg(target_os = "linux")]
mod kills;
mod layers;
mod learning;
mod limits;
mod loading;
mod manual;
mod openenv;
mod overlap;
mod phases;
mod planning;
mod probe;
mod ranks;
mod resume;
mod rewards;
#[cfg(target_os = "linux")]
mod sandbox;
mod saved;
mod shipped;
mod show;
mod sources;
mod speed;
mod stdio;
mod support;
mod sweeps;
mod systems;
mod tasks;
mod teacher;
mod tokens;
mod tracking;
mod training;
mod turns;
mod upload;
