package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/stock"
)

// startHostScript runs its arguments with an empty /run, where package isolate does not
// see that they are isolated already. It leaves them a handle on the machine's network.
const startHostScript = `
touch "$uplink"
mount --bind /proc/self/ns/net "$uplink"
mount -t tmpfs tmpfs /run
exec "$@"
`

// furnishHostScript gives a host what a new one has: a link, a name, and the reference CNI plugins.
// Overlays keep even the mount points off the real machine; kube-proxy's pod would make /lib/modules.
// The name server is the machine, where none listens: no name outside the cluster resolves.
const furnishHostScript = `
ip link add eth0 type veth peer name $name netns "$uplink"
nsenter --net="$uplink" ip link set $name up master $bridge
ip link set eth0 up
ip address add $ip/24 dev eth0
ip route add default via $machine
echo $name >/proc/sys/kernel/hostname
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

for dir in /etc /opt $(realpath /lib) $state; do
	mkdir -p /run/overlays$dir/upper /run/overlays$dir/work
	mount -t overlay -o lowerdir=$dir,upperdir=/run/overlays$dir/upper,workdir=/run/overlays$dir/work overlay $dir
done
rm -f /etc/resolv.conf
echo nameserver $machine >/etc/resolv.conf
cp -RL "$CNI_PATH" /run/plugins
for dir in /etc/cni /opt/cni; do
	mkdir -p $dir
	mount -t tmpfs -o mode=755 tmpfs $dir
done
mv /run/plugins /opt/cni/bin
`

// host is on the machine's subnet, and is isolated from the machine as that is from
// the real one. Its node thus has the usual paths, ports and cgroups to itself.
type host struct{ name, ip, dir string }

func hostsIn(dir string) []host {
	return []host{
		{name: "host-1", ip: "198.51.100.11", dir: filepath.Join(dir, "host-1")},
		{name: "host-2", ip: "198.51.100.12", dir: filepath.Join(dir, "host-2")},
	}
}

func (h host) env() []string {
	return append(os.Environ(),
		"name="+h.name, "ip="+h.ip, "uplink="+filepath.Join(h.dir, "uplink"), "bridge="+machine.Link, "machine="+machine.IP)
}

// startHost writes the node's credentials, and runs this program again as the host. It does not wait for the Node.
func (o options) startHost(h host, cluster *controlplane.ControlPlane, installed programs) (*child.Process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Mkdir(h.dir, 0o711), os.Mkdir(o.logsOf(h), 0o755)); err != nil {
		return nil, err
	}
	if o.stock {
		err = o.kubeletOn(h, installed).Configure(cluster)
	} else {
		err = writeCredentials(o.agentOn(h), cluster)
	}
	if err != nil {
		return nil, err
	}
	cmd := exec.Command("unshare", slices.Concat([]string{"--mount", "sh", "-euc", startHostScript, "sh", self}, os.Args[1:], []string{"-host", h.dir})...)
	cmd.Env = h.env()
	return child.Start(cmd, filepath.Join(o.logsOf(h), "host.log"))
}

// serveAsHost runs inside the host's namespaces, for as long as its node does.
func (o options) serveAsHost(installed programs) error {
	hosts := hostsIn(filepath.Dir(o.host))
	i := slices.IndexFunc(hosts, func(h host) bool { return h.dir == o.host })
	if i < 0 {
		return fmt.Errorf("%s is no host's folder", o.host)
	}
	h := hosts[i]
	furnish := exec.Command("sh", "-euc", furnishHostScript)
	furnish.Env = append(h.env(), "state=/var/lib")
	if o.stock {
		furnish.Env = append(h.env(), "state=") // Package stock covers it.
	}
	if err := errors.Join(o.resolvePaths(), run(furnish)); err != nil {
		return err
	}
	node, err := o.startNodeOn(h, installed)
	if err != nil {
		return err
	}
	return fmt.Errorf("the node exited with %d; see %s", node.ExitCode(), o.logsOf(h))
}

func (o options) startNodeOn(h host, installed programs) (*child.Process, error) {
	if o.stock {
		return o.kubeletOn(h, installed).StartConfigured(context.Background())
	}
	return child.Start(o.agentOn(h).Subcommand(), filepath.Join(o.logsOf(h), agentLog))
}

// agentOn is told nothing about the pods' network or the cluster's DNS.
func (o options) agentOn(h host) *agent.Agent {
	node := o.newAgent([]string{
		"PATH=" + os.Getenv("PATH"), "VKUBELET_PROVIDER=container", "VKUBELET_OCI_RUNTIME=" + o.runtime,
		"VKUBELET_NODE_IP=" + h.ip, "VKUBELET_LISTEN_ADDRESS=0.0.0.0", "KUBELET_PORT=10250",
		"VKUBELET_PLAIN_HTTP_REGISTRIES=" + registryAddress, "VKUBELET_EVICTION_DISK=0", "VKUBELET_EVICTION_MEMORY=0",
	})
	node.Name, node.Dir = h.name, h.dir
	return node
}

func (o options) kubeletOn(h host, installed programs) stock.Node {
	return stock.Node{
		Programs: installed.stock, Name: h.name, Dir: h.dir, IP: h.ip, Runtime: o.runtime, AddOnNetwork: true,
		PauseImage: registryAddress + "/" + pauseImage, PlainRegistry: registryAddress, Launch: stock.LogTo(o.logsOf(h)),
		KubeletFlags: []string{"--cluster-dns=10.96.0.10", "--cluster-domain=cluster.local"},
	}
}

func (o options) logsOf(h host) string { return filepath.Join(o.report, h.name) }

func run(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, output)
	}
	return nil
}
