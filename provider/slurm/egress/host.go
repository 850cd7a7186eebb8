package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"time"
)

// lookupTimeout keeps a name server that is away from delaying a pod's start for long.
const lookupTimeout = 500 * time.Millisecond

// HostIP is the address of a pod on the host's network: the one from which this host would
// reach the first of the peers, each a host:port, that it has a route to. It sends them nothing.
func HostIP(ctx context.Context, peers []string) string {
	dialer := net.Dialer{Timeout: lookupTimeout}
	for _, peer := range peers {
		conn, err := dialer.DialContext(ctx, "udp", peer)
		if err != nil {
			continue
		}
		local, remote := conn.LocalAddr().(*net.UDPAddr).IP, conn.RemoteAddr().(*net.UDPAddr).IP
		conn.Close()
		// An address that both hosts have, such as that of Docker's bridge, says nothing of the route.
		if local.IsGlobalUnicast() && !local.Equal(remote) {
			return local.String()
		}
	}
	if _, ip, err := firstInterface(); err == nil {
		return ip.String()
	}
	return "127.0.0.1"
}

// firstInterface returns an Ethernet or InfiniBand interface that is up, and its IPv4 address.
func firstInterface() (name string, ip net.IP, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return "", nil, err
	}
	for _, candidate := range interfaces {
		if candidate.Flags&net.FlagUp == 0 || candidate.Flags&(net.FlagLoopback|net.FlagPointToPoint) != 0 {
			continue
		}
		addresses, _ := candidate.Addrs() // an interface that has just gone has none
		for _, address := range addresses {
			if prefix, ok := address.(*net.IPNet); ok && prefix.IP.To4() != nil && prefix.IP.IsGlobalUnicast() {
				return candidate.Name, prefix.IP, nil
			}
		}
	}
	return "", nil, errors.New("no network interface has an IPv4 address")
}

// ResolvConf turns the host's resolv.conf into one for the pod's network. If the first IPv4
// name server is on the host's loopback, the pod reaches it through the program. Other servers
// that the pod cannot reach are left out.
func ResolvConf(host string) string {
	var conf strings.Builder
	first := true
	for line := range strings.Lines(host) {
		words := strings.Fields(line)
		if len(words) < 2 || words[0] != "nameserver" {
			conf.WriteString(line)
			continue
		}
		address, _, _ := strings.Cut(strings.ReplaceAll(words[1], ";", "#"), "#")
		server, err := netip.ParseAddr(address)
		if err != nil || !server.Is4() {
			continue
		}
		if !server.IsLoopback() && !server.IsUnspecified() {
			conf.WriteString("nameserver " + address + "\n")
		} else if first {
			conf.WriteString("nameserver " + forwarderIP + "\n")
		}
		first = false
	}
	return conf.String()
}
