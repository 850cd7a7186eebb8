package doctor

import (
	"context"
	"errors"
	"fmt"

	"github.com/shirou/gopsutil/v4/disk"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	checkState checkName = "state directory"
	checkAgent checkName = "agent"
	checkSpace checkName = "free space"

	stateFirst = "the state directory has to be put right first"

	// With less than leastSpace, records cannot be relied on to be written.
	leastSpace, littleSpace = 16 << 20, 512 << 20
)

func (d *doctor) checkStateDir(ctx context.Context) {
	if d.skipIfWrong([]string{"VKUBELET_STATE_DIR"}, checkState, checkAgent, checkSpace) {
		return
	}
	path := string(d.config.StateDir)
	var tenant statedir.Tenant
	if !d.config.Loader.Failed("VKUBELET_NODE_NAME") && !d.config.Loader.Failed("VKUBELET_PROVIDER") {
		tenant = statedir.Tenant{Node: d.config.NodeName, Provider: d.config.Provider}
	}
	d.state = examine(ctx, d, checkState, func(ctx context.Context) (*statedir.Inspection, findings) {
		state, err := statedir.Inspect(path, tenant)
		var dir finding
		switch {
		case err != nil:
			dir = checkState.FailWith(fmt.Errorf("%s: %w", path, err), "choose another VKUBELET_STATE_DIR")
		case state.Nearest != path:
			dir = checkState.OK("%s does not exist yet, and can be made", path)
		case state.Format == 0:
			dir = checkState.OK("%s is empty and writable", path)
		case state.Exposed:
			dir = checkState.Warn("%s is open to other users until the agent next starts", path).Fix("chmod go-rw %s", path)
		default:
			dir = checkState.OK("%s is private and writable, in format %d", path, state.Format)
		}

		known, holder := &state, checkAgent.OK("not running")
		switch {
		case state.Holder.PID != 0:
			holder = checkAgent.OK("running as process %d", state.Holder.PID)
		case state.Holder.Running:
			holder = checkAgent.OK("running")
		case err != nil:
			known, holder = nil, checkAgent.Skip(stateFirst)
		}
		return known, findings{dir, d.judgeSpace(ctx, state.Nearest), holder}
	})
}

func (d *doctor) judgeSpace(ctx context.Context, dir string) finding {
	usage, err := disk.UsageWithContext(ctx, dir)
	if err != nil {
		return checkSpace.Skip("%s: %v", dir, err)
	}
	const fix = "free some, or put VKUBELET_STATE_DIR on a larger disk"
	free := fmt.Sprintf("%.1f GiB of %.1f GiB", float64(usage.Free)/(1<<30), float64(usage.Total)/(1<<30))
	var threshold uint64
	var thresholdVariable string
	if evictor, ok := d.config.ProviderSettings.(provider.DiskEvictor); ok {
		threshold, thresholdVariable = evictor.EvictsBelow(usage.Total)
	}
	switch {
	case usage.Free < leastSpace:
		return checkSpace.Fail("%s: the disk is full", free).Fix(fix)
	case usage.InodesTotal > 0 && usage.InodesFree == 0:
		return checkSpace.Fail("%s, but no inode is left", free).Fix(fix)
	case usage.Free < threshold:
		return checkSpace.Warn("%s, so little that pods are evicted", free).Fix("%s, or lower %s", fix, thresholdVariable)
	case usage.Free < littleSpace:
		return checkSpace.Warn("%s", free).Fix(fix)
	}
	return checkSpace.OK("%s", free)
}

func (d *doctor) checkProvider(ctx context.Context) {
	const check checkName = "provider"
	needed := []string{"VKUBELET_PROVIDER", "VKUBELET_STATE_DIR"}
	host, checksHost := d.config.ProviderSettings.(provider.HostChecker)
	backend, checksBackend := d.config.ProviderSettings.(provider.BackendChecker)
	if checksBackend {
		needed = append(needed, d.config.ProviderVariables...)
	}
	if d.skipIfWrong(needed, check) {
		return
	}
	d.run(ctx, check, func(ctx context.Context) (found findings) {
		var err error
		if checksHost {
			err = host.CheckHost()
		}
		if err == nil && checksBackend {
			err = backend.CheckBackend(ctx)
		}
		switch {
		case err != nil:
		case checksBackend:
			return findings{check.OK("the backend answers, and accepts the agent")}
		case !checksHost && d.config.Kind.Capabilities.Remote():
			return findings{check.Skip("the %s provider has no check of its backend", d.config.Provider)}
		default:
			return findings{check.OK("this host has what %s needs", d.config.Provider)}
		}
		list := []error{err}
		if problems, ok := errors.AsType[*provider.Problems](err); ok {
			list = problems.List
		}
		for _, problem := range list {
			found = append(found, check.FailWith(problem, "see to that, or choose another VKUBELET_PROVIDER"))
		}
		return found
	})
}
