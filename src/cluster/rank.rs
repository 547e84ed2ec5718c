//! This process's place in a job, as its launcher tells it.

use std::ffi::OsString;

use crate::{Error, ErrorKind, Result};

/// This process's rank and the size of its job, from torchrun, MPI or Slurm.
///
/// ```no_run
/// let rank = tensorduct::Rank::from_env()?;
/// println!("worker {} of {}", rank.rank(), rank.world_size());
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rank {
    rank: u32,
    world_size: u32,
    local_rank: Option<u32>,
}

impl Rank {
    /// Reads the first row of which any variable is set. That is the innermost launcher's, since
    /// torchrun runs inside `mpirun` or `srun`, and `mpirun` inside a Slurm job.
    ///
    /// | Launcher | Rank | World size | Local rank |
    /// |---|---|---|---|
    /// | torchrun | `RANK` | `WORLD_SIZE` | `LOCAL_RANK` |
    /// | Open MPI | `OMPI_COMM_WORLD_RANK` | `OMPI_COMM_WORLD_SIZE` | `OMPI_COMM_WORLD_LOCAL_RANK` |
    /// | MVAPICH | `MV2_COMM_WORLD_RANK` | `MV2_COMM_WORLD_SIZE` | `MV2_COMM_WORLD_LOCAL_RANK` |
    /// | MPICH, Intel MPI | `PMI_RANK` | `PMI_SIZE` | `MPI_LOCALRANKID` |
    /// | Slurm | `SLURM_PROCID` | `SLURM_STEP_NUM_TASKS`, or else `SLURM_NTASKS` | `SLURM_LOCALID` |
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if none is set, or only what Slurm sets outside `srun`.
    /// [`ErrorKind::InvalidInput`] if the row lacks its rank or world size, or a value is not a number in range. Rows are never mixed.
    pub fn from_env() -> Result<Self> {
        Self::from_lookup(|name| std::env::var_os(name))
    }

    /// The rank, from 0 to one less than the world size.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many processes the job has; at least 1.
    pub fn world_size(&self) -> u32 {
        self.world_size
    }

    /// The rank among the job's processes on this host, if the launcher gave it.
    pub fn local_rank(&self) -> Option<u32> {
        self.local_rank
    }

    fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let read = |name: &'static str| lookup(name).map(|value| Variable { name, value });
        let in_step = slurm_started_this(&lookup);
        for launcher in LAUNCHERS {
            let is_passed_over = match launcher.rank {
                "SLURM_PROCID" => !in_step,
                // `srun --mpi=pmi2` sets these as well, and its own row adds the local rank.
                "PMI_RANK" => {
                    in_step
                        && lookup(launcher.local).is_none()
                        && lookup(launcher.rank) == lookup("SLURM_PROCID")
                        && lookup(launcher.size)
                            == lookup("SLURM_STEP_NUM_TASKS").or_else(|| lookup("SLURM_NTASKS"))
                }
                _ => false,
            };
            if is_passed_over {
                continue;
            }
            let size = launcher.step_size.and_then(read).or_else(|| read(launcher.size));
            let local = read(launcher.local);
            let (set, missing) = match (read(launcher.rank), size, local) {
                (None, None, None) => continue,
                (Some(rank), Some(size), local) => {
                    let world_size = size.number(1, u32::MAX)?;
                    let in_world = |variable: Variable| {
                        let context = format!("{} is {world_size}", size.name);
                        variable.number(0, world_size - 1).map_err(|error| error.context(context))
                    };
                    let rank = in_world(rank)?;
                    let local_rank = local.map(in_world).transpose()?;
                    return Ok(Self { rank, world_size, local_rank });
                }
                (Some(set), None, _) => (set.name, launcher.size),
                (None, Some(set), _) | (None, None, Some(set)) => (set.name, launcher.rank),
            };
            return Err(Error::invalid(format!(
                "{set} is set but {missing} is not; start this process with {}, set {missing}, or \
                 unset {set}",
                launcher.command
            )));
        }
        Err(Error::new(
            ErrorKind::NotFound,
            "no rank is set; start this process with torchrun, mpirun or srun, or set RANK and \
             WORLD_SIZE",
        ))
    }
}

/// False in a batch script or a shell of `salloc`. They have some of the variables of a task, though
/// no step is running and no other rank will start.
fn slurm_started_this(lookup: impl Fn(&str) -> Option<OsString>) -> bool {
    /// Slurm gives the batch script and the interactive shell step ids from here up.
    const SPECIAL_STEPS: u32 = 0xffff_fff0;
    let number = |name| lookup(name).and_then(|value| value.to_str()?.trim().parse::<u32>().ok());
    let step = number("SLURM_STEP_ID").or_else(|| number("SLURM_STEPID"));
    let tasks = number("SLURM_NTASKS");
    let has_rank = lookup("SLURM_PROCID").is_some();
    match step {
        Some(step) if step < SPECIAL_STEPS => true,
        // A job of one task is rank 0 of 1 wherever it runs.
        _ if has_rank && tasks == Some(1) => true,
        Some(_) => false,
        None if lookup("SLURM_STEP_NUM_TASKS").is_some() => true,
        None if number("SLURM_PROCID") == Some(0) => {
            tasks.is_some() && lookup("SLURM_JOB_ID").is_none()
        }
        None => has_rank,
    }
}

