package batch

import (
	"os/exec"
	"syscall"
)

// confine keeps a command from outliving its deadline or the agent, as a forgotten sbatch may
// still submit. It gets a process group, because a site's sbatch is often a script.
func confine(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
}
