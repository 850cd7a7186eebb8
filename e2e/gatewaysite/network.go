package gatewaysite

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

// plugIn makes the namespace $name, with the address $ip on the machine's subnet.
const plugIn = `
ip netns add $name
ip link add $name up master $bridge type veth peer name eth0 netns $name
ip -netns $name -batch - <<END
link set lo up
link set eth0 up
address add $ip/24 dev eth0
route add default via $machine
END
`

// The machine has a route to the host, so that it is the router which refuses.
const natScript = plugIn + `
ip netns add $host
ip -netns $name -batch - <<END
link add lan up type veth peer name eth0 netns $host
address add $lan.1/24 dev lan
END
ip -netns $host -batch - <<END
link set lo up
link set eth0 up
address add $lan.2/24 dev eth0
route add default via $lan.1
END
ip route add $lan.0/24 via $ip
nsenter --net=/run/netns/$name sh -euc 'echo 1 >/proc/sys/net/ipv4/ip_forward; iptables-restore' <<END
*nat
-A POSTROUTING -o eth0 -j MASQUERADE
COMMIT
*filter
-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
-A FORWARD -i lan -d $machine -p tcp -m multiport --dports 5000,6443 -j ACCEPT
-A FORWARD -p tcp -j REJECT --reject-with tcp-reset
-A FORWARD -j REJECT
COMMIT
END
`

// The chains of kube-proxy and of the node may accept a packet early, so this filter has a table of its own.
const remoteScript = plugIn + `
nsenter --net=/run/netns/$name nft -f - <<END
table ip site {
	chain outward {
		ct state established,related accept
		ip daddr $machine tcp dport 5000 accept
		meta l4proto tcp reject with tcp reset
		reject
	}
	chain inward {
		ct state established,related accept
		ip daddr $ip tcp dport 6443 accept
		meta l4proto tcp reject with tcp reset
		reject
	}
	chain input { type filter hook input priority 10; iifname eth0 jump inward; }
	chain output { type filter hook output priority 10; ip daddr != { $ip, 127.0.0.0/8, $pods } jump outward; }
	chain forward { type filter hook forward priority 10; iifname eth0 jump inward; oifname eth0 jump outward; }
}
END
`

// NAT is a host behind a router.
type NAT struct {
	// Netns is the path of the host's network namespace, and IP its private address.
	Netns, IP string

	router string
}

// NewNAT adds one. There is room for 150.
func (s *Site) NewNAT() (*NAT, error) {
	number := s.nats.Add(1)
	router, host, lan := fmt.Sprint("router-", number), fmt.Sprint("host-", number), fmt.Sprint("192.168.", number)
	nat := &NAT{Netns: "/run/netns/" + host, IP: lan + ".2", router: "/run/netns/" + router}
	return nat, runScript(natScript, "name="+router, fmt.Sprint("ip=198.51.100.", 100+number), "host="+host, "lan="+lan)
}

// Allow lets TCP connections to an address pass the router, in either direction. ports are as
// iptables has them: 443, 80,443 or 1:65535.
func (n *NAT) Allow(ip, ports string) error {
	return run(child.CommandIn(n.router, "iptables",
		strings.Fields(fmt.Sprintf("-I FORWARD -d %s -p tcp -m multiport --dports %s -j ACCEPT", ip, ports))...))
}

// AgentEnv makes an agent on the host link to the gateway. It goes after the provider's settings.
func (n *NAT) AgentEnv() []string {
	return []string{
		"VKUBELET_GATEWAY=true",
		"VKUBELET_SERVER=" + machine.IP + ":6443",
		"VKUBELET_NODE_IP=" + n.IP,
		"VKUBELET_LISTEN_ADDRESS=0.0.0.0",
	}
}

func runScript(script string, variables ...string) error {
	cmd := exec.Command("sh", "-euc", script)
	cmd.Env = slices.Concat(os.Environ(), []string{"bridge=" + machine.Link, "machine=" + machine.IP}, variables)
	return run(cmd)
}
