//! Launchers that cannot give a run its ranks. `tests/peers/services` has those that can.

use crate::support::Project;

#[test]
fn copies_that_cannot_reach_each_other_are_refused_with_the_command_that_works() {
    let project = Project::new();
    let under = |[rank, size]: [&str; 2], arguments: &str| project.runner(arguments).env(rank, "0").env(size, "4");
    for (launcher, command) in [
        (["RANK", "WORLD_SIZE"], "mpiexec -n 4"),
        (["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"], "MPICH's `mpiexec -n 4"),
        (["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], "srun --mpi=pmi2 -n 4"),
    ] {
        under(launcher, "run a.toml --out run").refuses(&["4 copies", "runner run … --ranks 4", command]);
        under(launcher, "eval a.toml --out run --ranks 2").refuses(&["`--ranks` is 2", "4 copies"]);
        assert!(!project.path("run").exists());
    }
    under(["RANK", "WORLD_SIZE"], "run a.toml --out run --ranks 1").ok();
    assert_eq!(project.json("run/plan.json")["ranks"], 1);
    // A batch script has Slurm's variables for the whole job, and is one process.
    under(["SLURM_PROCID", "SLURM_NTASKS"], "run a.toml --out batch").ok();
}

#[test]
fn ranks_without_mpi_say_what_to_install() {
    Project::new().runner("run a.toml --ranks 2").env("PATH", "/nowhere").refuses(&["pip install mpich"]);
}
