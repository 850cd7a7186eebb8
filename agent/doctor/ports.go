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

	psnet "github.com/shirou/gopsutil/v4/net"
	"github.com/shirou/gopsutil/v4/process"
)

func (d *doctor) checkPorts(ctx context.Context) {
	const kubelet, metrics checkName = "kubelet port", "metrics port"
	if !d.skipIfWrong([]string{"KUBELET_PORT", "VKUBELET_LISTEN_ADDRESS"}, kubelet) {
		d.run(ctx, kubelet, func(ctx context.Context) findings {
			return findings{d.judgePort(ctx, kubelet, d.config.ListenOn(d.config.KubeletPort), "KUBELET_PORT", "VKUBELET_LISTEN_ADDRESS")}
		})
	}
	switch {
	case d.skipIfWrong([]string{"VKUBELET_METRICS_ADDR"}, metrics):
	case d.config.MetricsAddr == "":
		d.report(metrics.OK("off"))
	default:
		d.run(ctx, metrics, func(ctx context.Context) findings {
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