struct Launcher {
    command: &'static str,
    rank: &'static str,
    size: &'static str,
    /// Preferred to `size`, because a step can have fewer tasks than its job.
    step_size: Option<&'static str>,
    local: &'static str,
}

/// Innermost first.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        command: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        step_size: None,
        local: "LOCAL_RANK",
    },
    Launcher {
        command: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        step_size: None,
        local: "OMPI_COMM_WORLD_LOCAL_RANK",
    },
    Launcher {
        command: "mpirun_rsh",
        rank: "MV2_COMM_WORLD_RANK",
        size: "MV2_COMM_WORLD_SIZE",
        step_size: None,
        local: "MV2_COMM_WORLD_LOCAL_RANK",
    },
    Launcher {
        command: "mpiexec",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        step_size: None,
        local: "MPI_LOCALRANKID",
    },
    Launcher {
        command: "srun",
        rank: "SLURM_PROCID",
        size: "SLURM_NTASKS",
        step_size: Some("SLURM_STEP_NUM_TASKS"),
        local: "SLURM_LOCALID",
    },
];

struct Variable {
    name: &'static str,
    value: OsString,
}

impl Variable {
    fn number(&self, least: u32, most: u32) -> Result<u32> {
        let Self { name, value } = self;
        let number = value.to_str().and_then(|text| text.trim().parse().ok());
        number.filter(|number| (least..=most).contains(number)).ok_or_else(|| {
            Error::invalid(format!("{name} must be a number from {least} to {most}, not {value:?}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLURM: &str = "SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_LOCALID=0";
    const MPI: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2";

    fn read(environment: &str) -> Result<(u32, u32, Option<u32>)> {
        let rank = Rank::from_lookup(|name| {
            let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })?;
        Ok((rank.rank(), rank.world_size(), rank.local_rank()))
    }

    #[test]
    fn the_innermost_launcher_gives_every_value() {
        for (environment, expected) in [
            (SLURM.to_owned(), (1, 4, Some(0))),
            (format!("{SLURM} SLURM_STEP_NUM_TASKS=2"), (1, 2, Some(0))),
            (format!("{SLURM} {MPI}"), (5, 8, Some(2))),
            (format!("{SLURM} {MPI} RANK=15 WORLD_SIZE=16 LOCAL_RANK=7"), (15, 16, Some(7))),
            (format!("{SLURM} {MPI} RANK=0 WORLD_SIZE=1"), (0, 1, None)),
            (format!("{SLURM} PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=2"), (6, 8, Some(2))),
            (format!("{SLURM} PMI_RANK=1 PMI_SIZE=8 MPI_LOCALRANKID=1"), (1, 8, Some(1))),
            (format!("{SLURM} PMI_RANK=1 PMI_SIZE=4"), (1, 4, Some(0))),
            (format!("{SLURM} MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=3"), (2, 3, None)),
            (
                "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=4".to_owned(),
                (0, 4, None),
            ),
            ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=1".to_owned(), (0, 1, None)),
            ("SLURM_NTASKS=x RANK=0 WORLD_SIZE=1".to_owned(), (0, 1, None)),
        ] {
            assert_eq!(read(&environment).unwrap(), expected, "{environment}");
        }
    }

    #[test]
    fn a_bad_variable_is_named_and_no_outer_launcher_stands_in() {
        for (environment, words) in [
            ("RANK=0", "RANK is set but WORLD_SIZE is not"),
            ("WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"),
            ("LOCAL_RANK=0", "LOCAL_RANK is set but RANK is not"),
            ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not"),
            ("RANK=2 WORLD_SIZE=2", "WORLD_SIZE is 2: RANK must be a number from 0 to 1"),
            ("RANK=-1 WORLD_SIZE=2", "RANK must"),
            ("RANK= WORLD_SIZE=2", "RANK must"),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE must"),
            ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE must"),
            ("RANK=0 WORLD_SIZE=4294967296", "WORLD_SIZE must"),
            ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK must"),
        ] {
            let error = read(&format!("{SLURM} {environment}")).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn no_launcher_differs_from_a_broken_one() {
        for environment in [
            "HOME=x",
            "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0",
            "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4",
            "SLURM_JOB_ID=7 SLURM_NTASKS=4",
            "SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4",
        ] {
            assert_eq!(read(environment).unwrap_err().kind(), ErrorKind::NotFound, "{environment}");
        }
        assert_eq!(
            read("SLURM_STEP_ID=0 SLURM_PROCID=0").unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
}
