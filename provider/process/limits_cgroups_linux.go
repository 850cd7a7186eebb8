package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

// keeperTimeout bounds the wait for the keeper's socket to take a connection.
const keeperTimeout = 5 * time.Second

// hostCgroups are the cgroups of a host that lets the agent make some.
type hostCgroups struct {
	*cgroup.HostTree
	stateDir       string
	externalKeeper bool
}

func openCgroups(r *hostRuntime) cgroups {
	tree, err := cgroup.OpenHost(r.host.NodeName, r.host.StateDir, int64(r.settings.Cgroups.PodMaxPIDs))
	if err != nil {
		r.host.Log.Info("pods get no cgroups: their memory is watched, and their CPU and their number of processes are not limited", "error", err)
		return noCgroups{err}
	}
	r.host.Log.Info("pods get cgroups", "path", tree.Dir(), "cpuLimits", tree.LimitsCPU())
	return hostCgroups{HostTree: tree, stateDir: r.host.StateDir, externalKeeper: r.settings.Supervisor.ExternalKeeper()}
}

func (h hostCgroups) AddContainer(c supervisor.Container) ([]string, error) {
	if err := h.checkLaunchers(); err != nil {
		return nil, err
	}
	return h.HostTree.AddContainer(c)
}

// checkLaunchers makes sure that the children of the keeper, and the execs that the agent
// starts, can join a delegated cgroup. Either may have been started elsewhere since the last run.
func (h hostCgroups) checkLaunchers() error {
	if !h.Delegated() {
		return nil
	}
	if err := h.admitsExecs(); err != nil {
		return noCgroupError{fmt.Errorf("the agent cannot put it in a cgroup: %w", err)}
	}
	ctx, cancel := context.WithTimeout(context.Background(), keeperTimeout)
	defer cancel()
	pid, err := keeper.PID(ctx, h.stateDir)
	switch {
	case err != nil && h.externalKeeper:
		return fmt.Errorf("cannot reach the keeper: %w", err)
	case err != nil:
		return nil // The agent will start one, in its own cgroup.
	}
	if err := h.Admits(pid); err != nil {
		return noCgroupError{fmt.Errorf("the keeper cannot put it in a cgroup: %w", err)}
	}
	return nil
}

func (h hostCgroups) admitsExecs() error { return h.Admits(os.Getpid()) }

func (h hostCgroups) whyCPUUnlimited(c supervisor.Container) error {
	switch {
	case !h.Holds(c):
		return errors.New("it was started outside a cgroup, and may get one when it restarts")
	case !h.LimitsCPU():
		return errors.New("the cgroup controller cpu is not delegated to the agent")
	}
	if err := h.admitsExecs(); err != nil {
		return fmt.Errorf("the agent cannot put its execs and hooks in its cgroup: %w", err)
	}
	return nil
}
