//go:build linux

package apptainer

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

const (
	// startTimeout allows for an image on a slow shared folder.
	startTimeout = 10 * time.Minute
	// oomScoreAdj makes the kernel kill a container's process before the job's own, or a FUSE helper.
	oomScoreAdj = 1000
)

// start records the run once its command runs, or is known not to.
func (r *Runtime) start(ctx context.Context, request supervisor.Request, staged staging, p *plan) error {
	log := r.options.Log.With("container", request.Spec.Name)
	stdio, ends, err := openStdio(request, &r.buffers, log)
	if err != nil {
		return err
	}
	run := &run{plan: p, stdio: stdio, log: log, earlierOOMKills: cgroup.OwnOOMKills()}
	greetings, err := r.startApptainer(run, staged, ends)
	procio.Close(ends[:]...)
	if err != nil {
		stdio.close()
		return fmt.Errorf("start Apptainer: %w", err)
	}
	defer greetings.Close()

	bounded, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("the container did not start in %s", startTimeout))
	defer cancel()
	keep := context.AfterFunc(bounded, run.apptainer.kill)
	err = run.launch(greetings)
	if !keep() {
		err = context.Cause(bounded)
	}
	if err == nil {
		run.state = supervisor.State{Phase: supervisor.Running, PID: run.main.PID, StartedAt: time.Now()}
	} else {
		run.apptainer.kill()
		run.apptainer.wait()
		run.release()
		if ctx.Err() != nil {
			return err
		}
		run.state = supervisor.State{Phase: supervisor.Exited, ExitCode: proc.StartErrorCode, StartError: run.explain(err)}
	}
	r.mu.Lock()
	r.runs[request.ID] = run
	r.mu.Unlock()
	if err == nil {
		go run.enforceMemoryLimit(request.Container)
		go run.killWithoutHelpers(request.Container, r.options.Event)
		go func() {
			run.awaitExit()
			r.reportExit()
		}()
	}
	return nil
}

// startApptainer returns the socket on which the init step greets.
func (r *Runtime) startApptainer(run *run, staged staging, stdio [3]*os.File) (*net.UnixConn, error) {
	input, err := json.Marshal(staged)
	if err != nil {
		return nil, err
	}
	self, err := proc.Executable()
	if err != nil {
		return nil, err
	}
	ours, theirs, err := procio.SocketPair()
	if err != nil {
		return nil, err
	}
	defer procio.Close(ours, theirs)
	greetings, err := net.FileConn(ours)
	if err != nil {
		return nil, err
	}
	if run.apptainer, err = startProcess(&exec.Cmd{
		Path: self, Args: []string{os.Args[0], commandName, stageStep}, Env: []string{}, Dir: "/",
		Stdin:      bytes.NewReader(input),
		ExtraFiles: []*os.File{theirs, r.binary, stdio[0], stdio[1], stdio[2]},
		SysProcAttr: &syscall.SysProcAttr{
			Setsid: true, Pdeathsig: syscall.SIGKILL, Cloneflags: unix.CLONE_NEWPID, Unshareflags: unix.CLONE_NEWNS,
		},
	}); err != nil {
		return nil, errors.Join(err, greetings.Close())
	}
	return greetings.(*net.UnixConn), nil
}

var errNoGreeting = errors.New("no container was made")

// launch returns once the command runs. Apptainer's end cuts each wait short.
func (r *run) launch(greetings *net.UnixConn) error {
	var control *os.File
	for _, file := range []**os.File{&r.procfs, &r.devpts, &control} {
		fd, err := procio.ReceiveDescriptor(greetings)
		if err != nil {
			return errNoGreeting
		}
		*file = os.NewFile(uintptr(fd), "the container's descriptor")
	}
	defer control.Close()
	main, err := peerOf(control)
	if err == nil {
		r.helpers, err = findHelpers(main)
	}
	if err != nil {
		return fmt.Errorf("find the container's processes: %w", err)
	}
	r.main = main.Identity
	proc.SetOOMScoreAdj(r.main.PID, oomScoreAdj)
	if r.plan.TTY {
		if err := r.stdio.openTerminal(r.devpts); err != nil {
			return err
		}
	}
	if err := shieldHelpers(r.helpers); err != nil {
		r.log.Warn("the container will lose its root file system if Slurm signals every process of the job", "error", err)
	}
	if err := json.NewEncoder(control).Encode(r.plan); err != nil {
		return fmt.Errorf("send the container's plan: %w", err)
	}
	reason, err := io.ReadAll(control)
	if len(reason) > 0 {
		return errors.New(string(reason))
	}
	return err
}

// peerOf returns the process that made a pair of sockets.
func peerOf(socket *os.File) (proc.Info, error) {
	peer, err := unix.GetsockoptUcred(int(socket.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return proc.Info{}, err
	}
	return proc.Lookup(int(peer.Pid))
}

// explain says why the command did not run, after Apptainer's end. Apptainer was given no Secret to quote.
func (r *run) explain(err error) string {
	if !errors.Is(err, errNoGreeting) {
		return err.Error()
	}
	return "apptainer: " + cmp.Or(r.apptainer.words(), fmt.Sprintf("it ended with code %d, and %s", r.apptainer.wait(), err))
}
