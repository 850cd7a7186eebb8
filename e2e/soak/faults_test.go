package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shirou/gopsutil/v4/process"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// suffer causes a fault, ends it, and notes when it was.
func (n *node) suffer(f fault) {
	if f.kind.needsContainers() && n.provider != containerProvider {
		return
	}
	began := time.Now()
	if err := n.cause(f); err != nil {
		n.violate("%s: %v:\n%s", f.kind, err, child.Tail(n.Log(), 20))
	}
	n.note(f.kind, began)
}

// sufferTogether is suffer for a fault of the whole machine or cluster.
func sufferTogether(nodes []*node, k kind, cause func()) {
	began := time.Now()
	cause()
	for _, n := range nodes {
		n.note(k, began)
	}
}

func (n *node) note(k kind, began time.Time) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.past.faults[k] = append(n.past.faults[k], span{began, time.Now()})
}

func (n *node) cause(f fault) error {
	if f.kind == killAgent || f.kind == stopAgent {
		n.agentTurn.Lock()
		defer n.agentTurn.Unlock()
	}
	switch f.kind {
	case killAgent:
		n.killAgent()
		time.Sleep(f.lasts)
		n.Launch()
	case killKeeper:
		return n.endKeeper(syscall.SIGKILL)
	case restartKeeper:
		return n.endKeeper(syscall.SIGTERM)
	case cutLink:
		n.Proxy.Cut()
		time.Sleep(f.lasts)
		n.Proxy.Restore()
	case stallLink:
		n.Proxy.Stall(f.lasts)
	case stallRegistry:
		n.registry.Stall(f.lasts)
	case fillDisk:
		err := n.patiently(func() error { return shrinkDisk(n.StateDir(), f.inodes, f.spare) })
		time.Sleep(f.lasts)
		return errors.Join(err, restoreDisk(n.StateDir()))
	case stopAgent:
		n.Signal(syscall.SIGSTOP)
		time.Sleep(f.lasts)
		n.Signal(syscall.SIGCONT)
	case stopKeeper:
		return n.suspend(n.keeper, f.lasts)
	case stopContainer:
		return n.suspend(n.containerProcess, f.lasts)
	case stopRuntime:
		return n.suspend(n.runtimeCall, f.lasts)
	case floodLog:
		return n.raiseFlag("flood", f.lasts)
	case hangProbe:
		return n.raiseFlag("hang", f.lasts)
	case stormConfigMap:
		ctx, cancel := context.WithTimeout(n.T.Context(), f.lasts)
		defer cancel()
		for ctx.Err() == nil {
			_, _ = n.updateStormy(n.T.Context()) // The API server may be away.
		}
	}
	return nil
}

func (n *node) killAgent() {
	n.checkAgentRuns()
	n.agentKills.Add(1)
	n.Kill()
}

// endKeeper returns when the keeper serves no more.
func (n *node) endKeeper(signal syscall.Signal) error {
	keeper, err := n.signal(n.keeper, signal)
	if err != nil {
		return err
	}
	return n.patiently(func() error {
		if now, err := n.keeper(); err == nil && int(now.Pid) == keeper.Pid {
			return fmt.Errorf("the keeper is still serving after the signal %q", signal)
		}
		return nil
	})
}

func (n *node) suspend(find func() (*process.Process, error), length time.Duration) error {
	stopped, err := n.signal(find, syscall.SIGSTOP)
	if err != nil {
		return err
	}
	time.Sleep(length)
	_ = stopped.Signal(syscall.SIGCONT) // It may have been killed meanwhile.
	return nil
}

// signal waits for a process to turn up. It looks often, as a runtime's call is soon over.
func (n *node) signal(find func() (*process.Process, error), signal syscall.Signal) (*os.Process, error) {
	for deadline := time.Now().Add(expect.Patience); ; time.Sleep(10 * time.Millisecond) {
		found, err := find()
		if err == nil {
			target, _ := os.FindProcess(int(found.Pid)) // It cannot fail on Unix.
			if err = target.Signal(signal); err == nil {
				return target, nil
			}
		}
		if time.Now().After(deadline) {
			return nil, err
		}
	}
}

// containerProcess returns a shell of one of the node's containers.
func (n *node) containerProcess() (*process.Process, error) {
	return findProcess("container", func(p *process.Process) bool {
		if args, _ := p.CmdlineSlice(); len(args) < 3 || !strings.Contains(args[2], "book=") {
			return false
		}
		env, _ := p.Environ()
		return slices.Contains(env, "SCRATCH="+n.Scratch(""))
	})
}

func (n *node) runtimeCall() (*process.Process, error) {
	return findProcess("OCI runtime", func(p *process.Process) bool {
		args, _ := p.CmdlineSlice()
		return len(args) > 0 && slices.Contains([]string{"crun", "runc"}, filepath.Base(args[0])) &&
			slices.ContainsFunc(args, func(arg string) bool { return strings.Contains(arg, n.StateDir()) })
	})
}

// raiseFlag has the noisy pod misbehave for a time.
func (n *node) raiseFlag(name string, length time.Duration) error {
	err := os.WriteFile(n.Scratch(name), nil, 0o644)
	time.Sleep(length)
	return errors.Join(err, os.Remove(n.Scratch(name)))
}

// powerCycle leaves of the nodes only what they have on disk. The control plane stands for other machines.
func powerCycle(t *testing.T, nodes []*node, whileOff func()) {
	// Whoever watches a process goes before it, and so records nothing of its end.
	each(nodes, (*node).killAgent)
	err := killAll(func(p *process.Process) bool {
		return slices.ContainsFunc(nodes, func(n *node) bool { return n.isKeeper(p) })
	})
	err = errors.Join(err, killAllButControlPlane())
	for _, n := range nodes {
		err = errors.Join(err, n.notePowerCut(), n.Agent.CutPower(expect.Patience))
	}
	if err := errors.Join(err, resetKernel()); err != nil {
		t.Errorf("cutting the power: %v", err)
	}
	whileOff()
	each(nodes, func(n *node) { n.Launch() })
}

// killAllButControlPlane spares init, this test and its children. In the test's own PID namespace the rest are the nodes'.
func killAllButControlPlane() error {
	if !ownMachine() {
		return errors.New("the machine is not the test's own")
	}
	self := int32(os.Getpid())
	return killAll(func(p *process.Process) bool {
		parent, err := p.Ppid()
		return err == nil && p.Pid != 1 && p.Pid != self && parent != self
	})
}

// killAll stops the processes first, so that none acts on the death of another.
func killAll(matches func(*process.Process) bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), expect.Patience)
	defer cancel()
	return retry(ctx, func() error {
		left, err := findProcesses(matches)
		for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
			for _, p := range left {
				_ = p.SendSignal(signal) // It may have ended.
			}
		}
		if len(left) > 0 {
			return fmt.Errorf("process %d will not die", left[0].Pid)
		}
		return err
	})
}
