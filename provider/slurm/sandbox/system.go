package sandbox

// SystemPaths are the places through which a container could act as the user outside its pod:
// munge's and Slurm's sockets, the user's own services, and the user's other processes.
func SystemPaths() []string {
	return []string{
		"/run/munge", "/var/run/munge", "/run/slurm", "/var/run/slurm", "/run/slurmctld", "/run/slurmdbd",
		"/var/spool/slurm", "/var/spool/slurmd", "/var/lib/slurm", "/run/user", "/proc", "/sys/fs/cgroup",
	}
}

// ScratchPrefix and the user's ID begin the name of each job's scratch folder. By that a hostPath is kept out of other jobs' too.
const ScratchPrefix = "vkubelet_"
