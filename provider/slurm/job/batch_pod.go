//go:build linux

package job

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"sync"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

const (
	hostResolvConf = "/etc/resolv.conf"

	// A shell is the first process of the PID namespace, because it reaps the orphans there in next
	// to no memory. The pod process could not tell them from the children that it waits for.
	shell      = "/bin/sh"
	initScript = `"$@"; exit $?`
	// signalExit plus a signal's number is the shell's exit code if that signal ended its command.
	signalExit = 128

	noPodNetwork = "this compute node cannot give the pod a network of its own: %v. " +
		"Set spec.hostNetwork, or VKUBELET_SLURM_NETWORK=host for all pods"
	noUserNamespaces = "this compute node does not let the user make user namespaces with mounts of their own, which every pod needs (the kernel says %q). " +
		"See the sysctls user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns"
)

// podSetup is the pod process's argument. Other users can read it.
type podSetup struct {
	Allocation  allocation
	Scratch     string
	HostNetwork bool
	// ResolvConf is empty for the host's.
	ResolvConf string
}

// runPod runs the pod process to its end. With an error, that has written no final Report.
func (b *batchStep) runPod(manifest *spool.Manifest, scratch *scratch) (exitCode int, err error) {
	setup := podSetup{
		Allocation:  b.allocation,
		Scratch:     scratch.path,
		HostNetwork: manifest.Site.HostNetwork || manifest.Pod.Spec.HostNetwork,
	}
	var program egress.Program
	if !setup.HostNetwork {
		if program, err = egress.Find(manifest.Site.Path); err != nil {
			return 0, unsupported(noPodNetwork, err)
		}
		if setup.ResolvConf, err = writeResolvConf(scratch.path); err != nil {
			return 0, err
		}
	}

	// The pod is killed when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd, channel, err := b.startPod(setup)
	if err != nil {
		return 0, err
	}
	defer channel.close()

	ctx, cancel := context.WithCancel(context.Background())
	var helpers sync.WaitGroup
	var networkErr, podErr error
	helpers.Go(func() { podErr = channel.serve(ctx) })
	helpers.Go(func() { b.forwardSignals(ctx, channel) })
	helpers.Go(func() {
		ready := func() { channel.notify(noticeNetworkReady) }
		if setup.HostNetwork {
			ready()
		} else if err := program.Run(ctx, cmd.Process.Pid, b.log, ready); err != nil {
			networkErr = unsupported(noPodNetwork, err)
			_ = cmd.Process.Kill() // it may have just exited
		}
	})
	defer time.AfterFunc(time.Second, debug.FreeOSMemory).Stop()

	_ = cmd.Wait() // the exit code says it all
	cancel()
	helpers.Wait()
	switch code := proc.ExitCode(cmd.ProcessState.Sys().(syscall.WaitStatus)); {
	case code < exitUnreported:
		return code, nil
	case podErr != nil:
		return 0, podErr
	case networkErr != nil:
		return 0, networkErr
	case code > signalExit:
		return 0, fmt.Errorf("the process that supervised the pod was ended by a signal (%s)", syscall.Signal(code-signalExit))
	default:
		return 0, fmt.Errorf("the process that supervised the pod exited with code %d: see %s", code, b.allocation.Dir.Output())
	}
}

func (b *batchStep) startPod(setup podSetup) (*exec.Cmd, *channel, error) {
	argument, err := json.Marshal(setup)
	if err != nil {
		return nil, nil, err
	}
	channel, podEnd, err := newChannel()
	if err != nil {
		return nil, nil, err
	}
	defer podEnd.Close()
	cmd := exec.Command(shell, "-c", initScript, "init", os.Args[0], podCommand, string(argument))
	// With two threads, a probe need not wait for a copy or a collection.
	cmd.Env = []string{"GOMAXPROCS=2", "GOGC=25", "GODEBUG=disablethp=1"}
	cmd.Stdout = &b.lastReport
	cmd.Stderr = b.output
	cmd.ExtraFiles = []*os.File{podEnd}
	cmd.SysProcAttr = namespaces(setup.HostNetwork)
	if err := cmd.Start(); err != nil {
		channel.close()
		return nil, nil, explainStartError(err, setup.HostNetwork)
	}
	return cmd, channel, nil
}

// explainStartError says which kind of namespace the host refuses, as the kernel does not.
func explainStartError(err error, hostNetwork bool) error {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.EPERM, syscall.EACCES, syscall.ENOSPC, syscall.EINVAL, syscall.EUSERS:
	default:
		return err
	}
	trial := exec.Command(shell, "-c", ":")
	trial.SysProcAttr = namespaces(true)
	if hostNetwork || trial.Run() != nil {
		return unsupported(noUserNamespaces, errno)
	}
	return unsupported(noPodNetwork, errors.New("it allows no network namespace (see the sysctl user.max_net_namespaces)"))
}

func (b *batchStep) forwardSignals(ctx context.Context, channel *channel) {
	defer context.AfterFunc(b.terminated, func() { channel.notify(noticeTerminate) })()
	for {
		select {
		case <-b.reread:
			channel.notify(noticeReread)
		case <-ctx.Done():
			return
		}
	}
}

// writeResolvConf returns the path of the host's file as it holds in the pod's own network.
func writeResolvConf(scratch string) (string, error) {
	host, err := os.ReadFile(hostResolvConf)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	path := scratch + "/resolv.conf"
	return path, os.WriteFile(path, []byte(egress.ResolvConf(string(host))), 0o600)
}
