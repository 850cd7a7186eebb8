package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/shirou/gopsutil/v4/disk"
	psnet "github.com/shirou/gopsutil/v4/net"
	"github.com/shirou/gopsutil/v4/process"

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

func (d *doctor) checkPorts(ctx context.Context) {
	const kubelet, metrics diagnose.Check = "kubelet port", "metrics port"
	if !d.lacks([]string{"KUBELET_PORT", "VKUBELET_LISTEN_ADDRESS"}, kubelet) {
		var host string
		if d.config.ListenAddress.IsValid() {
			host = d.config.ListenAddress.String()
		}
		d.run(ctx, kubelet, func(ctx context.Context) findings {
			address := net.JoinHostPort(host, strconv.Itoa(d.config.KubeletPort))
			return findings{d.judgePort(ctx, kubelet, address, "KUBELET_PORT", "VKUBELET_LISTEN_ADDRESS")}
		})
	}
	switch {
	case d.lacks([]string{"VKUBELET_METRICS_ADDR"}, metrics):
	case d.config.MetricsAddr == "":
		d.report(metrics.OK("off"))
	default:
		d.run(ctx, metrics, func(ctx context.Context) findings {
			return findings{d.judgePort(ctx, metrics, string(d.config.MetricsAddr), "VKUBELET_METRICS_ADDR", "VKUBELET_METRICS_ADDR")}
		})
	}
}

func (d *doctor) judgePort(ctx context.Context, check diagnose.Check, address, portVariable, hostVariable string) diagnose.Finding {
	_, port, _ := net.SplitHostPort(address)
	switch err := tryBind(ctx, address); {
	case err == nil && port == "0":
		return check.OK("any free port will do")
	case err == nil:
		return check.OK("%s is free", address)
	case errors.Is(err, syscall.EACCES):
		return check.Fail("this user may not bind %s", address).Fix("set %s to a port above 1023", portVariable)
	case !errors.Is(err, syscall.EADDRINUSE):
		return check.Fail("cannot bind %s: %v", address, err).Fix("set %s to an address of this host", hostVariable)
	}

	owners := listenersOn(ctx, port)
	switch {
	case d.state == nil || d.agentRuns() && d.state.Holder.PID == 0:
		return check.Skip("%s is in use, but whether by the agent cannot be told", address)
	case d.agentRuns() && slices.Contains(owners, d.state.Holder.PID):
		return check.OK("%s is held by the running agent", address)
	}
	owner := "another program"
	if len(owners) == 1 && owners[0] != 0 {
		name, _ := (&process.Process{Pid: owners[0]}).NameWithContext(ctx)
		owner = fmt.Sprintf("process %d (%s)", owners[0], name)
	}
	return check.Fail("%s is held by %s", address, owner).Fix("stop that, or set %s to a free port", portVariable)
}

// tryBind binds as net.Listen would, but never listens, so that an agent which
// starts just then can still have the port.
func tryBind(ctx context.Context, address string) error {
	bound := errors.New("bound")
	config := net.ListenConfig{Control: func(network, resolved string, conn syscall.RawConn) (err error) {
		host, number, _ := net.SplitHostPort(resolved)
		ip, _ := netip.ParseAddr(host) // empty for all addresses
		port, _ := strconv.Atoi(number)
		v4, v6 := &syscall.SockaddrInet4{Port: port}, &syscall.SockaddrInet6{Port: port}
		var local syscall.Sockaddr = v6
		if network == "tcp4" {
			local = v4
		}
		copy(v4.Addr[:], ip.AsSlice())
		copy(v6.Addr[:], ip.AsSlice())
		if zone, err := net.InterfaceByName(ip.Zone()); err == nil {
			v6.ZoneId = uint32(zone.Index)
		}
		if failed := conn.Control(func(fd uintptr) { err = syscall.Bind(int(fd), local) }); failed != nil {
			return failed
		}
		if err == nil {
			err = bound
		}
		return err
	}}
	if _, err := config.Listen(ctx, "tcp", address); !errors.Is(err, bound) {
		return errors.Unwrap(err) // the wrapper repeats the address
	}
	return nil
}

// listenersOn returns the processes that listen on a TCP port; 0 stands for one
// that this user may not see.
func listenersOn(ctx context.Context, port string) (pids []int32) {
	sockets, _ := psnet.ConnectionsWithoutUidsWithContext(ctx, "tcp")
	for _, socket := range sockets {
		if socket.Status == "LISTEN" && strconv.Itoa(int(socket.Laddr.Port)) == port && !slices.Contains(pids, socket.Pid) {
			pids = append(pids, socket.Pid)
		}
	}
	return pids
}
