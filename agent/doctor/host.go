package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	"github.com/shirou/gopsutil/v4/disk"
	psnet "github.com/shirou/gopsutil/v4/net"
	"github.com/shirou/gopsutil/v4/process"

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

func (d *doctor) checkStateDir() {
	if d.skipIfWrong([]string{"VKUBELET_STATE_DIR"}, checkState, checkAgent, checkSpace) {
		return
	}
	path := string(d.config.StateDir)
	var tenant statedir.Tenant
	if !d.config.Loader.Failed("VKUBELET_NODE_NAME") && !d.config.Loader.Failed("VKUBELET_PROVIDER") {
		tenant = statedir.Tenant{Node: d.config.NodeName, Provider: d.config.Provider}
	}
	d.state = examine(d, checkState, func(ctx context.Context) (*statedir.Inspection, findings) {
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

func (d *doctor) checkProvider() {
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
	d.providerWorks = examine(d, check, func(ctx context.Context) (works bool, found findings) {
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
			return true, findings{check.OK("the backend answers, and accepts the agent")}
		case !checksHost && d.config.Kind.Capabilities.Remote():
			return true, findings{check.Skip("the %s provider has no check of its backend", d.config.Provider)}
		default:
			return true, findings{check.OK("this host has what %s needs", d.config.Provider)}
		}
		for _, problem := range problemsIn(err) {
			found = append(found, check.FailWith(problem, "see to that, or choose another VKUBELET_PROVIDER"))
		}
		return false, found
	})
}

func problemsIn(err error) []error {
	if problems, ok := errors.AsType[*provider.Problems](err); ok {
		return problems.List
	}
	return []error{err}
}

// checkNetwork only warns, because most add-ons install themselves once the node has joined.
func (d *doctor) checkNetwork() {
	const check checkName = "pod network"
	addOn, ok := d.config.ProviderSettings.(provider.NetworkChecker)
	if !ok || !addOn.UsesNetworkAddOn() || d.skipIfWrong(d.config.ProviderVariables, check) {
		return
	}
	d.run(check, func(context.Context) (found findings) {
		err := addOn.CheckNetworkAddOn()
		if err == nil {
			return findings{check.OK("a network add-on's configuration and its plugins are installed")}
		}
		for _, problem := range problemsIn(err) {
			found = append(found, check.WarnWith(problem, "install the cluster's network add-on"))
		}
		return found
	})
}

func (d *doctor) checkPorts() {
	const kubelet, metrics checkName = "kubelet port", "metrics port"
	if !d.skipIfWrong([]string{"KUBELET_PORT", "VKUBELET_LISTEN_ADDRESS"}, kubelet) {
		d.run(kubelet, func(ctx context.Context) findings {
			return findings{d.judgePort(ctx, kubelet, d.config.ListenOn(d.config.KubeletPort), "KUBELET_PORT", "VKUBELET_LISTEN_ADDRESS")}
		})
	}
	switch {
	case d.skipIfWrong([]string{"VKUBELET_METRICS_ADDR"}, metrics):
	case d.config.MetricsAddr == "":
		d.report(metrics.OK("off"))
	default:
		d.run(metrics, func(ctx context.Context) findings {
			return findings{d.judgePort(ctx, metrics, string(d.config.MetricsAddr), "VKUBELET_METRICS_ADDR", "VKUBELET_METRICS_ADDR")}
		})
	}
}

func (d *doctor) judgePort(ctx context.Context, check checkName, address, portVariable, hostVariable string) finding {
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
	case d.state == nil || d.agentRuns() && (d.state.Holder.PID == 0 || slices.Equal(owners, []int32{0})):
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
