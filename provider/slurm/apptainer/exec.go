//go:build linux

package apptainer

import (
	"context"
	"encoding/json"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// Exec runs the command with all the settings of the container's main process.
func (r *Runtime) Exec(ctx context.Context, c supervisor.Container, command []string, streams provider.Streams) error {
	run := r.run(c.ID)
	if run == nil || run.inspect().Phase != supervisor.Running {
		return provider.ErrNotRunning
	}
	p := plan{Command: run.plan.Command, Privileges: run.plan.Privileges}
	p.Command.Args = command
	if streams.TTY {
		p.Command.Env = provider.WithDefaults(p.Command.Env, provider.DefaultTerminal)
	}
	input, err := json.Marshal(p)
	if err != nil {
		return err
	}
	joined, err := openNamespaces(run.main)
	if err != nil {
		return err
	}
	defer joined.close()
	const binary, mountNS, userNS = podexec.EntryFD, podexec.EntryFD + 1, podexec.EntryFD + 2
	entry := &podexec.Entry{
		Args: []string{
			r.nsenter, "--preserve-credentials",
			"--mount=" + mount.DescriptorPath(mountNS), "--user=" + mount.DescriptorPath(userNS), mount.DescriptorPath(binary),
		},
		Files: []*os.File{r.binary, joined.mount, joined.user},
		// With the PID namespace joined here, nsenter need not fork. The filter comes first because
		// the container could trace the exec step of a user other than root.
		PrepareThread: func() error {
			if err := unix.Setns(int(joined.pid.Fd()), unix.CLONE_NEWPID); err != nil {
				return os.NewSyscallError("join the container's PID namespace", err)
			}
			return p.Privileges.filterCalls()
		},
	}
	return r.executor.Exec(ctx, podexec.Spec{
		Command:      proc.Command{Args: command},
		Launcher:     &podexec.Launcher{Args: []string{commandName, execStep}, Input: input, Entry: entry},
		OOMScoreAdj:  oomScoreAdj,
		OpenTerminal: func() (master, slave *os.File, err error) { return procio.OpenTerminalIn(run.devpts) },
	}, streams)
}

// namespaces are those that a container does not share with its pod.
type namespaces struct{ mount, user, pid *os.File }

func openNamespaces(main proc.Identity) (n namespaces, err error) {
	open := func(name string) (file *os.File) {
		if err == nil {
			file, err = os.Open(fmt.Sprintf("/proc/%d/ns/%s", main.PID, name))
		}
		return file
	}
	// In this order, a process that makes namespaces meanwhile cannot pair its own mounts with the container's user namespace.
	n.mount = open("mnt")
	n.user = open("user")
	n.pid = open("pid")
	if !main.Running() {
		err = provider.ErrNotRunning
	}
	if err != nil {
		n.close()
	}
	return n, err
}

func (n namespaces) close() { procio.Close(n.mount, n.user, n.pid) }
