//go:build linux

package apptainer

import (
	"os/exec"
	"strings"
	"syscall"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// process is Apptainer's first process, with which all its others end.
type process struct {
	cmd    *exec.Cmd
	output tailBuffer
	exited chan struct{}
}

func startProcess(cmd *exec.Cmd) (*process, error) {
	p := &process{cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout = &p.output
	cmd.Stderr = &p.output
	started := make(chan error)
	// The parent-death signal comes when the forking thread ends, so that waits for the process.
	go proc.OnOwnThread(func() {
		defer close(p.exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // ProcessState has the outcome.
		}
	})
	return p, <-started
}

func (p *process) kill() { _ = p.cmd.Process.Kill() }

// wait returns the exit code, which Apptainer takes from the container.
func (p *process) wait() int {
	<-p.exited
	return proc.ExitCode(p.cmd.ProcessState.Sys().(syscall.WaitStatus))
}

// words are the last that the process wrote, on one line. It must have ended.
func (p *process) words() string {
	return strings.ToValidUTF8(strings.Join(strings.Fields(string(p.output)), " "), "")
}

// tailBuffer keeps the end of what is written to it.
type tailBuffer []byte

func (b *tailBuffer) Write(data []byte) (int, error) {
	const limit = 2 << 10
	all := append(*b, data...)
	*b = all[max(len(all)-limit, 0):]
	return len(data), nil
}
