package slurmsite

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

// Account is a user of both nodes, with a group of the same name and ID.
type Account struct {
	Name string
	UID  int
}

// User runs the agent.
func User() Account { return Account{Name: "alice", UID: 61001} }

// Stranger is another ordinary user.
func Stranger() Account { return Account{Name: "bob", UID: 61002} }

// Admin is root, who runs Slurm.
func Admin() Account { return Account{Name: "root"} }

// Home is private, and on both nodes.
func (a Account) Home() string { return root + "/home/" + a.Name }

// Credential starts a process as the user.
func (a Account) Credential() *syscall.Credential {
	return &syscall.Credential{Uid: uint32(a.UID), Gid: uint32(a.UID)}
}

// Env is what a login gives the user.
func (a Account) Env() []string {
	return []string{"PATH=" + Path, "HOME=" + a.Home(), "USER=" + a.Name, "LOGNAME=" + a.Name}
}

// Command prepares a run of a program on the login node, as the user.
func (a Account) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	// Through env, the program is looked up on the user's PATH.
	cmd := exec.CommandContext(ctx, "env", append([]string{program}, args...)...)
	cmd.Dir = a.Home()
	cmd.Env = a.Env()
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: a.Credential()}
	return cmd
}

// Output runs Command, and returns its standard output without the space around it.
func (a Account) Output(ctx context.Context, program string, args ...string) (string, error) {
	return output(a.Command(ctx, program, args...))
}

// MkdirTemp makes a new folder of the user's in SharedDir.
func (a Account) MkdirTemp() (string, error) {
	dir, err := os.MkdirTemp(SharedDir, a.Name)
	if err != nil {
		return "", err
	}
	return dir, os.Chown(dir, a.UID, a.UID)
}

// CommandOnNode is Account.Command on the compute node, outside any job.
func (s *Site) CommandOnNode(ctx context.Context, as Account, program string, args ...string) *exec.Cmd {
	// The process that was started is in all of the node's namespaces but that of PIDs.
	pid, uid := strconv.Itoa(int(s.node.PID())), strconv.Itoa(as.UID)
	cmd := exec.CommandContext(ctx, "nsenter", append([]string{
		"--target=" + pid, "--mount", "--net", "--uts", "--ipc", "--pid=/proc/" + pid + "/ns/pid_for_children",
		"--setuid=" + uid, "--setgid=" + uid, program,
	}, args...)...)
	cmd.Env = as.Env()
	return cmd
}
