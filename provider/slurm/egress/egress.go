// Package egress connects a pod's network namespace to the outside with no privilege, through
// pasta or slirp4netns. Both turn the pod's IPv4 packets into ordinary sockets of the user's.
// Nothing is forwarded inward, and the host's loopback is out of the pod's reach.
package egress

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// The pod's network is the block that RFC 6890 sets aside for protocols. No site routes it,
// so it hides none of a site's hosts. The last numbers are those that slirp4netns insists on.
const (
	// PodIP is the address of every pod that has a network of its own.
	PodIP = "192.0.0.100"
	// NameServerIP is kept free for the job's own name server.
	NameServerIP = "192.0.0.53"

	network      = "192.0.0.0/24"
	prefixLength = "24"
	gatewayIP    = "192.0.0.2"
	// forwarderIP passes queries on to the host's first name server.
	forwarderIP = "192.0.0.3"

	interfaceName = "eth0"
	mtu           = "65520"
)

const (
	pasta       = "pasta"
	slirp4netns = "slirp4netns"
)

// Program is pasta or slirp4netns.
type Program struct {
	// Name is that of the command, and Path is absolute.
	Name, Path string
}

// Find returns pasta, or else slirp4netns, from a list of folders such as PATH is.
func Find(path string) (Program, error) {
	for _, name := range []string{pasta, slirp4netns} {
		if file, found := proc.LookPath(name, path); found {
			return Program{Name: name, Path: file}, nil
		}
	}
	return Program{}, errors.New("neither pasta nor slirp4netns is on PATH")
}

// args connect the network namespace of a process. They suit pasta from March 2023 on, and slirp4netns from 0.4.
func (p Program) args(pid int) ([]string, error) {
	if p.Name == slirp4netns {
		args := []string{"--configure", "--cidr", network, "--mtu", mtu, "--disable-host-loopback", "--enable-seccomp"}
		// Under root, the sandbox's unmounts would spread to the host's shared mounts.
		if os.Geteuid() != 0 {
			args = append(args, "--enable-sandbox")
		}
		return append(args, strconv.Itoa(pid), interfaceName), nil
	}
	// Left to itself, pasta looks for a default route, which many compute nodes lack.
	template, _, err := firstInterface()
	if err != nil {
		return nil, err
	}
	return []string{
		"--foreground", "--quiet", "--ipv4-only", "--runas", fmt.Sprintf("%d:%d", os.Getuid(), os.Getgid()),
		"--config-net", "--no-dhcp", "--interface", template, "--ns-ifname", interfaceName, "--mtu", mtu,
		"--address", PodIP, "--netmask", prefixLength, "--gateway", gatewayIP, "--dns-forward", forwarderIP,
		"--no-map-gw", "--tcp-ports", "none", "--udp-ports", "none", "--tcp-ns", "none", "--udp-ns", "none",
		strconv.Itoa(pid),
	}, nil
}
