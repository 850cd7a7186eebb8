package slurmsite

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/e2e/child"
)

const (
	// Partition is the default one, and has no time limit.
	Partition = "batch"
	// ShortPartition has a time limit of ten minutes.
	ShortPartition = "short"
	// UrgentPartition's jobs preempt the others'.
	UrgentPartition = "urgent"

	// CPUs, MemoryMiB and GPUs are what the compute node claims to have.
	CPUs      = 128
	MemoryMiB = 256 << 10
	GPUs      = 2

	configDir = "/etc/slurm"
)

// nodeScript is the compute node's PID 1. It stays to reap orphans.
const nodeScript = `
echo ` + ComputeHost + ` >/proc/sys/kernel/hostname
mount --bind ` + ComputeTmp + ` /tmp
mount -t tmpfs -o mode=1777,nosuid,nodev tmpfs /dev/shm
slurmd -D -b &
wait
`

func (s *Site) configure() error {
	tracking := "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none"
	if s.EnforcesMemory {
		tracking = "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup"
	}
	slurm := []string{
		"ClusterName=site",
		"SlurmctldHost=" + LoginHost,
		"SlurmUser=root",
		"StateSaveLocation=" + root + "/controller",
		"SlurmdSpoolDir=" + root + "/node",
		"SlurmdLogFile=" + LogDir + "/slurmd.log",
		"MailProg=/bin/true",
		"MpiDefault=none",
		"ReturnToService=2",
		tracking,
		"SlurmdParameters=config_overrides",
		"SelectType=select/cons_tres",
		"SelectTypeParameters=CR_CPU_Memory",
		"DefMemPerCPU=1024",
		"SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
		"PreemptType=preempt/partition_prio",
		"PreemptMode=CANCEL",
		"GresTypes=gpu",
		fmt.Sprintf("NodeName=%s CPUs=%d RealMemory=%d Gres=gpu:%d", ComputeHost, CPUs, MemoryMiB, GPUs),
		"PartitionName=" + Partition + " Nodes=ALL Default=YES",
		"PartitionName=" + ShortPartition + " Nodes=ALL MaxTime=10",
		"PartitionName=" + UrgentPartition + " Nodes=ALL PriorityTier=10",
	}
	for name, lines := range map[string][]string{
		"slurm.conf":  slurm,
		"cgroup.conf": {"CgroupPlugin=cgroup/v1", "ConstrainRAMSpace=yes", "ConstrainSwapSpace=yes"},
		"gres.conf":   {"Name=gpu File=/run/devices/gpu[0-1] Flags=nvidia_gpu_env"},
	} {
		path := configDir + "/" + name
		// Users must read it whatever the umask.
		if err := errors.Join(os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o644), os.Chmod(path, 0o644)); err != nil {
			return err
		}
	}
	return nil
}

func startMunge(ctx context.Context) error {
	const key = "/run/munge/key"
	if err := os.WriteFile(key, []byte(rand.Text()+rand.Text()), 0o600); err != nil {
		return err
	}
	cmd := exec.Command("munged", "--foreground", "--key-file="+key, "--seed-file=/run/munge/seed")
	_, err := startDaemon(ctx, "munged", cmd, func(ctx context.Context) error {
		_, err := User().Output(ctx, "munge", "--no-input")
		return err
	})
	return err
}

// StartController undoes StopController. It waits until the controller answers, and
// has heard from the compute node if that runs.
func (s *Site) StartController(ctx context.Context) (err error) {
	s.controller, err = startDaemon(ctx, "slurmctld", exec.Command("slurmctld", "-D"), func(ctx context.Context) error {
		if s.node != nil && s.node.Running() {
			return checkNode(ctx)
		}
		_, err := User().Output(ctx, "squeue")
		return err
	})
	return err
}

// StopController ends the controller, which saves its state. Jobs go on.
func (s *Site) StopController() { s.controller.Stop(startTimeout) }

// StartNode undoes KillNode, and waits until the node takes jobs.
func (s *Site) StartNode(ctx context.Context) (err error) {
	cmd := child.CommandIn(ComputeNetns, "unshare",
		"--mount", "--propagation=slave", "--uts", "--ipc", "--pid", "--kill-child", "--mount-proc", "sh", "-euc", nodeScript)
	s.node, err = startDaemon(ctx, ComputeHost, cmd, checkNode)
	return err
}

func checkNode(ctx context.Context) error {
	state, err := User().Output(ctx, "sinfo", "--noheader", "--partition="+Partition, "--format=%T")
	if err == nil && !slices.Contains([]string{"idle", "mixed", "allocated"}, state) {
		return fmt.Errorf("the node is %s", state)
	}
	return err
}

// KillNode ends every process of the compute node at once, and tells the controller,
// which would otherwise take minutes to notice.
func (s *Site) KillNode(ctx context.Context) error {
	s.node.Kill()
	_, err := Admin().Output(ctx, "scontrol", "update", "NodeName="+ComputeHost, "State=DOWN", "Reason=killed")
	return err
}

func startDaemon(ctx context.Context, name string, cmd *exec.Cmd, ready func(context.Context) error) (*child.Process, error) {
	cmd.Dir = "/"
	cmd.Env = []string{"PATH=" + Path + ":/usr/local/sbin:/usr/sbin:/sbin"}
	process, err := child.Start(cmd, LogDir+"/"+name+".log")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	return process, process.Await(ctx, ready)
}
