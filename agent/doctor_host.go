package agent

import (
	"context"
	"fmt"
	"strings"

	"github.com/shirou/gopsutil/v4/disk"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/kube/diagnose"
)

const (
	checkState diagnose.Check = "state directory"
	checkAgent diagnose.Check = "agent"
	checkSpace diagnose.Check = "free space"

	stateFirst = "the state directory has to be put right first"

	// With less than leastSpace, records cannot be relied on to be written.
	leastSpace, littleSpace = 16 << 20, 512 << 20
)

// failure splits an error that is worded as "what is wrong; what to do", at
// the first separator outside parentheses.
func failure(check diagnose.Check, message, separator, otherwise string) diagnose.Finding {
	for i := range message {
		if fix, ok := strings.CutPrefix(message[i:], separator); ok && strings.Count(message[:i], "(") == strings.Count(message[:i], ")") {
			return check.Fail("%s", message[:i]).Fix("%s", fix)
		}
	}
	return check.Fail("%s", message).Fix("%s", otherwise)
}

func (d *doctor) checkStateDir(ctx context.Context) {
	if d.lacks([]string{"VKUBELET_STATE_DIR"}, checkState, checkAgent, checkSpace) {
		return
	}
	path := string(d.config.StateDir)
	var tenant statedir.Tenant
	if !d.loaded.failed("VKUBELET_NODE_NAME") && !d.loaded.failed("VKUBELET_PROVIDER") {
		tenant = statedir.Tenant{Node: d.config.NodeName, Provider: string(d.config.Provider)}
	}
	d.state = examine(ctx, d, checkState, func(ctx context.Context) (*statedir.Inspection, findings) {
		state, err := statedir.Inspect(path, tenant)
		var dir diagnose.Finding
		switch {
		case err != nil:
			message := strings.Replace(err.Error(), "nothing was changed: ", "", 1)
			dir = failure(checkState, path+": "+message, "; ", "choose another VKUBELET_STATE_DIR")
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

func (d *doctor) judgeSpace(ctx context.Context, dir string) diagnose.Finding {
	usage, err := disk.UsageWithContext(ctx, dir)
	if err != nil {
		return checkSpace.Skip("%s: %v", dir, err)
	}
	const fix = "free some, or put VKUBELET_STATE_DIR on a larger disk"
	free := fmt.Sprintf("%.1f GiB of %.1f GiB", float64(usage.Free)/(1<<30), float64(usage.Total)/(1<<30))
	threshold := uint64(d.config.EvictionDisk.Size) + usage.Total/100*uint64(d.config.EvictionDisk.Percent)
	switch {
	case usage.Free < leastSpace:
		return checkSpace.Fail("%s: the disk is full", free).Fix(fix)
	case usage.InodesTotal > 0 && usage.InodesFree == 0:
		return checkSpace.Fail("%s, but no inode is left", free).Fix(fix)
	case d.config.Provider == Container && usage.Free < threshold:
		return checkSpace.Warn("%s, so little that pods are evicted", free).Fix(fix + ", or lower VKUBELET_EVICTION_DISK")
	case usage.Free < littleSpace:
		return checkSpace.Warn("%s", free).Fix(fix)
	}
	return checkSpace.OK("%s", free)
}

func (d *doctor) checkProvider(ctx context.Context) {
	const check diagnose.Check = "provider"
	if d.lacks([]string{
		"VKUBELET_PROVIDER", "VKUBELET_STATE_DIR", "VKUBELET_REMOTE_KUBECONFIG",
		"VKUBELET_PLUGIN_URL", "VKUBELET_PLUGIN_CA", "VKUBELET_PLUGIN_CERT", "VKUBELET_PLUGIN_KEY", "VKUBELET_PLUGIN_TOKEN_FILE",
	}, check) {
		return
	}
	d.run(ctx, check, func(ctx context.Context) (found findings) {
		err := d.CheckProvider(ctx, d.config)
		if err == nil && d.config.Provider.remote() {
			return findings{check.OK("the backend answers, and accepts the agent")}
		}
		if err == nil {
			return findings{check.OK("this host has what %s needs", d.config.Provider)}
		}
		// Several needs come as a heading and a list, each "what is wrong: what to do".
		lacks := strings.Split(err.Error(), "\n  - ")
		for _, lack := range lacks[min(1, len(lacks)-1):] {
			found = append(found, failure(check, lack, ": ", "see to that, or choose another VKUBELET_PROVIDER"))
		}
		return found
	})
}
